"""Footprints and costs of the `sm90` and `cpu` MoE plans.

Rows are counted in segments: with P ranks, row b·P + p of an owner's buffer is what source p put in
block b, and of a source's buffer, what block b of owner p sent back. Gate and up share a column,
since no task parts them. Each of those rows is cut again into the split's slices.
"""

import math
from collections.abc import Sequence
from typing import Any

from tileweave_plan.footprints import Buffer, Geometry, Interval, Region, Work, length, part
from tileweave_plan.model import Plan, Task
from tileweave_plan.moe.graph import CASTS, FP8, ON_BLOCKS, ON_EXPERTS, SENDS, layouts_of, terms_of
from tileweave_plan.moe.schedule import plan_parallel_moe
from tileweave_plan.moe.spec import Problem
from tileweave_plan.sizes import ceil_div


class MoeGeometry(Geometry):
    def __init__(self, plan: Plan[Problem]) -> None:
        super().__init__(plan)
        self.problem = problem = plan.spec
        self.shape, self.split = shape, split = problem.shape, problem.split
        self.layouts, self.pulls = layouts_of(problem), problem.transport == "pull"
        self.value_bytes = 4 if shape.dtype == "float32" else 2
        self.operand_bytes = 1 if shape.fp8 else self.value_bytes
        num_routes, num_blocks = shape.num_tokens * shape.top_k, problem.owner.num_blocks
        self.route([1] * shape.num_experts)
        entries = {
            "tokens": shape.num_tokens,
            "routes": num_routes,
            "rows": num_blocks * split.block_rows if split.block_rows else problem.num_rows,
            "experts": shape.num_experts,
        }
        self.buffers = {}
        for name, layout in self.layouts.items():
            count = entries[layout.axis]
            num_rows = count * layout.halves * layout.height
            if layout.axis in ("routes", "rows"):
                num_rows = num_blocks * problem.num_ranks * split.num_slices
            # The parts of the routing weights' gradient are cut as the columns that they sum.
            along_z = name in ("z", "dz", "dz8", "dz8t", "dweight_parts")
            width = shape.intermediate_size if along_z else layout.width
            # LoRA's rows are too small to be worth the proof that two can share storage.
            axis = name if "low" in name else FP8 if layout.dtype == FP8 else layout.axis
            self.buffers[name] = Buffer(axis, num_rows, width, count * layout.entry_bytes)
        self.transient = frozenset(
            name for name, layout in self.layouts.items() if layout.axis == "rows" and name != "z"
        )
        self.segment_ops = (*SENDS, "combine") if problem.transport else SENDS

    def route(self, shares: Sequence[float]) -> None:
        shape, height = self.shape, self.split.block_rows
        if len(shares) != shape.num_experts or min(shares) < 0 or not sum(shares) > 0:
            raise ValueError(f"shares must be {shape.num_experts} weights, one for each expert")
        each = shape.num_tokens * shape.top_k / sum(shares)
        self.expert_rows = [share * each for share in shares]
        self.blocks = [
            (expert, min(rows - first, height or rows))
            for expert, rows in enumerate(self.expert_rows)
            for first in (range(0, math.ceil(rows), height) if height else [0])
        ]

    def plan_of(self, rank: int) -> Plan[Any]:
        return plan_parallel_moe.__wrapped__(self.problem, self.plan.direction, rank)

    def region(self, task: Task, buffer: str, writing: bool) -> Region:
        rank, rows, columns = self.whole(buffer)
        op, tile, num_ranks = task.op, task.tile, self.problem.num_ranks
        num_slices = self.split.num_slices
        size = num_ranks * num_slices
        if op in SENDS and not writing:
            return tile.peer, rows, columns
        if op in self.segment_ops:
            remote = writing and (op == "combine" or not self.pulls)
            holder, other = (tile.peer, rank) if remote else (rank, tile.peer)
            return holder, part(other, num_slices, size, tile.row * size), columns
        if op in ON_BLOCKS and writing:
            column, index = divmod(tile.column, num_slices)
            rows = part(index, num_ranks, size, tile.row * size)
            columns = part(column, self.split.columns(op), columns[1])
        elif op in ON_BLOCKS:
            rows = part(tile.row, size, rows[1])
        elif op in ON_EXPERTS and writing:
            rows, columns = self._weight_tile(task)
        elif op in ON_EXPERTS and self.split.block_rows is None:
            rows = part(tile.expert, size, rows[1])
        elif op in ("publish", "combine", "reduce") and writing:
            rows = part(tile.row, self.split.combine, rows[1])
        return rank, rows, columns

    def _weight_tile(self, task: Task) -> tuple[Interval, Interval]:
        layout, tile = self.layouts[self.ops[task.op].writes[0]], task.tile
        extent = self.split.extent(task.op)
        half, row = divmod(tile.row, ceil_div(layout.height, extent.rows))
        first = (tile.expert * layout.halves + half) * layout.height
        rows = part(row, extent.rows, layout.height, first)
        return rows, part(tile.column, extent.columns, layout.width)

    def work(self, task: Task) -> Work:
        hidden, size = self.shape.hidden_size, self.value_bytes
        if task.op in ON_EXPERTS:
            outputs, inputs = self._weight_tile(task)
            rows = self.expert_rows[task.tile.expert]
            key, column_bytes = (task.op, task.tile.expert), rows * self.operand_bytes
            reads = (
                ((*key, "outputs", outputs), length(outputs) * column_bytes),
                ((*key, "inputs", inputs), length(inputs) * column_bytes),
            )
            values = length(outputs) * length(inputs)
            return Work(2 * rows * values, reads, values * size)
        if task.op in ON_BLOCKS:
            return self._block_work(task)
        if task.op in self.segment_ops:
            moved = self._rows_of_block(task.tile.row)[1] / self.problem.num_ranks * hidden
            sent = moved * size * (-1 if self.pulls and task.op in SENDS else 1)
            return Work(moved, ((task, moved * size),), moved * size, sent) if moved else Work()
        if self.ops[task.op].unit == "link":
            return Work()
        values = length(part(task.tile.row, self.split.combine, self.shape.num_tokens)) * hidden
        read = values * (1 if task.op == "publish" else self.shape.top_k)
        return Work(2 * read, ((task, read * size),), values * size)

    def _rows_of_block(self, block: int) -> tuple[int, float]:
        """A block's expert and its number of rows."""
        return self.blocks[block] if block < len(self.blocks) else (0, 0)

    def _block_work(self, task: Task) -> Work:
        (expert, whole), size = self._rows_of_block(task.tile.row), self.value_bytes
        column, lines = self.split.slice_of(task.tile.column, math.ceil(whole))
        if not lines:
            return Work(is_spare=task.tile.column % self.split.num_slices > 0)
        rows = whole * len(lines) / math.ceil(whole)
        op = self.ops[task.op]
        if task.op in CASTS:
            cut = part(column, self.split.columns(task.op), self.shape.hidden_size)
            values = rows * length(cut)
            return Work(values, ((task, values * size),), values * len(op.writes))
        lefts = (self.layouts[name] for name, _ in terms_of(op))
        inner, arity = sum(left.halves * left.width for left in lefts), self.shape.activation.arity
        # For each column: the products, and the other values moved.
        fused = {"up_proj": (arity, arity + 1), "act_grad": (1, 2 * arity + 1)}
        products, moved = fused.get(task.op, (1, 1))
        width = self.buffers[op.writes[0]].num_columns
        columns = length(part(column, self.split.columns(task.op), width))
        reads = (
            ((task.op, task.tile.row, lines), rows * inner * self.operand_bytes),
            ((task.op, expert, column), inner * columns * products * self.operand_bytes),
        )
        return Work(2 * rows * inner * columns * products, reads, rows * columns * moved * size)
