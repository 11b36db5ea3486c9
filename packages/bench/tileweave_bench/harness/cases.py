"""Runs a benchmark case by case. The report is saved after each, so a stopped run keeps them."""

import gc
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from tileweave_bench.harness.comparison import Comparison, DeviceLost, describe_error
from tileweave_bench.harness.precision import use_ieee_fp32
from tileweave_bench.harness.report import Report, describe_machine, format_results
from tileweave_bench.harness.results import OURS, Result, is_ours
from tileweave_bench.harness.targets import Target, targets_for


class Case(NamedTuple):
    name: str
    measure: Callable[[Comparison], object]
    targets: Sequence[Target] | None = None
    """By default, those that are set for a case of this name."""


def run_cases(
    name: str,
    cases: Sequence[Case],
    device: torch.device,
    dtype: torch.dtype,
    folder: Path,
    packages: Sequence[str] = (),
    charted: str = "step_ms",
    **facts: str,
) -> int:
    """Returns the exit status: 1 if one of ours has no figures, or the run could not finish.

    The report's heading names the machine, the versions of `packages`, and other `facts`.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"--output-dir {folder} cannot be made ({error.strerror}); name another folder")
    machine = describe_machine(device, packages) | {"dtype": str(dtype).removeprefix("torch.")}
    report = Report(name, machine | facts)
    try:
        for case in cases:
            rows, usable = _measure(case, device)
            targets = case.targets
            if targets is None:
                targets = targets_for(case.name, device.type, machine["device"])
            report.results += rows
            report.targets += [target.judge(rows) for target in targets]
            report.complete = usable and case is cases[-1]
            report.save(charted, folder)
            if not usable:
                print("The device failed. --peers can leave its cause out.", file=sys.stderr)
                return 1
            if not report.complete:
                print(format_results(rows), file=sys.stderr, flush=True)
    finally:
        if report.results:
            print(f"{report}\nWrote {name}.md, {name}.json and {name}.png to {folder}")
    return int(any(is_ours(row.contender) and not row.figures for row in report.results))


def _measure(case: Case, device: torch.device) -> tuple[list[Result], bool]:
    """The case's rows, and whether the device can run another."""
    comparison = Comparison(case.name, device)
    try:
        use_ieee_fp32()
        gc.collect()
        torch.cuda.empty_cache()
        case.measure(comparison)
        return comparison.results(), True
    except DeviceLost as lost:
        return [*lost.args], False
    except Exception as error:
        return [Result(case.name, OURS, note=f"the case {describe_error(error)}")], True
