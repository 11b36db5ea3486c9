"""Footprints and costs of the expert-parallel `sm90` and `cpu` MoE plans."""

from dataclasses import replace

from tileweave_plan.geometry.base import Buffer, Geometry, Region, Work, length, part
from tileweave_plan.geometry.moe import MoeGeometry
from tileweave_plan.model import Plan, Task
from tileweave_plan.moe_chunks import ChunkedMoe, plan_chunked_moe
from tileweave_plan.moe_ep import ParallelMoe, plan_parallel_moe

_SENDS = ("dispatch", "redispatch")


class ParallelGeometry(Geometry):
    """Push and pull. Rows are counted in segments: with P ranks, row b·P + p of an owner's buffer
    is what source p put in block b, and of a source's buffer, what block b of owner p sent back."""

    transient = MoeGeometry.transient

    def __init__(self, plan: Plan[ParallelMoe]) -> None:
        super().__init__(plan)
        self.spec = spec = plan.spec
        shape, self.pulls = spec.shape, spec.transport == "pull"
        self.owner = owner = MoeGeometry(replace(plan, spec=spec.owner))  # type: ignore[arg-type]
        num_routes, segments = shape.num_tokens * shape.top_k, owner.num_blocks * spec.num_ranks
        owner.expert_rows = num_routes / shape.num_experts
        self.value_bytes = owner.value_bytes
        self.row_bytes = shape.hidden_size * owner.value_bytes
        tokens = Buffer("tokens", shape.num_tokens, 1, shape.num_tokens * self.row_bytes)
        weights = tokens._replace(num_bytes=4 * num_routes)
        self.buffers = {
            **{
                name: buffer._replace(num_rows=segments) if buffer.axis == "blocks" else buffer
                for name, buffer in owner.buffers.items()
            },
            "row_weights": Buffer("blocks", segments, 1, 4 * spec.num_rows),
            "returned": Buffer("routes", segments, 1, num_routes * self.row_bytes),
            "returned_dweights": Buffer("routes", segments, 1, 4 * num_routes),
            **dict.fromkeys(("y", "dx", "published_x", "published_dy"), tokens),
            **dict.fromkeys(("dweights", "published_weights"), weights),
        }

    def plan_of(self, rank: int) -> Plan[ParallelMoe]:
        return plan_parallel_moe.__wrapped__(self.spec, self.plan.direction, rank)

    def region(self, task: Task, buffer: str, writing: bool) -> Region:
        rank, rows, columns = self.whole(buffer)
        row, peer, num_ranks = task.tile.row, task.tile.peer, self.spec.num_ranks
        if task.op in _SENDS and not writing:
            return peer, rows, columns
        if task.op in _SENDS or task.op == "combine":
            remote = writing and (task.op == "combine" or not self.pulls)
            holder, other = (peer, rank) if remote else (rank, peer)
            return holder, part(other, 1, num_ranks, row * num_ranks), columns
        if task.op in ("publish", "reduce"):
            return rank, part(row, self.spec.split.combine, rows[1]) if writing else rows, columns
        # The row weights lie like the rows that they came with.
        _, rows, tile = self.owner.region(task, buffer.replace("row_weights", "dy_rows"), writing)
        if self.buffers[buffer].axis == "blocks":
            rows = (rows[0] * num_ranks, rows[1] * num_ranks)
        return rank, rows, tile if writing else columns

    def work(self, task: Task) -> Work:
        shape = self.spec.shape
        if task.op in _SENDS or task.op == "combine":
            rows = self.owner.rows_of_block(task.tile.row)[1] / self.spec.num_ranks
            size = rows * self.row_bytes
            sent = -size if self.pulls and task.op in _SENDS else size
            return Work(rows * shape.hidden_size, ((task, size),), size, sent)
        if task.op in ("publish", "reduce"):
            tokens = length(part(task.tile.row, self.spec.split.combine, shape.num_tokens))
            rows = tokens * (shape.top_k if task.op == "reduce" else 1)
            reads = ((task, rows * self.row_bytes),)
            return Work(2 * rows * shape.hidden_size, reads, tokens * self.row_bytes)
        return self.owner.work(task) if self.ops[task.op].unit == "cube" else Work()


class ChunkedGeometry(Geometry):
    """The collective transport. A row is a chunk, and the library orders what crosses ranks."""

    def __init__(self, plan: Plan[ChunkedMoe]) -> None:
        super().__init__(plan)
        self.buffers = {
            name: Buffer(name, 1 if op.name == "reduce" else len(plan.spec.chunks), 1, 0)
            for op in plan.ops
            for name in op.writes
        }

    def plan_of(self, rank: int) -> Plan[ChunkedMoe]:
        return plan_chunked_moe.__wrapped__(self.plan.spec, self.plan.direction, rank)

    def region(self, task: Task, buffer: str, writing: bool) -> Region:
        rank, rows, columns = self.whole(buffer)
        if task.op in ("dispatch", "experts", "combine"):
            rows = (task.tile.row, task.tile.row + 1)
        return rank, rows, columns

    def work(self, task: Task) -> Work:
        raise ValueError("a collective plan serves any shape, so it has no cost to simulate")
