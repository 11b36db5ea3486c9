"""The expert FFN as one graph: its steps, and its buffers with their shapes and dtypes.

Every target and transport runs these steps. A schedule says which of them it fuses into one op,
and which buffers it does without.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from tileweave_plan.cache import ceil_div
from tileweave_plan.model import Direction, Op
from tileweave_plan.moe.spec import MoeSpec, Problem

STEPS: dict[Direction, tuple[Op, ...]] = {
    "forward": (
        Op("dispatch", "link", ("x",), ("x_rows",)),
        Op("up_proj", "cube", ("x_rows", "w1"), ("z",)),
        Op("swiglu", "vector", ("z",), ("a",)),
        Op("down_proj", "cube", ("a", "w2"), ("y_rows",)),
        Op("combine", "link", ("y_rows",), ("returned",)),
        Op("reduce", "vector", ("returned", "weights"), ("y",)),
    ),
    "backward": (
        Op("dispatch", "link", ("dy", "weights"), ("dy_rows", "row_weights")),
        Op("redispatch", "link", ("x",), ("x_rows",)),
        Op("act_grad", "cube", ("dy_rows", "w2"), ("da",)),
        Op(
            "swiglu_grad",
            "vector",
            ("da", "z", "row_weights"),
            ("dz", "weighted_a", "dweight_parts"),
        ),
        Op("gate_grad", "cube", ("dz", "w1"), ("dx_rows",)),
        Op("combine", "link", ("dx_rows", "dweight_parts"), ("returned", "returned_dweights")),
        Op("w2_grad", "cube", ("dy_rows", "weighted_a"), ("dw2",)),
        Op("w1_grad", "cube", ("x_rows", "dz"), ("dw1",)),
        Op("reduce", "vector", ("returned", "returned_dweights"), ("dx", "dweights")),
    ),
}
"""A link moves each buffer that it reads to the one that it writes in the same position."""

SENDS = ("dispatch", "redispatch")
ROW_MATMULS = ("up_proj", "down_proj", "act_grad", "gate_grad")
WEIGHT_GRADS = ("w1_grad", "w2_grad")
MATMULS = ROW_MATMULS + WEIGHT_GRADS

type Axis = Literal["tokens", "routes", "rows", "experts"]
"""Routes are a rank's own, sorted by expert. Rows are those that its experts get."""


class Layout(NamedTuple):
    """Each entry along `axis` is `halves` matrices, gate and up, of `height` by `width`."""

    axis: Axis
    halves: int
    height: int
    width: int
    dtype: str

    @property
    def entry_bytes(self) -> int:
        return self.halves * self.height * self.width * (4 if self.dtype == "float32" else 2)


def layouts(spec: MoeSpec, num_dweight_parts: int = 1) -> dict[str, Layout]:
    """Of every buffer. Each task of act_grad leaves its own part of a routing weight's gradient."""
    hidden, width, dtype = spec.hidden_size, spec.intermediate_size, spec.dtype
    groups = {
        "x dy y dx published_x published_dy": Layout("tokens", 1, 1, hidden, dtype),
        "weights dweights published_weights": Layout("tokens", 1, 1, spec.top_k, "float32"),
        "returned": Layout("routes", 1, 1, hidden, dtype),
        "returned_dweights": Layout("routes", 1, 1, 1, "float32"),
        "x_rows x_rows_again dy_rows y_rows dx_rows": Layout("rows", 1, 1, hidden, dtype),
        "z dz": Layout("rows", 2, 1, width, dtype),
        "a da weighted_a": Layout("rows", 1, 1, width, dtype),
        "row_weights": Layout("rows", 1, 1, 1, "float32"),
        "dweight_parts": Layout("rows", 1, 1, num_dweight_parts, "float32"),
        "w1 dw1": Layout("experts", 2, width, hidden, dtype),
        "w2 dw2": Layout("experts", 1, hidden, width, dtype),
    }
    return {name: layout for names, layout in groups.items() for name in names.split()}


AXES = {name: layout.axis for name, layout in layouts(MoeSpec(1, 1, 1, 1, 1)).items()}


def layouts_of(problem: Problem) -> dict[str, Layout]:
    shape = problem.shape
    return layouts(shape, ceil_div(shape.intermediate_size, problem.split.act_grad))


def fuse(
    direction: Direction,
    groups: Mapping[str, tuple[str, ...]],
    found: Mapping[str, str | None],
    renamed: Mapping[str, str],
) -> tuple[Op, ...]:
    """One op for each group of steps, less those left with nothing to write.

    Nothing writes a buffer in `found`: its readers read the other buffer named there, or none.
    """
    steps = {step.name: _rewired(step, found, renamed) for step in STEPS[direction]}
    ops = []
    for name, members in groups.items():
        inside = [steps[member] for member in members]
        needed = {"z"}.union(*(step.reads for step in steps.values() if step not in inside))
        reads = dict.fromkeys(buffer for step in inside for buffer in step.reads)
        writes = dict.fromkeys(buffer for step in inside for buffer in step.writes)
        operands = tuple(buffer for buffer in reads if buffer not in writes)
        results = tuple(buffer for buffer in writes if buffer in needed or buffer not in reads)
        if results:
            ops.append(Op(name, inside[0].unit, operands, results))
    return tuple(ops)


def _rewired(step: Op, found: Mapping[str, str | None], renamed: Mapping[str, str]) -> Op:
    reads, writes = step.reads, [buffer for buffer in step.writes if buffer not in found]
    if step.unit == "link":
        reads = tuple(read for read, to in zip(reads, step.writes, strict=True) if to in writes)
    sources = filter(None, (found.get(buffer, buffer) for buffer in reads))
    return replace(
        step,
        reads=tuple(renamed.get(buffer, buffer) for buffer in sources),
        writes=tuple(renamed.get(buffer, buffer) for buffer in writes),
    )
