"""Footprints and costs of the mHC plans of every target.

Every buffer is seen as tokens by hidden size. Where it lacks one of those axes, that axis numbers
the partial sums that tasks leave for its reader.
"""

from tileweave_plan.footprints import Buffer, Geometry, Region, Work, length, part
from tileweave_plan.mhc.graph import MhcOp, MhcSpec
from tileweave_plan.model import Plan, Task

_STREAMS = ("residual", "new_residual", "grad_residual", "grad_new_residual")
_ONE_STREAM = ("previous_output", "block_input", "grad_previous_output", "grad_block_input")
_LIKE_PHI = ("phi", "packed_phi", "phi_sums", "grad_phi")
_PARAMETERS = ("alpha", "bias", "norm_weight")


def stream_traffic(plan: Plan[MhcSpec]) -> int:
    """The streams' values that a GPU plan's kernels load and store for each token and column."""
    n = plan.spec.num_streams

    def values(name: str) -> int:
        return n * (name in _STREAMS) + (name in _ONE_STREAM)

    # An op that reads the streams' sources computes the streams again.
    return sum(
        sum(map(values, (*op.reads, *op.writes)))
        - n * ({"residual", "new_residual"} <= {*op.reads})
        for op in plan.ops
    )


class MhcGeometry(Geometry):
    def __init__(self, plan: Plan[MhcSpec]) -> None:
        super().__init__(plan)
        self.spec = spec = plan.spec
        self.value_bytes = spec.element_bytes
        n, logits = spec.num_streams, spec.num_logits
        self.step_operations = {
            "post_mix": 2 * n * (n + 1),
            "projection": 2 * n * logits,
            "phi_grad": 2 * n * logits,
            "projection_grad": 2 * n * logits,
            "post_mix_grad": 4 * n * (n + 1),
            "input_mix": 2 * n,
            "rms_norm": 4,
            **dict.fromkeys(("pre_grad", "norm_grad", "input_mix_grad"), 4 * n),
        }
        """For each token and column. Steps without a hidden axis cost next to nothing."""
        self.buffers = {
            name: Buffer(name, spec.num_tokens, spec.hidden_size, self._num_bytes(name))
            for op in plan.ops
            for name in (*op.reads, *op.writes)
        }

    def _num_bytes(self, name: str) -> int:
        spec = self.spec
        stream = spec.num_tokens * spec.hidden_size
        if name == "grad_streams":
            # Within one op it stays on the chip.
            users = [op for op in self.plan.ops if name in (*op.reads, *op.writes)]
            is_stored = sum(isinstance(op, MhcOp) for op in users) > 1
            return 4 * spec.num_streams * stream if is_stored else 0
        if name in _STREAMS or name in _ONE_STREAM:
            return stream * spec.element_bytes * (spec.num_streams if name in _STREAMS else 1)
        if name in _LIKE_PHI:
            return 4 * spec.num_logits * spec.num_streams * spec.hidden_size
        if any(parameter in name for parameter in _PARAMETERS):
            return 4 * spec.hidden_size
        return 4 * spec.num_tokens * spec.num_logits

    def region(self, task: Task, buffer: str, writing: bool) -> Region:
        op, spec = self.ops[task.op], self.spec
        if not isinstance(op, MhcOp):
            return self.whole(buffer)
        rows = part(task.tile.row, op.rows or spec.num_tokens, spec.num_tokens)
        if buffer not in op.writes:
            return self.plan.rank, rows, (0, spec.hidden_size)
        return self.plan.rank, rows, part(task.tile.column, op.columns, spec.hidden_size)

    def work(self, task: Task) -> Work:
        op, spec = self.ops[task.op], self.spec
        if not isinstance(op, MhcOp):
            return Work()
        _, rows, columns = self.region(task, op.writes[0], writing=True)

        def operand(name: str) -> tuple[object, float]:
            share = self.buffers[name].num_bytes * length(columns) / spec.hidden_size
            if name in _LIKE_PHI:
                return (name, columns), share
            return (name, rows, columns), share * length(rows) / spec.num_tokens

        operations = sum(self.step_operations.get(step, 0) for step in op.steps)
        return Work(
            operations * length(rows) * length(columns),
            tuple(map(operand, op.reads)),
            sum(operand(name)[1] for name in op.writes),
        )
