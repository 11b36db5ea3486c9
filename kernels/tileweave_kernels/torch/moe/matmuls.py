"""The six matmul ops, each as the function that computes one task."""

from torch import Tensor

from tileweave_kernels.torch.moe.activation import activate, activation_grad
from tileweave_kernels.torch.moe.state import State, TaskFunction, part
from tileweave_plan import Op, Tile
from tileweave_plan.cache import ceil_div


def _halves(state: State, name: str, rows: slice, columns: slice) -> list[Tensor]:
    return [half[:, columns] for half in state.buffers[name][rows].chunk(2, 1)]


def up_proj(state: State, op: Op, tile: Tile) -> None:
    (expert, rows), columns = state.block(tile.row), part(tile.column, state.split.up_proj)
    x = state.read(op.reads[0], rows)
    gate, up = (x @ weight[expert, columns].T for weight in state.job.experts.halves())
    state.buffers["a"][rows, columns] = activate(gate, up, state.job.activation)
    if "z" in state.buffers:
        for half, values in zip(_halves(state, "z", rows, columns), (gate, up), strict=True):
            half.copy_(values)


def down_proj(state: State, op: Op, tile: Tile) -> None:
    (expert, rows), columns = state.block(tile.row), part(tile.column, state.split.down_proj)
    weight = state.job.experts.down[expert, columns]
    state.buffers["y_rows"][rows, columns] = state.read("a", rows) @ weight.T


def act_grad(state: State, op: Op, tile: Tile) -> None:
    """da = dy · W2, and from it and z: dz, the weighted a, and a part of the routing gradient."""
    (expert, rows), columns = state.block(tile.row), part(tile.column, state.split.act_grad)
    dy, *_, route_weights = op.reads
    da = (state.read(dy, rows) @ state.job.experts.down[expert, :, columns]).float()
    (gate, up), weights = _halves(state, "z", rows, columns), state.read(route_weights, rows)
    grads = activation_grad(da * weights, gate, up, state.job.activation)
    for half, grad in zip(_halves(state, "dz", rows, columns), grads, strict=True):
        half.copy_(grad)
    a = activate(gate, up, state.job.activation)
    state.buffers["weighted_a"][rows, columns] = a * weights
    state.buffers["dweight_parts"][rows, tile.column] = (da * a).sum(1)


def gate_grad(state: State, op: Op, tile: Tile) -> None:
    (expert, rows), columns = state.block(tile.row), part(tile.column, state.split.gate_grad)
    first, *second = (weight[expert, :, columns] for weight in state.job.experts.gate_up)
    dz = state.read("dz", rows)
    dx = dz[:, : len(first)] @ first
    for weight in second:
        dx.addmm_(dz[:, len(first) :], weight)
    state.buffers["dx_rows"][rows, columns] = dx


def w1_grad(state: State, op: Op, tile: Tile) -> None:
    if grads := state.job.weight_grads:
        extent, rows = state.split.w1_grad, state.expert_rows[tile.expert]
        half, row = divmod(tile.row, ceil_div(state.shape.intermediate_size, extent.rows))
        outputs, inputs = part(row, extent.rows), part(tile.column, extent.columns)
        dz, x = state.read("dz", rows).chunk(2, 1)[half], state.read(op.reads[0], rows)
        into = grads.into.halves()[half][tile.expert, outputs, inputs]
        weight_grad(dz[:, outputs], x[:, inputs], into, grads.accumulate)


def w2_grad(state: State, op: Op, tile: Tile) -> None:
    if grads := state.job.weight_grads:
        extent, rows = state.split.w2_grad, state.expert_rows[tile.expert]
        outputs, inputs = part(tile.row, extent.rows), part(tile.column, extent.columns)
        dy, a = (state.read(name, rows) for name in op.reads)
        into = grads.into.down[tile.expert, outputs, inputs]
        weight_grad(dy[:, outputs], a[:, inputs], into, grads.accumulate)


def weight_grad(dout: Tensor, inputs: Tensor, into: Tensor, accumulate: bool) -> None:
    """doutᵀ · inputs, written over `into` or added to it. It starts no matmul without rows."""
    if len(inputs):
        (into.add_ if accumulate else into.copy_)(dout.T @ inputs)
    elif not accumulate:
        into.zero_()


TASKS: dict[str, TaskFunction] = {
    task.__name__: task for task in (up_proj, down_proj, act_grad, gate_grad, w1_grad, w2_grad)
}
