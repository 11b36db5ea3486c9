"""`tileweave plan --run_kernel`: the plans, run by the Ascend kernels in PTO-ISA's simulator."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from tileweave_plan import Direction, Plan
from tileweave_plan.ascend import TARGET, AscendMoe
from tileweave_plan.ascend.tiling import tiling_files
from tileweave_plan.mhc.graph import MhcSpec

MOST_WORK = 10**10
"""In multiply-adds of padded tiles. That takes the simulator up to about a minute."""
_CORE_WORK, _TASK_WORK = 2 * 10**7, 5 * 10**5
_PADDING = 64
"""The simulator clears whole tiles, so a size counts as this much larger."""

type Spec = AscendMoe | MhcSpec


def check_runnable(plan: Plan[Any]) -> None:
    """Raises for a plan that the kernels lack or that is too large, and if they do not build."""
    if plan.target != TARGET:
        raise ValueError(f"--run_kernel runs {TARGET} plans, and this one is for {plan.target}")
    spec, direction, cores = plan.spec, plan.direction, plan.queues[0].num_workers or 1
    if (work := work_of(spec, direction, cores)) > MOST_WORK:
        raise ValueError(
            f"this shape is {work / MOST_WORK:,.1f} times the most that --run_kernel simulates; "
            f"this one would do:\n  {_smaller_command(spec, direction, cores)}"
        )
    from tileweave_kernels.npu import run_export
    from tileweave_kernels.npu.megakernel import build

    if lacking := run_export.lacks(spec):
        raise ValueError(f"--run_kernel: the Ascend kernels are not built for {lacking}")
    build.load("simulator")


def run_kernel(plans: Sequence[Plan[Any]], folder: Path | None) -> None:
    """Prints the errors, and raises on a mismatch. `folder` is the export that `plans` are from."""
    import torch

    from tileweave_kernels.npu.run_export import trial_of
    from tileweave_kernels.reference.accuracy import TOLERANCE

    first, limit, tilings = plans[0], TOLERANCE[torch.bfloat16], None
    if folder and isinstance(first.spec, AscendMoe):
        names = tiling_files(first.spec, first.direction)
        tilings = {name: (folder / name).read_bytes() for name in names}
    print(
        "The Ascend kernels in PTO-ISA's CPU simulator, on random data, against FP64:", flush=True
    )
    errors = trial_of(plans, tilings=tilings).errors()
    rows = [(name, error, "ok" if error < limit else "MISMATCH") for name, error in errors.items()]
    print(tabulate(rows, ("result", "relative error", f"limit {limit:g}"), floatfmt=".1e"))
    if wrong := [name for name, _, verdict in rows if verdict != "ok"]:
        raise RuntimeError(f"the kernels' {', '.join(wrong)} did not match the reference")


def work_of(spec: Spec, direction: Direction, cores: int) -> int:
    passes, hidden = 1 if direction == "forward" else 2, spec.hidden_size + _PADDING
    if isinstance(spec, MhcSpec):
        per_value = 3 * passes * (spec.num_logits + _PADDING)
        values = (spec.num_tokens + _PADDING) * spec.num_streams * hidden
        return values * per_value + cores * _CORE_WORK
    rows = spec.ep * spec.num_tokens * spec.top_k + _PADDING * spec.num_experts
    matmuls = 3 * passes * rows * hidden * (spec.intermediate_size + _PADDING)
    return matmuls + spec.ep * (cores * _CORE_WORK + spec.num_tasks(direction) * _TASK_WORK)


def _halved(spec: Spec, cores: int) -> Iterator[tuple[Spec, int]]:
    """Each way to halve one size."""
    yield replace(spec, num_tokens=max(spec.num_tokens // 2, 1)), cores
    yield replace(spec, hidden_size=max(spec.hidden_size // 2, 1)), cores
    fewer = max(cores // 2, 1)
    if isinstance(spec, MhcSpec):
        yield spec, fewer
        return
    yield replace(spec, intermediate_size=max(spec.intermediate_size // 2, 1)), cores
    yield replace(spec, num_cube_cores=fewer), fewer
    local = spec.num_local_experts
    for ep, each in ((spec.ep, max(local // 2, 1)), (max(spec.ep // 2, 2 - (spec.ep < 2)), local)):
        yield replace(spec, ep=ep, num_experts=ep * each, top_k=min(spec.top_k, ep * each)), cores


def _smaller_command(spec: Spec, direction: Direction, cores: int) -> str:
    while work_of(spec, direction, cores) > MOST_WORK // 4:
        spec, cores = min(
            _halved(spec, cores), key=lambda each: work_of(each[0], direction, each[1])
        )
    block = "mhc" if isinstance(spec, MhcSpec) else "moe"
    options = {"block": block, "direction": direction, "tp": 1, "seq_size": spec.num_tokens}
    options |= {"hidden_size": spec.hidden_size, "num_cube_cores": cores}
    if isinstance(spec, MhcSpec):
        form = "shifted" if spec.shifted else "classic"
        options |= {"form": form, "num_streams": spec.num_streams}
    else:
        options |= {"intermediate_size": spec.intermediate_size, "ep": spec.ep}
        options |= {"all_expert_num": spec.num_experts, "top_k": spec.top_k, "layout": spec.layout}
    words = " ".join(f"--{name} {value}" for name, value in options.items())
    return f"tileweave plan {words} --run_kernel"
