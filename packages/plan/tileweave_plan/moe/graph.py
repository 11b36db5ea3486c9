"""The expert FFN as one graph: its steps, and its buffers with their shapes and dtypes.

Every target and transport runs these steps. A schedule says which of them it fuses into one op,
and which buffers it does without. A 1 in a name stands for the first matrix, and a 2 for the
second. With LoRA, `low` is scale * A · v for the matrix's input v. The backward computes that
again, so it keeps no more than without.

With FP8 the six matmuls read casts of their rows. A name that ends in 8 has a scale for each row
and 128 columns. One that ends in 8t is for a weight gradient, and has a scale for each column and
128 rows of an expert. The weights are cast before a pass starts.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Literal, NamedTuple

from tileweave_plan.model import Direction, Op
from tileweave_plan.moe.spec import FP8_BLOCK, MoeSpec, Problem
from tileweave_plan.sizes import ceil_div

STEPS: dict[Direction, tuple[Op, ...]] = {
    "forward": (
        Op("dispatch", "link", ("x",), ("x_rows",)),
        Op("up_low", "cube", ("x_rows", "lora_a1"), ("low1",)),
        Op("up_proj", "cube", ("x_rows", "w1", "low1", "lora_b1", "bias1"), ("z",)),
        Op("swiglu", "vector", ("z",), ("a",)),
        Op("down_low", "cube", ("a", "lora_a2"), ("low2",)),
        Op("down_proj", "cube", ("a", "w2", "low2", "lora_b2", "bias2"), ("y_rows",)),
        Op("combine", "link", ("y_rows",), ("returned",)),
        Op("reduce", "vector", ("returned", "weights"), ("y",)),
    ),
    "backward": (
        Op("dispatch", "link", ("dy", "weights"), ("dy_rows", "row_weights")),
        Op("redispatch", "link", ("x",), ("x_rows",)),
        Op("down_low_grad", "cube", ("dy_rows", "lora_b2"), ("dlow2",)),
        Op("act_grad", "cube", ("dy_rows", "w2", "dlow2", "lora_a2", "bias2"), ("da",)),
        Op(
            "swiglu_grad",
            "vector",
            ("da", "z", "row_weights"),
            ("dz", "weighted_a", "dweight_parts"),
        ),
        Op("up_low_grad", "cube", ("dz", "lora_b1"), ("dlow1",)),
        Op("gate_grad", "cube", ("dz", "w1", "dlow1", "lora_a1"), ("dx_rows",)),
        Op("combine", "link", ("dx_rows", "dweight_parts"), ("returned", "returned_dweights")),
        Op("w2_grad", "cube", ("dy_rows", "weighted_a"), ("dw2",)),
        Op("w1_grad", "cube", ("x_rows", "dz"), ("dw1",)),
        Op("up_low", "cube", ("x_rows", "lora_a1"), ("low1",)),
        Op("down_low", "cube", ("weighted_a", "lora_a2"), ("low2",)),
        Op("lora_b2_grad", "cube", ("dy_rows", "low2"), ("dlora_b2",)),
        Op("lora_a2_grad", "cube", ("dlow2", "weighted_a"), ("dlora_a2",)),
        Op("bias2_grad", "cube", ("dy_rows", "row_weights"), ("dbias2",)),
        Op("lora_b1_grad", "cube", ("dz", "low1"), ("dlora_b1",)),
        Op("lora_a1_grad", "cube", ("dlow1", "x_rows"), ("dlora_a1",)),
        Op("bias1_grad", "cube", ("dz",), ("dbias1",)),
        Op("reduce", "vector", ("returned", "returned_dweights"), ("dx", "dweights")),
    ),
}
"""A link moves each buffer that it reads to the one that it writes in the same position."""

_CAST_STEPS: dict[Direction, tuple[Op, ...]] = {
    "forward": (
        Op("cast_x", "vector", ("x_rows",), ("x8",)),
        Op("cast_a", "vector", ("a",), ("a8",)),
    ),
    "backward": (
        Op("cast_x", "vector", ("x_rows",), ("x8t",)),
        Op("cast_dy", "vector", ("dy_rows",), ("dy8", "dy8t")),
        Op("cast_dz", "vector", ("dz", "weighted_a"), ("dz8", "dz8t", "weighted_a8t")),
    ),
}
FP8 = "float8_e4m3fn"
CASTS = ("cast_x", "cast_dy")
"""The casts that are ops of their own. The others end the op that makes their operand."""

SENDS = ("dispatch", "redispatch")
ROW_MATMULS = ("up_proj", "down_proj", "act_grad", "gate_grad")
WEIGHT_GRADS = ("w1_grad", "w2_grad")
MATMULS = ROW_MATMULS + WEIGHT_GRADS
"""The six that every expert has."""

LOW_RANK = ("up_low", "down_low", "up_low_grad", "down_low_grad")
ON_BLOCKS = ROW_MATMULS + LOW_RANK + CASTS
"""A task of these multiplies a block's rows by its expert's matrices, or casts them."""
TRANSPOSING = ("up_low", "up_proj", "down_low", "down_proj")
"""Those of them that sum over a matrix's inputs. The others sum over its outputs."""
PARAMETERS = ("w2", "lora_b2", "lora_a2", "bias2", "w1", "lora_b1", "lora_a1", "bias1")
ON_EXPERTS = tuple(f"{name}_grad" for name in PARAMETERS)
"""A task of these sums a tile of a parameter's gradient over one expert's rows."""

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
        if self.dtype == FP8:  # Whole blocks, each with a scale of two bytes.
            return self.halves * ceil_div(self.width, FP8_BLOCK) * (FP8_BLOCK + 2)
        return self.halves * self.height * self.width * (4 if self.dtype == "float32" else 2)


def layouts(spec: MoeSpec, num_dweight_parts: int = 1) -> dict[str, Layout]:
    """Of every buffer. Those that these experts lack are empty.

    Each task of act_grad leaves its own part of a routing weight's gradient.
    """
    hidden, width, dtype = spec.hidden_size, spec.intermediate_size, spec.dtype
    halves, rank1, rank2 = spec.activation.halves, spec.gate_up.rank, spec.down.rank
    half, casts = spec.z_width // halves, bool(spec.fp8)
    groups = {
        "x dy y dx published_x published_dy": Layout("tokens", 1, 1, hidden, dtype),
        "weights dweights published_weights": Layout("tokens", 1, 1, spec.top_k, "float32"),
        "returned": Layout("routes", 1, 1, hidden, dtype),
        "returned_dweights": Layout("routes", 1, 1, 1, "float32"),
        "x_rows x_rows_again dy_rows y_rows dx_rows": Layout("rows", 1, 1, hidden, dtype),
        "z dz": Layout("rows", halves, 1, half, dtype),
        "a da weighted_a": Layout("rows", 1, 1, width, dtype),
        "x8 x8t dy8 dy8t": Layout("rows", 1, 1, hidden * casts, FP8),
        "dz8 dz8t": Layout("rows", halves, 1, half * casts, FP8),
        "a8 weighted_a8t": Layout("rows", 1, 1, width * casts, FP8),
        "row_weights": Layout("rows", 1, 1, 1, "float32"),
        "dweight_parts": Layout("rows", 1, 1, num_dweight_parts, "float32"),
        "w1 dw1": Layout("experts", halves, half, hidden, dtype),
        "w2 dw2": Layout("experts", 1, hidden, width, dtype),
        "bias1 dbias1": Layout("experts", halves, half, int(spec.gate_up.bias), dtype),
        "bias2 dbias2": Layout("experts", 1, hidden, int(spec.down.bias), dtype),
        "low1 dlow1": Layout("rows", 1, 1, rank1, dtype),
        "low2 dlow2": Layout("rows", 1, 1, rank2, dtype),
        "lora_a1 dlora_a1": Layout("experts", 1, rank1, hidden, dtype),
        "lora_b1 dlora_b1": Layout("experts", halves, half, rank1, dtype),
        "lora_a2 dlora_a2": Layout("experts", 1, rank2, width, dtype),
        "lora_b2 dlora_b2": Layout("experts", 1, hidden, rank2, dtype),
    }
    return {name: layout for names, layout in groups.items() for name in names.split()}


PLAIN = MoeSpec(1, 1, 1, 1, 1)
AXES = {name: layout.axis for name, layout in layouts(PLAIN).items()}


def layouts_of(problem: Problem) -> dict[str, Layout]:
    shape = problem.shape
    return layouts(shape, ceil_div(shape.intermediate_size, problem.split.act_grad))


def terms_of(op: Op) -> list[tuple[str, str]]:
    """The rows and the matrix of each product that a matmul on a block sums."""
    return [pair for pair in pairwise(op.reads) if pair[1].startswith(("w1", "w2", "lora"))]


def factors_of(op: Op) -> tuple[str, ...]:
    """Of a parameter's gradient: the gradient of its outputs, and then its inputs."""
    return op.reads[::-1] if op.name == "w1_grad" else op.reads


def bias_of(op: Op) -> str | None:
    return next((name for name in op.reads if name.startswith("bias")), None)


def scale_of(op: str, spec: MoeSpec) -> float:
    """What an op's result is multiplied by."""
    return (spec.gate_up if op.startswith("up") else spec.down).scale if op in LOW_RANK else 1.0


def width_of(op: Op, spec: MoeSpec) -> int:
    """The columns that the tiles of a matmul on a block share. Gate and up count as one."""
    is_fused = op.name in ("up_proj", "act_grad")
    return spec.intermediate_size if is_fused else layouts(spec)[op.writes[0]].width


def cast_of(name: str, transposed: bool = False) -> str:
    return name.removesuffix("_rows") + ("8t" if transposed else "8")


def _steps(direction: Direction, spec: MoeSpec) -> tuple[Op, ...]:
    def in_fp8(step: Op) -> Op:
        if step.name in WEIGHT_GRADS:
            return replace(step, reads=tuple(cast_of(name, True) for name in step.reads))
        rows, *others = step.reads
        # The second bias's share of a routing weight's gradient is no matmul.
        exact = [rows] if step.name == "act_grad" and spec.down.bias else []
        return replace(step, reads=(cast_of(rows), *others, *exact))

    steps = (in_fp8(s) if spec.fp8 and s.name in MATMULS else s for s in STEPS[direction])
    return (*steps, *_CAST_STEPS[direction])


def fuse(
    direction: Direction,
    groups: Mapping[str, tuple[str, ...]],
    found: Mapping[str, str | None],
    renamed: Mapping[str, str],
    spec: MoeSpec = PLAIN,
) -> tuple[Op, ...]:
    """One op for each group of steps, less those left with nothing to write.

    Nothing writes a buffer in `found`: its readers read the other buffer named there, or none.
    """
    found = {name: None for name, v in layouts(spec).items() if not v.entry_bytes} | dict(found)
    steps = {step.name: _rewired(step, found, renamed) for step in _steps(direction, spec)}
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
    sources = filter(None, (found.get(buffer, buffer) for buffer in reads if writes))
    return replace(
        step,
        reads=tuple(renamed.get(buffer, buffer) for buffer in sources),
        writes=tuple(renamed.get(buffer, buffer) for buffer in writes),
    )
