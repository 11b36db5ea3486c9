"""Checks the single launch on a device, against the FP64 reference on the host."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from tileweave_bench.self_checks import Finding, judge, mhc_error, moe_error
from tileweave_recipes.machine import launch

_SINGLE_LAUNCH = {"backend": "npu", "launch": "megakernel"}
_BF16, _NUM_RUNS = torch.bfloat16, 10
_SIZES = [301, 523, 277]
"""A rank's tokens, the hidden size and an expert's width. Each takes several tiles."""


def check_single_launch(device_type: str, ep: int) -> bool:
    ranks = launch.launch(ep, device_type, findings_of_rank, _SIZES, _NUM_RUNS)
    for rank, findings in enumerate(ranks):
        for name, finding in findings.items():
            print(f"rank {rank}, {name}: {finding}")
    return all(finding.status == "ok" for findings in ranks for finding in findings.values())


def findings_of_rank(device: torch.device, sizes: list[int], num_runs: int) -> dict[str, Finding]:
    return {
        name: judge(partial(_steady, measure, num_runs), _BF16)
        for name, measure in _measures(device, sizes)
    }


def _measures(device: torch.device, sizes: list[int]) -> Iterator[tuple[str, Callable[[], float]]]:
    group = dist.group.WORLD if dist.get_world_size() > 1 else None
    # A single row, ragged tiles, and whole ones.
    for own in ([1, *sizes[1:]], sizes, [size + -size % 32 for size in sizes]):
        how = _SINGLE_LAUNCH | ({"transport": "push"} if group else {})
        yield f"moe {own}", partial(moe_error, device, _BF16, group, own, **how)
        for form in () if group else ("classic", "shifted"):
            measure = partial(mhc_error, device, _BF16, form == "shifted", own, **_SINGLE_LAUNCH)
            yield f"mhc {own[:2]} {form}", measure


def _steady(measure: Callable[[], float], num_runs: int) -> float:
    """A stale cache line or an early signal shows as an error that changes from run to run."""
    errors = {measure() for _ in range(num_runs)}
    if len(errors) > 1:
        raise RuntimeError(f"the same step gave errors from {min(errors)} to {max(errors)}")
    return errors.pop()
