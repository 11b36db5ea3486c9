"""The folder from which a device runtime starts a pass."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from tileweave_plan.ascend.moe import AscendMoe
from tileweave_plan.ascend.tiling import tiling_files
from tileweave_plan.model import Plan
from tileweave_plan.plan_file import PlanFileError, dump_plan, load_plan

_FEWEST_COUNTERS = 1024
_COUNTER_BYTES = 4
_MATMUL_WORKSPACE_BYTES = 256 * 2**20


def _rank_file(rank: int) -> str:
    return f"runtime_config_input_rank_{rank}.bin"


def export_plans(plans: Sequence[Plan[Any]], folder: str | PathLike[str]) -> list[Path]:
    """Writes the plans of all ranks and what they share. Other files in `folder` are kept."""
    folder, first = Path(folder), plans[0]
    folder.mkdir(parents=True, exist_ok=True)
    counter_bytes = _COUNTER_BYTES * max(len(first.events), _FEWEST_COUNTERS)
    paths = [_write(folder / "all_event_counters.bin", b"", counter_bytes)]
    if isinstance(first.spec, AscendMoe):
        paths.append(_write(folder / "gmm_workspace.bin", b"", _MATMUL_WORKSPACE_BYTES))
        tilings = tiling_files(first.spec, first.direction)
        paths += [_write(folder / name, data) for name, data in tilings.items()]
    return paths + [_write(folder / _rank_file(plan.rank), dump_plan(plan)) for plan in plans]


def load_plans(folder: str | PathLike[str]) -> list[Plan[Any]]:
    """The plans of all ranks. Rank 0's file says how many there are."""
    plans = [load_plan(Path(folder, _rank_file(0)))]
    first = plans[0]
    for rank in range(first.num_ranks):
        path = Path(folder, _rank_file(rank))
        if not path.is_file():
            raise PlanFileError(f"{path} is missing; the plan has {first.num_ranks} ranks")
        plan = load_plan(path) if rank else plans.pop()
        if (plan.rank, plan.direction, plan.spec) != (rank, first.direction, first.spec):
            raise PlanFileError(f"{path} is of another rank or another export; export them again")
        plans.append(plan)
    return plans


def _write(path: Path, data: bytes, size: int | None = None) -> Path:
    """Replaces the file only once it is whole. Zeros up to `size` take no room on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.truncate(size)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
