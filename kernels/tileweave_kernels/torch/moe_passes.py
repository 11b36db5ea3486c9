"""One method per op of the `cpu` and `sm90` MoE graphs. Each computes one tile."""

import torch
from torch import Tensor

from tileweave_kernels import observe
from tileweave_kernels.moe_interface import MoeInputs, WeightGrads
from tileweave_kernels.torch.moe_math import (
    product,
    project,
    sum_routes,
    swiglu,
    swiglu_grad,
    weight_grad,
)
from tileweave_kernels.torch.moe_routing import read_routing
from tileweave_kernels.torch.moe_scratch import WEIGHT_OPS, scratch_buffers
from tileweave_kernels.workspace import allocate
from tileweave_plan import Plan, Task, Tile
from tileweave_plan.cache import ceil_div
from tileweave_plan.moe import SplitMoe


def _part(index: int, size: int) -> slice:
    return slice(index * size, (index + 1) * size)


def _crop(matrix: Tensor, part: slice, axis: int = 1) -> Tensor:
    """A view costs microseconds, which add up over the experts, so a whole matrix gets none."""
    if part.start == 0 and part.stop >= matrix.shape[axis]:
        return matrix
    return matrix[:, part] if axis else matrix[part]


class _Pass:
    """The tensors of one call. Row buffers end in a row of zeros for the slots with no route."""

    weight_grads: WeightGrads | None = None

    def __init__(
        self, plan: Plan[SplitMoe], inputs: MoeInputs, z: Tensor | None, running: Plan | None = None
    ) -> None:
        """`running` is the plan whose tasks will run, if it is a larger one around `plan`."""
        spec, self.split = plan.spec
        self.inputs = inputs
        self.width = spec.intermediate_size
        self.routing = read_routing(
            inputs.routing, len(inputs.x), spec.top_k, self.split.block_rows
        )
        num_rows = self.routing.num_rows
        shapes = {
            **dict.fromkeys(
                ("x_rows", "x_rows_again", "y_rows", "dy_rows", "dx_rows"),
                (num_rows + 1, spec.hidden_size),
            ),
            **dict.fromkeys(("a", "weighted_a"), (num_rows, self.width)),
            "dz": (num_rows, 2 * self.width),
        }
        self.scratch = frozenset() if observe.reads_buffers() else scratch_buffers(running or plan)
        most = max(rows.stop - rows.start for rows in self.routing.expert_rows)
        self.buffers = {
            name: inputs.x.new_empty(most + 1, shapes.pop(name)[1]) for name in self.scratch
        }
        self.buffers |= allocate(plan, shapes, inputs.x)
        self.z = inputs.x.new_empty((num_rows, 2 * self.width)) if z is None else z
        self.w1_halves = inputs.experts.halves()

    def run(self, task: Task) -> None:
        if task.op == "combine" or task.op in WEIGHT_OPS:
            getattr(self, task.op)(task.tile)
        elif task.tile.row < len(self.routing.blocks):
            expert, rows = self.routing.blocks[task.tile.row]
            if rows.start < rows.stop:
                getattr(self, task.op)(expert, rows, task.tile.column)

    def tensors(self) -> dict[str, Tensor]:
        """What the tasks have read and written, by the names in the plan."""
        named = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return (
            named
            | self.buffers
            | {
                "x": self.inputs.x,
                "weights": self.inputs.weights,
                "row_token": self.routing.row_token,
            }
        )

    def rows(self, name: str, rows: slice) -> Tensor:
        buffer = self.buffers[name]
        return buffer[: rows.stop - rows.start] if name in self.scratch else buffer[rows]

    def _rows_of(self, tokens: Tensor, copy: str, rows: slice) -> Tensor:
        """The copy that a dispatch task made, or else a fresh gather."""
        if copy in self.buffers:
            return self.buffers[copy][rows]
        return tokens.index_select(0, self.routing.row_token[rows])

    def _copy(self, tokens: Tensor, copy: str, rows: slice) -> None:
        torch.index_select(tokens, 0, self.routing.row_token[rows], out=self.buffers[copy][rows])

    def _halves(self, z: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
        gate, up = z.chunk(2, 1)
        return _crop(gate, columns), _crop(up, columns)


class ForwardPass(_Pass):
    def __init__(
        self, plan: Plan[SplitMoe], inputs: MoeInputs, z: Tensor | None, running: Plan | None = None
    ) -> None:
        super().__init__(plan, inputs, z, running)
        self.y = torch.empty_like(inputs.x)
        self.buffers["y_rows"][-1] = 0
        self.z[self.routing.num_rows :] = 0

    def dispatch(self, expert: int, rows: slice, column: int) -> None:
        self._copy(self.inputs.x, "x_rows", rows)

    def up_proj(self, expert: int, rows: slice, column: int) -> None:
        x_rows = self._rows_of(self.inputs.x, "x_rows", rows)
        columns = _part(column, self.split.up_proj)
        z = self.z[rows]
        gate, up = self._halves(z, columns)
        gate_up = self.inputs.experts.gate_up
        if len(gate_up) == 1 and self.split.up_proj >= self.width:
            project(x_rows, gate_up[0][expert].T, out=z)
        else:
            for weight, out in zip(self.w1_halves, (gate, up), strict=True):
                project(x_rows, weight[expert, columns].T, out=out)
        swiglu(gate, up, self.inputs.swiglu_limit, _crop(self.rows("a", rows), columns))

    def down_proj(self, expert: int, rows: slice, column: int) -> None:
        columns = _part(column, self.split.down_proj)
        weight = _crop(self.inputs.experts.down[expert], columns, 0)
        project(self.rows("a", rows), weight.T, out=_crop(self.rows("y_rows", rows), columns))

    def combine(self, tile: Tile) -> None:
        tokens = _part(tile.row, self.split.combine)
        route_row = self.routing.route_row[tokens]
        weights = self.inputs.weights[tokens].masked_fill(route_row == self.routing.num_rows, 0)
        self.y[tokens] = sum_routes(self.buffers["y_rows"], route_row, weights)


class BackwardPass(_Pass):
    def __init__(
        self,
        plan: Plan[SplitMoe],
        inputs: MoeInputs,
        z: Tensor,
        dy: Tensor,
        weight_grads: WeightGrads | None,
        running: Plan | None = None,
    ) -> None:
        super().__init__(plan, inputs, z, running)
        self.dy, self.weight_grads = dy, weight_grads
        self.dx, self.dweights = torch.empty_like(dy), torch.empty_like(inputs.weights)
        self.row_weights = inputs.weights.flatten().index_select(0, self.routing.row_route)[:, None]
        num_parts = ceil_div(self.width, self.split.act_grad)
        self.dweight_parts = self.dweights.new_zeros((self.routing.num_rows + 1, num_parts))
        self.buffers["dx_rows"][-1] = 0
        self.dw1_halves = () if weight_grads is None else weight_grads.into.halves()

    def dispatch(self, expert: int, rows: slice, column: int) -> None:
        self._copy(self.dy, "dy_rows", rows)

    def redispatch(self, expert: int, rows: slice, column: int) -> None:
        self._copy(self.inputs.x, "x_rows_again", rows)

    def act_grad(self, expert: int, rows: slice, column: int) -> None:
        columns = _part(column, self.split.act_grad)
        dy_rows = self._rows_of(self.dy, "dy_rows", rows)
        da = product(dy_rows, _crop(self.inputs.experts.down[expert], columns)).float()
        weights = self.row_weights[rows]
        gate, up = self._halves(self.z[rows], columns)
        dgate, dup = self._halves(self.rows("dz", rows), columns)
        a = swiglu_grad(da, gate, up, self.inputs.swiglu_limit, dgate, dup, weights)
        torch.sum(da.mul_(a), 1, out=self.dweight_parts[rows, column])
        _crop(self.rows("weighted_a", rows), columns).copy_(a.mul_(weights))

    def gate_grad(self, expert: int, rows: slice, column: int) -> None:
        columns = _part(column, self.split.gate_grad)
        dz, out = self.rows("dz", rows), _crop(self.rows("dx_rows", rows), columns)
        weights = [_crop(weight[expert], columns) for weight in self.inputs.experts.gate_up]
        project(_crop(dz, slice(0, weights[0].shape[0])), weights[0], out=out)
        if len(weights) == 2:
            project(dz[:, self.width :], weights[1], out, accumulate=True)

    def w1_grad(self, tile: Tile) -> None:
        if self.weight_grads is None:
            return
        extent, rows = self.split.w1_grad, self.routing.expert_rows[tile.expert]
        half, part = divmod(tile.row, ceil_div(self.width, extent.rows))
        outputs, inputs = _part(part, extent.rows), _part(tile.column, extent.columns)
        dz = _crop(self.rows("dz", rows)[:, _part(half, self.width)], outputs)
        x_rows = _crop(self._rows_of(self.inputs.x, "x_rows_again", rows), inputs)
        into = _crop(_crop(self.dw1_halves[half][tile.expert], outputs, 0), inputs)
        weight_grad(dz, x_rows, into, self.weight_grads.accumulate)

    def w2_grad(self, tile: Tile) -> None:
        if self.weight_grads is None:
            return
        extent, rows = self.split.w2_grad, self.routing.expert_rows[tile.expert]
        outputs, inputs = _part(tile.row, extent.rows), _part(tile.column, extent.columns)
        dy_rows = _crop(self._rows_of(self.dy, "dy_rows", rows), outputs)
        into = _crop(_crop(self.weight_grads.into.down[tile.expert], outputs, 0), inputs)
        a = _crop(self.rows("weighted_a", rows), inputs)
        weight_grad(dy_rows, a, into, self.weight_grads.accumulate)

    def combine(self, tile: Tile) -> None:
        tokens = _part(tile.row, self.split.combine)
        route_row = self.routing.route_row[tokens]
        self.dx[tokens] = sum_routes(self.buffers["dx_rows"], route_row, None)
        self.dweights[tokens] = self.dweight_parts[route_row].sum(2)
