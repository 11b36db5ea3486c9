"""Footprints and costs of the `ascend910b` MoE plans.

Row (e·P + p)·S + s of a buffer is the s-th row that local expert e exchanges with rank p. A backend
packs the rows that exist in the same order.
"""

from tileweave_plan.ascend.moe import OPS, AscendMoe, plan_ascend_moe
from tileweave_plan.footprints import (
    SWIGLU_OPERATIONS,
    Buffer,
    Geometry,
    Region,
    Work,
    length,
    part,
)
from tileweave_plan.model import Plan, Task


class AscendGeometry(Geometry):
    transient = frozenset({"y_rows", "dy_rows", "da", "dz", "dx_rows"})

    def __init__(self, plan: Plan[AscendMoe]) -> None:
        super().__init__(plan)
        self.spec = spec = plan.spec
        self.value_bytes = spec.dtype_size
        self.units = {op.name: op.unit for op in OPS[plan.direction][:-1]}
        self.expert_rows = spec.ep * spec.num_tokens
        self.pair_rows = spec.num_tokens * min(spec.top_k / spec.num_experts, 1)
        """Rows that one source sends to one expert."""
        self.buffers = {}
        for name in (name for op in plan.ops for name in op.writes):
            layout, width = spec.layouts[name], spec.width(name)
            height = layout.width if layout.axis == "experts" else self.expert_rows
            rows = spec.num_local_experts * height
            self.buffers[name] = Buffer(layout.axis, rows, width, rows * width * spec.dtype_size)

    def plan_of(self, rank: int) -> Plan[AscendMoe]:
        return plan_ascend_moe.__wrapped__(self.spec, self.plan.direction, rank)

    def region(self, task: Task, buffer: str, writing: bool) -> Region:
        spec, rank, unit = self.spec, self.plan.rank, self.units.get(task.op)
        row, column, expert, peer = task.tile
        _, num_rows, num_columns, _ = self.buffers[buffer]
        columns = (0, num_columns)
        if unit == "link":
            holder, other = (peer, rank) if writing else (rank, peer)
            first = (expert * spec.ep + other) * spec.num_tokens
            return holder, part(row, spec.split, spec.num_tokens, first), columns
        if unit == "vector":
            return rank, part(row, spec.split, self.expert_rows, expert * self.expert_rows), columns
        if unit == "cube":
            height = num_rows // spec.num_local_experts
            if writing:
                columns = spec.core_columns(buffer, column)
            return rank, (expert * height, (expert + 1) * height), columns
        return self.whole(buffer)

    def work(self, task: Task) -> Work:
        spec, op, unit = self.spec, self.ops[task.op], self.units.get(task.op)
        if unit == "cube":
            return self._matmul(task)
        filled = self.pair_rows * (1 if unit == "link" else spec.ep)
        rows = min(filled - task.tile.row * spec.split, spec.split)
        if unit is None or rows <= 0:
            return Work()
        read = rows * sum(map(spec.width, op.reads)) * spec.dtype_size
        values = rows * spec.width(op.writes[0])
        size = values * spec.dtype_size
        if unit == "link":
            return Work(values, ((task, read),), size, sent_bytes=size)
        return Work(SWIGLU_OPERATIONS * values, ((task, read),), size)

    def _matmul(self, task: Task) -> Work:
        """Every core reads the whole left operand and its own columns of the right one."""
        spec, op = self.spec, self.ops[task.op]
        (left, right), size = op.reads, spec.dtype_size
        rows, inner = self.pair_rows * spec.ep, spec.width(left)
        columns = length(spec.core_columns(op.writes[0], task.tile.column))
        whole_left = ((left, task.tile.expert), rows * inner * size)
        operations = 2 * rows * inner * columns
        if right in ("w1", "w2"):
            return Work(
                operations, (whole_left, (task, inner * columns * size)), rows * columns * size
            )
        # Between them the cores read all of the right operand, which another op may find cached.
        whole_right = ((right, task.tile.expert), rows * spec.width(right) * size)
        return Work(operations, (whole_left, whole_right), inner * columns * size)
