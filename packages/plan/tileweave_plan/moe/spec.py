"""What a MoE plan is made for: a shape, what its experts compute, and how ops are cut into tasks.

Rows are routes sorted by expert, and a block is a run of rows of one expert. Routing is data: it
says which expert and rows a block has, and never changes the tasks or their events.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from tileweave_plan.moe.activation import Activation
from tileweave_plan.moe.packing import Packing
from tileweave_plan.sizes import ceil_div

OneSided = Literal["push", "pull"]
BLOCK_ROWS = (16, 32, 64, 128)
"""The heights that the `sm90` target's blocks may have."""
RANK_TILE = 64
"""The most of a LoRA's rank that one task covers."""
FP8_RECIPES = ("blockwise",)
FP8_BLOCK = 128
"""The values along a matmul's summed axis that share a scale."""
_CAST_TILE = 4 * FP8_BLOCK


@dataclass(frozen=True)
class Addition:
    """What an expert adds to W · v, for one of its two matrices: a bias, and scale * B · A · v."""

    bias: bool = False
    rank: int = 0
    scale: float = 1.0


@dataclass(frozen=True)
class MoeSpec:
    """The shape that a plan serves. `num_tokens` is a bucket, and the experts are one rank's."""

    num_tokens: int
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    dtype: str = "bfloat16"
    activation: Activation = field(default=Activation())
    gate_up: Addition = Addition()
    down: Addition = Addition()
    fp8: str | None = None
    """One of `FP8_RECIPES`, for the operands of all six matmuls."""
    packings: tuple[Packing | None, ...] = (None, None)
    """Of the two matrices, as [outputs, inputs], where they are quantised."""

    @property
    def z_width(self) -> int:
        return self.activation.arity * self.intermediate_size

    @property
    def is_plain(self) -> bool:
        """Whether the experts are SwiGLU, with or without a limit, and nothing more."""
        swiglu = Activation(limit=self.activation.limit)
        adds_nothing = self.gate_up == self.down == Addition()
        return self.activation == swiglu and adds_nothing and not self.fp8


class Extent(NamedTuple):
    rows: int
    columns: int


@dataclass(frozen=True)
class MoeSplit:
    """How ops are cut into tasks. A field named after an op is the size of that op's tile."""

    block_rows: int | None
    """The most rows in a block. With None, block b is all the rows of expert b."""
    up_proj: int
    down_proj: int
    act_grad: int
    gate_grad: int
    w1_grad: Extent
    w2_grad: Extent
    combine: int
    lag: int = 0
    """How many blocks an op runs behind its producer, so that it seldom has to wait."""
    copies: frozenset[str] = frozenset()
    """Which of `x_rows`, `dy_rows` and `x_rows_again` one rank writes out, by tasks of their own.
    The matmuls gather the others as they read."""
    group: int = 1
    """How many rows of tiles go through the columns together, and so share operands in L2."""
    num_slices: int = 1
    """The most tasks that share the rows of a whole expert's tile, so that a hot expert occupies
    many workers. A task's column is then its tile's times this, plus its slice."""
    slice_rows: int = 1
    """An expert has as few slices as keep each to this many rows. Its other tasks are spare."""

    def slice_of(self, column: int, num_rows: int) -> tuple[int, range]:
        """The tile's column, and the task's share of a block's rows."""
        column, index = divmod(column, self.num_slices)
        count = min(max(ceil_div(num_rows, self.slice_rows), 1), self.num_slices)
        first, stop = (min(at, count) * num_rows // count for at in (index, index + 1))
        return column, range(first, stop)

    def columns(self, op: str) -> int:
        """Of the tile of an op on a block."""
        if op.startswith("cast"):
            return _CAST_TILE if self.block_rows else self.down_proj
        return getattr(self, op, RANK_TILE)

    def extent(self, op: str) -> Extent:
        """The tile of a parameter's gradient: that of its matrix's, but along a rank."""
        rows, columns = self.w1_grad if "1" in op else self.w2_grad
        return Extent(
            RANK_TILE if op.startswith("lora_a") else rows,
            RANK_TILE if op.startswith("lora_b") else columns,
        )


class SplitMoe(NamedTuple):
    """The `spec` of one rank's plan. It answers as a `ParallelMoe` of one rank would."""

    shape: MoeSpec
    split: MoeSplit

    @property
    def num_ranks(self) -> int:
        return 1

    @property
    def num_rows(self) -> int:
        return self.shape.num_tokens * self.shape.top_k

    @property
    def transport(self) -> None:
        return None

    @property
    def owner(self) -> "SplitMoe":
        return self

    @property
    def num_blocks(self) -> int:
        """The most blocks that any routing fills."""
        if self.split.block_rows is None:
            return self.shape.num_experts
        return max_blocks(self.num_rows, self.shape.num_experts, self.split.block_rows)


class ParallelMoe(NamedTuple):
    """The `spec` of a push or pull plan."""

    shape: MoeSpec
    """The bucket of the group's largest token count, and one rank's experts."""
    split: MoeSplit
    num_ranks: int
    num_rows: int
    """The most rows that a rank receives."""
    transport: OneSided

    @property
    def owner(self) -> SplitMoe:
        """The experts' side of the work: each row received is a token with one route."""
        return SplitMoe(replace(self.shape, num_tokens=self.num_rows, top_k=1), self.split)


type Problem = SplitMoe | ParallelMoe


def max_blocks(num_routes: int, num_experts: int, block_rows: int) -> int:
    """Each expert that has rows ends in at most one block that is not full."""
    return num_routes // block_rows + min(num_experts, num_routes)


def cpu_split(spec: MoeSpec) -> MoeSplit:
    """One task per expert and op: the BLAS library does its own tiling."""
    hidden, width = spec.hidden_size, spec.intermediate_size
    return MoeSplit(
        block_rows=None,
        up_proj=width,
        down_proj=hidden,
        act_grad=width,
        gate_grad=hidden,
        w1_grad=Extent(spec.z_width // spec.activation.halves, hidden),
        w2_grad=Extent(hidden, width),
        combine=spec.num_tokens,
    )
