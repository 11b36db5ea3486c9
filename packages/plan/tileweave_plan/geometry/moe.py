"""Footprints and costs of one rank's `sm90` and `cpu` MoE plans.

Row buffers are counted in blocks. Gate and up share a column, since no task parts them.
"""

import math

from tileweave_plan.cache import ceil_div
from tileweave_plan.geometry.base import Buffer, Geometry, Interval, Region, Work, length, part
from tileweave_plan.model import Plan, Task
from tileweave_plan.moe import SplitMoe

_COPIES = ("dispatch", "redispatch")
_BLOCK_MATMULS = ("up_proj", "down_proj", "act_grad", "gate_grad")
_WEIGHT_GRADS = ("w1_grad", "w2_grad")
_HIDDEN_ROWS = ("x_rows", "x_rows_again", "y_rows", "dy_rows", "dx_rows")


class MoeGeometry(Geometry):
    transient = frozenset({*_HIDDEN_ROWS, "a", "weighted_a", "dz", "dweight_parts"})

    def __init__(self, plan: Plan[SplitMoe]) -> None:
        super().__init__(plan)
        self.shape, self.split = shape, split = plan.spec
        self.num_blocks = plan.spec.num_blocks
        self.value_bytes = size = 4 if shape.dtype == "float32" else 2
        hidden, width = shape.hidden_size, shape.intermediate_size
        tokens, experts = shape.num_tokens, shape.num_experts
        self.expert_rows = tokens * shape.top_k / experts
        rows = self.num_blocks * split.block_rows if split.block_rows else tokens * shape.top_k

        def blocks(columns: int, row_bytes: int) -> Buffer:
            return Buffer("blocks", self.num_blocks, columns, rows * row_bytes)

        self.buffers = {
            **dict.fromkeys(_HIDDEN_ROWS, blocks(hidden, hidden * size)),
            **dict.fromkeys(("a", "weighted_a"), blocks(width, width * size)),
            **dict.fromkeys(("z", "dz"), blocks(width, 2 * width * size)),
            "dweight_parts": blocks(width, 4 * ceil_div(width, split.act_grad)),
            **dict.fromkeys(("y", "dx"), Buffer("tokens", tokens, hidden, tokens * hidden * size)),
            "dweights": Buffer("tokens", tokens, shape.top_k, tokens * shape.top_k * 4),
            "dw1": Buffer("dw1", experts * 2 * width, hidden, experts * 2 * width * hidden * size),
            "dw2": Buffer("dw2", experts * hidden, width, experts * hidden * width * size),
        }

    def region(self, task: Task, buffer: str, writing: bool) -> Region:
        rank, rows, columns = self.whole(buffer)
        row, column, expert, _ = task.tile
        if task.op in _BLOCK_MATMULS or task.op in _COPIES:
            rows = (row, row + 1)
            if writing and task.op in _BLOCK_MATMULS:
                columns = part(column, getattr(self.split, task.op), columns[1])
        elif task.op in _WEIGHT_GRADS and writing:
            rows, columns = self._weight_tile(task)
        elif task.op in _WEIGHT_GRADS and self.split.block_rows is None:
            rows = (expert, expert + 1)
        elif task.op == "combine" and writing:
            rows = part(row, self.split.combine, rows[1])
        return rank, rows, columns

    def _weight_tile(self, task: Task) -> tuple[Interval, Interval]:
        hidden, width = self.shape.hidden_size, self.shape.intermediate_size
        halves, height, breadth = (2, width, hidden) if task.op == "w1_grad" else (1, hidden, width)
        extent, tile = getattr(self.split, task.op), task.tile
        half, row = divmod(tile.row, ceil_div(height, extent.rows))
        first = (tile.expert * halves + half) * height
        return part(row, extent.rows, height, first), part(tile.column, extent.columns, breadth)

    def work(self, task: Task) -> Work:
        shape, size = self.shape, self.value_bytes
        if task.op in _WEIGHT_GRADS:
            outputs, inputs = self._weight_tile(task)
            key, column_bytes = (task.op, task.tile.expert), self.expert_rows * size
            reads = (
                ((*key, "outputs", outputs), length(outputs) * column_bytes),
                ((*key, "inputs", inputs), length(inputs) * column_bytes),
            )
            values = length(outputs) * length(inputs)
            return Work(2 * self.expert_rows * values, reads, values * size)
        if task.op == "combine":
            tokens = length(part(task.tile.row, self.split.combine, shape.num_tokens))
            values = tokens * shape.hidden_size
            routes = values * shape.top_k
            return Work(2 * routes, ((task, routes * size),), values * size)
        return self._block_work(task)

    def rows_of_block(self, block: int) -> tuple[int, float]:
        """A block's expert and its number of rows, when all experts get equally many."""
        block_rows = self.split.block_rows or self.expert_rows
        expert, index = divmod(block, math.ceil(self.expert_rows / block_rows))
        rows = min(self.expert_rows - index * block_rows, block_rows)
        return expert, rows if expert < self.shape.num_experts else 0

    def _block_work(self, task: Task) -> Work:
        hidden, width = self.shape.hidden_size, self.shape.intermediate_size
        (expert, rows), size = self.rows_of_block(task.tile.row), self.value_bytes
        if not rows:
            return Work()
        if task.op in _COPIES:
            return Work(rows * hidden, ((task, rows * hidden * size),), rows * hidden * size)
        # The inner size; all columns; and for each column, the products and the other values moved.
        inner, total, products, moved = {
            "up_proj": (hidden, width, 2, 3),
            "down_proj": (width, hidden, 1, 1),
            "act_grad": (hidden, width, 1, 5),
            "gate_grad": (2 * width, hidden, 1, 1),
        }[task.op]
        columns = length(part(task.tile.column, getattr(self.split, task.op), total))
        reads = (
            ((task.op, task.tile.row), rows * inner * size),
            ((task.op, expert, task.tile.column), inner * columns * products * size),
        )
        return Work(2 * rows * inner * columns * products, reads, rows * columns * moved * size)
