"""Saves the tensors that chosen tasks read and wrote."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tileweave_kernels.common.observe import PassRecord, global_rank, watching
from tileweave_plan import Op
from tileweave_plan.moe.graph import AXES, ON_BLOCKS, ON_EXPERTS, SENDS

FORMAT_VERSION = 1

_OPS = frozenset({*SENDS, *ON_BLOCKS, *ON_EXPERTS, "combine", "reduce"})
_BY_EXPERT = frozenset(name for name, axis in AXES.items() if axis == "experts")
_BY_TOKEN = frozenset(name for name, axis in AXES.items() if axis == "tokens")


@dataclass(eq=False)
class _Dump:
    folder: Path
    ops: frozenset[str]
    experts: frozenset[int] | None
    num_passes: int = 0
    reads_buffers = True

    def record(self, run: PassRecord) -> None:
        rows = run.rows_per_expert.tolist()
        if not rows:
            return
        folder = self.folder / f"{self.num_passes:04}-{run.plan.direction}"
        self.num_passes += 1
        buffers, bounds = run.buffers(), [0, *accumulate(rows)]
        for op in (op for op in run.plan.ops if op.name in self.ops):
            if _BY_TOKEN.intersection(op.writes):
                if self.experts is None:
                    _save(folder, op, None, _part(buffers, slice(bounds[-1])))
                continue
            for local, expert in enumerate(range(run.first_expert, run.first_expert + len(rows))):
                if self.experts is None or expert in self.experts:
                    _save(folder, op, expert, _part(buffers, slice(*bounds[local:][:2]), local))


def _part(
    buffers: Mapping[str, Tensor], rows: slice, expert: int | None = None
) -> dict[str, Tensor]:
    """Some rows of every buffer. With `expert`, its weights, and the tokens that it gathers."""

    def part(name: str, tensor: Tensor) -> Tensor:
        if name in _BY_EXPERT:
            return tensor[expert]
        if name in ("x", "dy") and expert is not None and "row_token" in buffers:
            return tensor[buffers["row_token"][rows]]
        return tensor if name in _BY_TOKEN else tensor[rows]

    return {name: part(name, tensor) for name, tensor in buffers.items()}


def _save(folder: Path, op: Op, expert: int | None, tensors: Mapping[str, Tensor]) -> None:
    def copies(names: tuple[str, ...]) -> dict[str, Tensor]:
        found = (name for name in names if name in tensors)
        return {name: tensors[name].detach().to("cpu", copy=True) for name in found}

    heading = {"version": FORMAT_VERSION, "rank": global_rank(), "op": op.name, "expert": expert}
    folder.mkdir(parents=True, exist_ok=True)
    name = op.name if expert is None else f"{op.name}-expert{expert}"
    torch.save(
        heading | {"reads": copies(op.reads), "writes": copies(op.writes)}, folder / f"{name}.pt"
    )


@contextmanager
def dump(
    folder: str | os.PathLike[str],
    *,
    ops: Iterable[str] | None = None,
    experts: Iterable[int] | None = None,
    ranks: Iterable[int] | None = None,
) -> Iterator[None]:
    """Saves what the MoE tasks inside the block read and wrote, for `torch.load`.

    An op's tasks for one expert share a file, FOLDER/rankR/NNNN-DIRECTION/OP-expertE.pt. Passes are
    numbered on from those already there. Ranks and experts are global, and None means all.
    """
    chosen_ops = _as_set("ops", ops, str)
    chosen_experts, chosen_ranks = _as_set("experts", experts, int), _as_set("ranks", ranks, int)
    if chosen_ops and (unknown := chosen_ops - _OPS):
        raise ValueError(f"ops has the unknown {sorted(unknown)}; choose from {sorted(_OPS)}")
    if chosen_ranks is not None and global_rank() not in chosen_ranks:
        yield
        return
    own = Path(folder) / f"rank{global_rank()}"
    own.mkdir(parents=True, exist_ok=True)
    earlier = [int(path.name.partition("-")[0]) for path in own.glob("[0-9]*[0-9]-*ward")]
    selection = _OPS if chosen_ops is None else chosen_ops, chosen_experts
    with watching(_Dump(own, *selection, max(earlier, default=-1) + 1)):
        yield


def _as_set(name: str, values: Any, kind: type) -> frozenset[Any] | None:
    if values is None:
        return None
    items = [None] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
    if not all(isinstance(item, kind) for item in items):
        raise TypeError(f"{name}={values!r} must be a list of {kind.__name__}, or None for all")
    return frozenset(items)
