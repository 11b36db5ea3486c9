"""`tileweave plan`: builds, verifies, simulates and exports a plan. It needs no accelerator."""

import argparse
import gc
import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from tileweave_plan import Plan
from tileweave_plan.export import export_plans, load_plans
from tileweave_plan.hardware import Hardware
from tileweave_plan.trace import Span, chrome_trace
from tileweave_plan.verify import verify
from tileweave_recipes.compose import find_hardware
from tileweave_recipes.planning import summary
from tileweave_recipes.planning.options import parse_options
from tileweave_recipes.planning.problem import build_plans
from tileweave_recipes.planning.run_kernel import check_runnable, run_kernel

_HARDWARE = {"ascend910b": "ascend-a3", "sm90": "h100-sxm", "cpu": "cpu"}
_MOST_TRACED_TASKS = 50_000
"""Past this many tasks in the group, the trace holds rank 0 alone."""


def main(argv: list[str]) -> None:
    options = parse_options(argv)
    # Millions of tuples and no cycles: collecting would make the cost grow faster than the tasks.
    gc.disable()
    try:
        _run(options)
    finally:
        gc.enable()


def _run(options: argparse.Namespace) -> None:
    loaded = load_plans(options.load) if options.load else None
    target = loaded[0].target if loaded else options.target
    hardware = find_hardware(options.hardware or _HARDWARE.get(target, target))
    name = f"{options.target}-{options.block}-{options.direction}"
    folder = options.output_dir or (None if loaded else Path("outputs", "plan", name))
    if folder:
        _check_writable(folder)
    started = time.perf_counter()
    plans = loaded or build_plans(options)
    first = plans[0]
    if options.run_kernel:
        check_runnable(first)
        started = time.perf_counter()
    if options.simulate_only:
        _show(summary.describe_plan(first))
    else:
        _verify(plans, started)
    traced = range(len(plans) if len(plans) * len(first.tasks) <= _MOST_TRACED_TASKS else 1)
    predictions = summary.predict(plans, hardware, traced)
    hosts = summary.describe_hosts(first, hardware)
    _show([*summary.describe_predictions(predictions, hardware), *hosts])
    if folder and (planned := predictions[summary.PLANNED]):
        paths = [] if loaded or options.simulate_only else export_plans(plans, folder)
        paths += _write_timeline(first, planned.spans, hardware, folder)
        print(f"Wrote {len(paths)} files to {folder}: {_shorten([path.name for path in paths])}")
    if options.run_kernel:
        gc.enable()
        run_kernel(plans, options.load)


def _check_writable(folder: Path) -> None:
    """Before the work, which can take a minute, and without leaving a folder behind."""
    nearest = next(path for path in (folder, *folder.parents) if path.is_symlink() or path.exists())
    try:
        TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ValueError(
            f"cannot write to {folder} ({nearest}: {error.strerror}); choose another --output_dir"
        ) from None


def _verify(plans: Sequence[Plan[Any]], started: float) -> None:
    verify(plans)
    seconds = time.perf_counter() - started
    proved = "no deadlock, exact thresholds, each tile written once, no early read, no race"
    _show(summary.describe_plan(plans[0]))
    _show([f"Verified on all {len(plans)} rank(s) in {seconds:.2f} s: {proved}"])
    _show(summary.describe_reuse(plans))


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
