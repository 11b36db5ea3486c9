"""The folder from which a device runtime starts a pass."""

import re
from collections.abc import Iterator
from itertools import chain
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tileweave_plan.ascend.moe import AscendMoe
from tileweave_plan.ascend.tiling import TILING_FILES, tiling_files
from tileweave_plan.model import Plan, Plans, as_group
from tileweave_plan.plan_file import PlanFileError, dump_plan, load_plan

_FEWEST_COUNTERS = 1024
_COUNTER_BYTES = 4
_WORKSPACE = "gmm_workspace.bin"
_WORKSPACE_BYTES = 256 * 2**20
_RANK_FILE = "runtime_config_input_rank_{}.bin"


class _File(NamedTuple):
    name: str
    data: bytes
    sparse_bytes: int = 0
    """Zeros that follow the data and take no room on disk."""


def export_plans(plans: Plans, folder: str | PathLike[str]) -> list[Path]:
    """Writes the plans of all ranks and what they share, in place of any earlier export.

    That export stays whole until every new file is. Other files in `folder` are kept.
    """
    plans, folder = as_group(plans), Path(folder)
    if (ranks := [plan.rank for plan in plans]) != list(range(plans[0].num_ranks)):
        raise ValueError(f"plans has ranks {ranks}; pass all {plans[0].num_ranks} in order")
    folder.mkdir(parents=True, exist_ok=True)
    rank_files = (_File(_RANK_FILE.format(plan.rank), dump_plan(plan)) for plan in plans)
    with TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        staged = [_write(file, staging) for file in chain(_shared_files(plans[0]), rank_files)]
        paths = [path.replace(folder / path.name) for path in staged]
    for path in set(folder.iterdir()).difference(paths):
        if _is_exported(path.name):
            path.unlink()
    return paths


def load_plans(folder: str | PathLike[str]) -> list[Plan[Any]]:
    """The plans of all ranks. Every file of the export is checked against rank 0's plan."""
    folder = Path(folder)
    if not (path := folder / _RANK_FILE.format(0)).is_file():
        raise PlanFileError(f"{folder} is not the folder of an export: it has no {path.name}")
    first = load_plan(path)
    plans = []
    for rank in range(first.num_ranks):
        path = folder / _RANK_FILE.format(rank)
        if not path.is_file():
            raise PlanFileError(f"{path} is missing; the plan has {first.num_ranks} ranks")
        plan = load_plan(path) if rank else first
        if (plan.rank, plan.direction, plan.spec) != (rank, first.direction, first.spec):
            raise PlanFileError(f"{path} is of another rank or another export; export them again")
        plans.append(plan)
    for file in _shared_files(first):
        _check(file, folder)
    return plans


def _shared_files(plan: Plan[Any]) -> Iterator[_File]:
    num_counters = max(len(plan.events), _FEWEST_COUNTERS)
    yield _File("all_event_counters.bin", bytes(_COUNTER_BYTES * num_counters))
    if isinstance(plan.spec, AscendMoe):
        yield _File(_WORKSPACE, b"", _WORKSPACE_BYTES)
        yield from (_File(*item) for item in tiling_files(plan.spec, plan.direction).items())


def _is_exported(name: str) -> bool:
    return re.sub("[0-9]+", "{}", name) == _RANK_FILE or name in (_WORKSPACE, *TILING_FILES)


def _write(file: _File, folder: str) -> Path:
    path = Path(folder, file.name)
    with path.open("wb") as stream:
        stream.write(file.data)
        stream.truncate(len(file.data) + file.sparse_bytes)
    return path


def _check(file: _File, folder: Path) -> None:
    path, size = folder / file.name, len(file.data) + file.sparse_bytes
    if not path.is_file():
        raise PlanFileError(f"{path} is missing; export the plan again")
    if (found := path.stat().st_size) != size:
        fault = "is truncated, or of another export" if found < size else "is of another export"
        raise PlanFileError(f"{path} {fault}: {found} bytes and not {size}; export the plan again")
    if file.data and path.read_bytes() != file.data:
        raise PlanFileError(f"{path} is damaged, or of another export; export the plan again")
