"""The `tileweave` command. It imports only what the chosen command needs."""

import argparse
import os
import sys
from pkgutil import resolve_name

from tabulate import tabulate

from tileweave_recipes.machine.signals import drop_closed_output
from tileweave_recipes.machine.versions import installed_version

# Each command's function, which takes its arguments and may return an exit status, and its summary.
_RECIPES = {
    "layouts": ("layouts:main", "rank the ways to train a model on a number of devices"),
    "train": ("train:main", "train a recipe, or sweep over several with -m"),
    "evaluate": ("trained:evaluate", "print a trained model's loss and perplexity"),
    "sample": ("trained:sample", "continue a text with a trained model"),
    "export": ("trained:export", "write a trained model as a Hugging Face folder"),
    "report": ("report:main", "redraw the table and picture of a run or sweep"),
    "plan": ("plan:main", "build, verify, simulate and export a plan"),
    "compile": ("compile:main", "compile a config's kernels ahead of time"),
}
_BENCH = {
    "doctor": ("doctor:main", "list devices and versions; check backends and transports"),
    "qualify": ("qualify.command:main", "run and record the checks and benchmarks for this device"),
    "bench moe": ("moe.command:main", "time the expert FFN beside its peers"),
    "bench fp8": ("moe.fp8:main", "time FP8 experts beside BF16 and Transformer Engine"),
    "bench packed": ("moe.packed:main", "time LoRA on quantised experts beside BF16 and kt-kernel"),
    "bench mhc": ("mhc.command:main", "time the mHC boundary beside its peers"),
    "bench counts": ("counts:main", "count the GPU kernels' memory, padding and spills"),
    "bench npu": ("npu.command:main", "time the single-launch Ascend kernels beside torch_npu"),
    "bench cycles": ("npu.cycles:main", "model the cycles of the Ascend kernels' tasks"),
    "bench step": ("step:main", "time whole training steps beside the stock layers"),
    "bench peers": ("moe.external:main", "install kt-kernel and zentorch"),
    "bench model": ("model:main", "time a Hugging Face MoE's fine-tuning and generation"),
    "bench qlora": ("qlora:main", "measure the recipe's LoRA on a whole model with 4-bit experts"),
}


def main(argv: list[str] | None = None) -> int:
    words, commands = sys.argv[1:] if argv is None else argv, _RECIPES | _BENCH
    length = 2 if words[:1] == ["bench"] and "-" not in "".join(words[1:2]) else 1
    listing = tabulate([(name, text) for name, (_, text) in commands.items()], tablefmt="plain")
    parser = argparse.ArgumentParser(
        "tileweave", description=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands, metavar="COMMAND", help="each has a --help")
    version = installed_version("tileweave") or "(a checkout that is not installed)"
    parser.add_argument("--version", action="version", version=f"tileweave {version}")
    is_help = (name := " ".join(words[:length])) in ("", "bench")
    try:
        parser.parse_args(["--help" if is_help else name])
    except SystemExit as end:
        return int(end.code or 0)
    package = "tileweave_recipes.commands" if name in _RECIPES else "tileweave_bench"
    try:
        return resolve_name(f"{package}.{commands[name][0]}")(words[length:]) or 0
    except KeyboardInterrupt as stop:
        return 128 + getattr(stop, "signal", 2)
    except BrokenPipeError:
        drop_closed_output()
        return 141
    except Exception as error:
        is_named = isinstance(error, ValueError | OSError | ImportError | RuntimeError)
        is_named |= type(error).__module__ == "hydra.errors"
        if name in _BENCH or not is_named or os.environ.get("HYDRA_FULL_ERROR") == "1":
            print(getattr(error, "details", ""), end="", file=sys.stderr)  # A rank's traceback.
            raise
        print(f"tileweave {name}: {error}", file=sys.stderr)
        return 1
