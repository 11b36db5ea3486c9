"""Runs a benchmark case by case. The report is saved after each, so a stopped run keeps them."""

import gc
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from tileweave_bench.report import Report, Result, describe_machine, format_table
from tileweave_bench.roster import OURS, DeviceLost, summarise
from tileweave_bench.targets import Target, judge, wrong_setting


class Case(NamedTuple):
    name: str
    measure: Callable[[], list[Result]]
    targets: Sequence[Target] = ()


def run_cases(
    name: str,
    cases: Sequence[Case],
    device: torch.device,
    dtype: torch.dtype,
    folder: Path,
    packages: Sequence[str] = (),
    charted: str = "step_ms",
) -> int:
    """Returns the exit status: 1 if one of ours has no figures, or the run could not finish."""
    folder.mkdir(parents=True, exist_ok=True)
    machine = describe_machine(device, packages) | {"dtype": str(dtype).removeprefix("torch.")}
    obstacle = wrong_setting(device, dtype)
    results: list[Result] = []
    report = None
    try:
        for case in cases:
            print(f"Running {case.name}", file=sys.stderr, flush=True)
            rows, usable = _measure(case)
            results += rows
            verdicts = [judge(c.name, t, results, obstacle) for c in cases for t in c.targets]
            report = Report(name, machine, results, verdicts, usable and case is cases[-1])
            report.save(charted, folder)
            if not usable:
                print("The device failed. --peers can leave its cause out.", file=sys.stderr)
                return 1
            if not report.complete:
                print(format_table(rows), file=sys.stderr, flush=True)
    finally:
        if report:
            report.show(folder)
    return int(any(row.contender.lower().startswith(OURS) and not row.figures for row in results))


def _measure(case: Case) -> tuple[list[Result], bool]:
    """The case's rows, and whether the device can run another."""
    try:
        gc.collect()
        torch.cuda.empty_cache()
        return case.measure(), True
    except DeviceLost as lost:
        return [lost.result], False
    except Exception as error:
        return [Result(case.name, OURS, note=f"the case failed: {summarise(error)}")], True
