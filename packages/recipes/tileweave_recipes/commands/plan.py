"""`tileweave plan`: builds, verifies, simulates and exports a plan. It needs no accelerator."""

import argparse
import gc
import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tileweave_plan import Plan
from tileweave_plan.export import export_plans, load_plans
from tileweave_plan.hardware import Hardware, load_hardware
from tileweave_plan.trace import Span, chrome_trace
from tileweave_plan.verify import verify
from tileweave_recipes.compose import config_dir
from tileweave_recipes.planning import summary
from tileweave_recipes.planning.problem import MOST_TASKS, build_plans

_HARDWARE = {"ascend910b": "ascend-a3", "sm90": "h100-sxm", "cpu": "cpu"}
_MOST_TRACED_TASKS = 50_000
"""Past this many tasks in the group, the trace holds rank 0 alone."""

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
    "target": (tuple(_HARDWARE), "the kind of device"),
    "block": (("moe", "mhc"), "the expert FFN or the mHC boundary"),
    "direction": (("forward", "backward"), "the pass"),
    "split": ((128, 64, 32), "rows in a vector tile of ascend910b"),
    "dtype_size": ((2, 4), "bytes a value"),
    "layout": (("EIO", "EOI"), "of the expert weights on ascend910b"),
    "form": (("classic", "shifted"), "of mHC"),
    "transport": (("push", "pull"), "between sm90 or cpu ranks"),
}


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    # Millions of tuples and no cycles: collecting would make the cost grow faster than the tasks.
    gc.disable()
    try:
        _run(options)
    except (ValueError, OSError, ImportError) as error:
        print(f"tileweave plan: {error}", file=sys.stderr)
        return 1
    finally:
        gc.enable()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tileweave plan",
        description="Build the plans of all ranks, verify them, simulate them and export them.",
        epilog=f"The limit is {MOST_TASKS:,} tasks over all ranks.",
    )

    def option(name: str, **keywords: Any) -> None:
        parser.add_argument(
            *dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")), **keywords
        )

    for name, ((default, *others), text) in _CHOICES.items():
        choices, text = sorted((default, *others)), f"{text} (default {default})"
        option(name, type=type(default), choices=choices, default=default, help=text)
    for name, (default, most, text) in _SIZES.items():
        text = f"{text} (default {default}, at most {most})"
        option(name, type=_size(most), default=default, metavar="N", help=text)
    option("hardware", metavar="NAME", help="a name in configs/hardware, or a TOML file of rates")
    option(
        "output_dir", type=Path, metavar="DIR", help="default: outputs/plan/TARGET-BLOCK-DIRECTION"
    )
    option("simulate_only", action="store_true", help="build one rank; verify and export nothing")
    option("load", type=Path, metavar="DIR", help="verify and simulate an export; writes nothing")
    return parser


def _size(most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not 1 <= (value := int(text)) <= most:
            raise argparse.ArgumentTypeError(f"{value} is outside the limits, 1 to {most}")
        return value

    return integer


def _run(options: argparse.Namespace) -> None:
    loaded = load_plans(options.load) if options.load else None
    hardware = _hardware(options.hardware, loaded[0].target if loaded else options.target)
    started = time.perf_counter()
    plans = loaded or build_plans(options)
    if not options.simulate_only:
        verify(plans)
    seconds = time.perf_counter() - started
    first = plans[0]
    _show(summary.describe_plan(first))
    if not options.simulate_only:
        proved = "no deadlock, exact thresholds, each tile written once, no early read, no race"
        _show([f"Verified on all {len(plans)} rank(s) in {seconds:.2f} s: {proved}"])
        _show(summary.describe_reuse(plans))
    traced = range(len(plans) if len(plans) * len(first.tasks) <= _MOST_TRACED_TASKS else 1)
    predictions = summary.predict(plans, hardware, traced)
    _show(summary.describe_predictions(predictions, hardware))
    if not loaded and (planned := predictions[summary.PLANNED]):
        name = f"{first.target}-{first.block}-{first.direction}"
        folder = options.output_dir or Path("outputs", "plan", name)
        paths = [] if options.simulate_only else export_plans(plans, folder)
        paths += _write_timeline(first, planned.spans, hardware, folder)
        print(f"Wrote {len(paths)} files to {folder}: {_shorten([path.name for path in paths])}")


def _hardware(name: str | None, target: str) -> Hardware:
    shipped = {path.stem: path for path in (config_dir() / "hardware").glob("*.toml")}
    name = name or _HARDWARE.get(target, target)
    if name not in shipped and not Path(name).is_file():
        raise ValueError(f"--hardware {name} is no file, and none of {sorted(shipped)}")
    return load_hardware(shipped.get(name, name))


def _write_timeline(
    plan: Plan[Any], spans: Sequence[Span], hardware: Hardware, folder: Path
) -> list[Path]:
    from tileweave_recipes.planning.timeline import draw_timeline

    folder.mkdir(parents=True, exist_ok=True)
    trace, picture = folder / "trace.json", folder / "timeline.png"
    trace.write_text(json.dumps(chrome_trace(spans, {"simulated": hardware.name})))
    title = f"{plan.block} {plan.direction}, rank 0: simulated on {hardware.name}"
    draw_timeline([span for span in spans if span.rank == 0], title, picture)
    return [trace, picture]


def _shorten(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 16 else [*names[:8], "...", *names[-3:]])


def _show(lines: Iterable[str]) -> None:
    print(*lines, "", sep="\n", flush=True)
