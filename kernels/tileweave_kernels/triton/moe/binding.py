"""The templates of the workers' arguments, for one rank's kernels and for several ranks'."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tileweave_kernels.common.moe import Stack
from tileweave_kernels.triton.launcher import Pointer
from tileweave_kernels.triton.moe.fp8.tiles import Tiles, bind_tiles
from tileweave_kernels.triton.moe.operands import View, bind
from tileweave_kernels.triton.moe.stages import Stage


class Call(NamedTuple):
    """The tensors that tasks reach through plain pointers. None where a pass has no such tensor."""

    routing: Any
    weights: Any
    x: Any
    z: Any
    z_rows: int
    """How many rows of a block the forward puts in z: all, or none if no backward follows."""
    x_rows: Any
    out_rows: Any
    """The rows of y or of dx."""
    out: Any
    dy: Any = None
    dy_rows: Any = None
    weighted_a: Any = None
    dweight_parts: Any = None
    dweights: Any = None


def calls_of(names: Collection[str], block_rows: int) -> tuple[Call, Call | None]:
    """The experts' side of a pass that has the buffers `names`, and in a group the tokens' side."""

    def first(*choices: str) -> Pointer | None:
        return next((Pointer(name) for name in choices if name in names), None)

    shared = [Pointer(name) for name in ("routing", "weights", "x")]
    if "y" in names:
        z = (first("z", "y"), block_rows * ("z" in names))
        call = Call._make((*shared, *z, *map(first, ("x_rows", "y_rows", "y")), *[None] * 5))
    else:
        rest = map(
            first, ("dx_rows", "dx", "dy", "dy_rows", "weighted_a", "dweight_parts", "dweights")
        )
        call = Call._make((*shared, first("z"), 0, first("x_rows_again", "x_rows"), *rest))
    if "returned" not in names:
        return call, None
    parts = call.dweight_parts and Pointer("returned_dweights")
    source = call._replace(out_rows=Pointer("returned"), dweight_parts=parts)
    return call._replace(routing=Pointer("owner"), weights=Pointer("row_weights")), source


class Added(NamedTuple):
    """The operands of a matmul's low-rank term, and its bias. None for what it lacks."""

    low: Any
    factor: Any
    bias: Any


class Fp8Operands(NamedTuple):
    """What an FP8 op has in place of `Added`. None for what it lacks."""

    left: Any
    right: Any
    """The operands again, as pointers to read their scales through."""
    bias: Any
    exact: Any
    by_rows: Any
    by_columns: Any
    weighted_a: Any


def operands_of(stage: Stage, stacks: Mapping[str, Stack], itemsize: int) -> list[Any]:
    """The left, right and output operand and the `Added`, with None for any that the op lacks."""

    def bound(view: View | Tiles | None) -> Any:
        if isinstance(view, Tiles):
            return bind_tiles(view, stage.num_experts)
        return view and bind(view, stage.num_experts, stacks, itemsize)

    views = (stage.left, stage.right, stage.out, stage.low, stage.factor, stage.bias)
    left, right, out, low, factor, bias = map(bound, views)
    if not stage.fp8:
        return [left, right, out, Added(low, factor, bias) if low or factor or bias else None]
    scales = [Pointer(view.name) if isinstance(view, Tiles) else None for view in views[:2]]
    written = [name and Pointer(name) for name in vars(stage.fp8).values()]
    return [left, right, out, Fp8Operands._make((*scales, bias, low, *written))]
