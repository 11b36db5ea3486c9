"""The options of `tileweave plan`."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tileweave_plan.ascend import TARGET
from tileweave_plan.ascend.moe import MOST_TASKS

_SIZES = {
    "tp": (4, 2**10, "tensor-parallel ranks; each holds seq_size / tp tokens"),
    "ep": (4, 2**10, "expert-parallel ranks"),
    "seq_size": (8192, 2**24, "tokens of a tensor-parallel group"),
    "all_expert_num": (32, 2**16, "experts on all ranks together"),
    "top_k": (8, 2**10, "routes a token"),
    "hidden_size": (7168, 2**20, "values a token"),
    "intermediate_size": (2048, 2**20, "an expert's width"),
    "num_cube_cores": (24, 2**10, "of ascend910b, which has twice as many vector cores"),
    "num_streams": (4, 2**4, "mHC's residual streams"),
}
_CHOICES: dict[str, tuple[tuple[Any, ...], str]] = {
    "target": ((TARGET, "sm90", "cpu"), "the kind of device"),
    "block": (("moe", "mhc"), "the expert FFN or the mHC boundary"),
    "direction": (("forward", "backward"), "the pass"),
    "split": ((128, 64, 32), "rows in a vector tile of ascend910b"),
    "dtype_size": ((2, 4), "bytes a value"),
    "layout": (("EIO", "EOI"), "of the expert weights on ascend910b"),
    "form": (("classic", "shifted"), "of mHC"),
    "transport": (("push", "pull", "collective"), "between sm90 or cpu ranks"),
}
_DEFAULTS = {name: default for name, (default, _, _) in _SIZES.items()}
_DEFAULTS |= {name: choices[0] for name, (choices, _) in _CHOICES.items()}


def parse_options(argv: list[str]) -> argparse.Namespace:
    """Fills in the defaults, and names on stderr the options that were given to no effect."""
    words = [re.sub("(?<=^--)[^=]+", lambda name: name[0].replace("-", "_"), w) for w in argv]
    given = vars(_parser().parse_args(words))
    options = argparse.Namespace(**_DEFAULTS | given)
    if options.run_kernel and options.simulate_only:
        _parser().error("--run_kernel needs every rank's verified plan; leave out --simulate_only")
    if "top_k" not in given:
        options.top_k = min(options.top_k, options.all_expert_num)
    if idle := sorted(given.keys() & _unused(options)):
        listed = ", ".join(f"--{name}" for name in idle)
        print(f"tileweave plan: note: this plan does not depend on {listed}", file=sys.stderr)
    return options


def _unused(options: argparse.Namespace) -> set[str]:
    if options.load:
        return set(_DEFAULTS)
    unused = {"form", "num_streams"}
    if options.block == "mhc":
        unused = {"ep", "all_expert_num", "top_k", "intermediate_size", "layout", "transport"}
    if options.target != TARGET:
        unused |= {"split", "num_cube_cores", "layout"}
    if options.target == TARGET or options.ep == 1:
        unused.add("transport")
    return unused


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tileweave plan",
        description="Build the plans of all ranks, verify them, simulate them and export them.",
        epilog=f"Dashes may stand for underscores. The limit is {MOST_TASKS:,} tasks on all ranks.",
    )
    add, absent = parser.add_argument, argparse.SUPPRESS
    for name, (choices, text) in _CHOICES.items():
        text = f"{text} (default {choices[0]})"
        add(f"--{name}", type=type(choices[0]), choices=sorted(choices), default=absent, help=text)
    for name, (default, most, text) in _SIZES.items():
        text = f"{text} (default {default}, at most {most})"
        add(f"--{name}", type=_size(most), default=absent, metavar="N", help=text)
    add("--hardware", metavar="NAME", help="a name in configs/hardware, or a TOML file of rates")
    add(
        "--output_dir",
        type=_folder,
        metavar="DIR",
        help="default: outputs/plan/TARGET-BLOCK-DIRECTION",
    )
    add("--simulate_only", action="store_true", help="build one rank; verify and export nothing")
    add("--load", type=_folder, metavar="DIR", help="verify and simulate an export")
    add(
        "--run_kernel",
        action="store_true",
        help="also run the plans through the Ascend kernels in PTO-ISA's CPU simulator",
    )
    return parser


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty; use . for the current folder")
    return Path(text)


def _size(most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not 1 <= (value := int(text)) <= most:
            raise argparse.ArgumentTypeError(f"{value} is outside the limits, 1 to {most}")
        return value

    return integer
