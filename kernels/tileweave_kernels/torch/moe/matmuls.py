"""The matmul ops, each as the function that computes one task."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from tileweave_kernels.common.moe import parts_of
from tileweave_kernels.torch.moe.activation import activate, activation_grad, gate_and_up, joined
from tileweave_kernels.torch.moe.buffers import MoeBuffers, TaskFunction, part
from tileweave_kernels.torch.moe.casts import cast
from tileweave_plan import Op, Tile
from tileweave_plan.moe.graph import (
    CASTS,
    ON_BLOCKS,
    ON_EXPERTS,
    TRANSPOSING,
    bias_of,
    cast_of,
    factors_of,
    scale_of,
    terms_of,
)
from tileweave_plan.moe.spec import FP8_BLOCK
from tileweave_plan.sizes import ceil_div

type Split = Callable[[Tensor], Sequence[Tensor]]


def _locate(state: MoeBuffers, op: Op, tile: Tile) -> tuple[int, slice, slice]:
    """A tile's expert, rows and columns."""
    expert, block = state.block(tile.row)
    column, lines = state.split.slice_of(tile.column, block.stop - block.start)
    rows = slice(block.start + lines.start, block.start + lines.stop)
    return expert, rows, part(column, state.split.columns(op.name))


def _cut(stacks: Sequence[Tensor], split: Split) -> Sequence[Tensor]:
    """A (gate, up) pair needs no cutting."""
    return split(stacks[0]) if len(stacks) == 1 else stacks


def _outputs(state: MoeBuffers, op: Op, tile: Tile, split: Split) -> list[Tensor]:
    """rows · matrixᵀ, summed over the op's terms, and its bias: for each part of the outputs."""
    expert, rows, columns = _locate(state, op, tile)

    def tiles(name: str) -> list[Tensor]:
        stacks = [matrix[None] for matrix in state.matrices(name, expert)]
        return [stack[0, columns] for stack in _cut(stacks, split)]

    (left, right), *others = ((state.read(name, rows), tiles(m)) for name, m in terms_of(op))
    totals = [left @ matrix.T for matrix in right]
    for left, right in others:
        totals = [total.addmm_(left, m.T) for total, m in zip(totals, right, strict=True)]
    if bias := bias_of(op):
        totals = [total.add_(values.T) for total, values in zip(totals, tiles(bias), strict=True)]
    return totals


def _input_grads(state: MoeBuffers, op: Op, tile: Tile) -> Tensor:
    """rows · matrix, summed over the op's terms."""
    expert, rows, columns = _locate(state, op, tile)
    terms: list[tuple[Tensor, Tensor]] = []
    for name, matrix in terms_of(op):
        right = [whole[:, columns] for whole in state.matrices(matrix, expert)]
        terms += zip(state.read(name, rows).chunk(len(right), 1), right, strict=True)
    total = terms[0][0] @ terms[0][1]
    for term in terms[1:]:
        total.addmm_(*term)
    return total


def _parts(state: MoeBuffers, name: str, rows: slice, columns: slice) -> list[Tensor]:
    return [p[:, columns] for p in gate_and_up(state.buffers[name][rows], state.shape.activation)]


def _write(
    state: MoeBuffers, op: Op, name: str, rows: slice, columns: slice, *halves: Tensor
) -> None:
    """Rounds a tile to the activations' dtype, and stores each form of it that the op writes."""
    forms = {name: None, cast_of(name): (1, FP8_BLOCK), cast_of(name, True): (FP8_BLOCK, 1)}
    for form, block in forms.items():
        if form in op.writes:
            targets = state.buffers[form][rows].chunk(len(halves), 1)
            for target, values in zip(targets, halves, strict=True):
                values = values.to(state.buffers["x"].dtype)
                target[:, columns] = cast(values, *block) if block else values


def cast_rows(state: MoeBuffers, op: Op, tile: Tile) -> None:
    _, rows, columns = _locate(state, op, tile)
    values = state.read(op.reads[0], rows)[:, columns]
    _write(state, op, op.name.removeprefix("cast_"), rows, columns, values)


def up_proj(state: MoeBuffers, op: Op, tile: Tile) -> None:
    (_, rows, columns), activation = _locate(state, op, tile), state.shape.activation
    z = _outputs(state, op, tile, partial(gate_and_up, activation=activation))
    z = [values.to(state.buffers["x"].dtype) for values in z]
    _write(state, op, "a", rows, columns, activate(z, activation))
    if "z" in state.buffers:
        for kept, values in zip(_parts(state, "z", rows, columns), z, strict=True):
            kept.copy_(values)


def project(state: MoeBuffers, op: Op, tile: Tile) -> None:
    """Any matmul on a block that has nothing fused into it."""
    (_, rows, columns), scale = _locate(state, op, tile), scale_of(op.name, state.shape)
    if op.name in TRANSPOSING:
        (total,) = _outputs(state, op, tile, lambda stack: [stack])
    else:
        total = _input_grads(state, op, tile)
    state.buffers[op.writes[0]][rows, columns] = total if scale == 1 else scale * total


def act_grad(state: MoeBuffers, op: Op, tile: Tile) -> None:
    """da = dy · W2, and from it and z: dz, the weighted a, and a part of the routing gradient."""
    (expert, rows, columns), activation = _locate(state, op, tile), state.shape.activation
    da, z = _input_grads(state, op, tile).float(), _parts(state, "z", rows, columns)
    weights, column = state.read(op.reads[-1], rows), tile.column // state.split.num_slices
    grads = activation_grad(da * weights, z, activation)
    if activation.interleaved:
        doubled = part(column, 2 * state.split.act_grad)
        _write(state, op, "dz", rows, doubled, joined(grads, activation))
    else:
        _write(state, op, "dz", rows, columns, *grads)
    a = activate(z, activation)
    _write(state, op, "weighted_a", rows, columns, a * weights)
    products = (da * a).sum(1)
    if (bias := bias_of(op)) and column == 0:
        dy = state.read("dy" if "dy" in op.reads else "dy_rows", rows).float()
        products += (dy * state.buffers[bias][expert].T).sum(1)
    state.buffers["dweight_parts"][rows, column] = products


def parameter_grad(state: MoeBuffers, op: Op, tile: Tile) -> None:
    """A bias's input is 1, or where the routing weight comes after it, that weight."""
    if (name := op.writes[0]) not in state.buffers:
        return
    extent, rows = state.split.extent(op.name), state.expert_rows[tile.expert]
    _, halves, height, *_ = state.layouts[name]
    half, row = divmod(tile.row, ceil_div(height, extent.rows))
    outputs, columns = part(row, extent.rows), part(tile.column, extent.columns)
    dout, *given = (state.read(buffer, rows) for buffer in factors_of(op))
    inputs = given[0] if given else dout.new_ones((len(dout), 1))
    into = _cut(parts_of(state.buffers, name), lambda stack: stack.chunk(halves, 1))[half]
    dout = dout.chunk(halves, 1)[half][:, outputs].to(inputs.dtype)
    weight_grad(dout, inputs[:, columns], into[tile.expert, outputs, columns], state.accumulate)


def weight_grad(dout: Tensor, inputs: Tensor, into: Tensor, accumulate: bool) -> None:
    """doutᵀ · inputs, written over `into` or added to it. It starts no matmul without rows."""
    if len(inputs):
        (into.add_ if accumulate else into.copy_)(dout.T @ inputs)
    elif not accumulate:
        into.zero_()


TASKS: dict[str, TaskFunction] = {
    **dict.fromkeys(ON_BLOCKS, project),
    **dict.fromkeys(ON_EXPERTS, parameter_grad),
    **dict.fromkeys(CASTS, cast_rows),
    "up_proj": up_proj,
    "act_grad": act_grad,
}
