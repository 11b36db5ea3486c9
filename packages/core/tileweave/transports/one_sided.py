"""The push and pull transports: the backend's own tasks move the rows, through shared buffers."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tileweave.transports import symmetric
from tileweave.transports.agreement import Disagreement
from tileweave.transports.buffers import GROWTH, BufferKind, Buffers
from tileweave.transports.choice import one_sided_kernels
from tileweave.transports.mailbox import SharedMailbox
from tileweave.transports.options import GroupOptions, Operands
from tileweave.transports.session import Session
from tileweave_kernels.ep_interface import Link
from tileweave_kernels.moe_interface import MoeInputs, WeightGrads
from tileweave_plan import token_bucket
from tileweave_plan.moe import MoeSpec


@dataclass
class OneSidedExchange:
    """One call's forward and backward."""

    options: GroupOptions
    kind: BufferKind
    most_tokens: int
    counts: np.ndarray | None
    """[P, E], or None where a fixed capacity spares the host from reading them."""

    def forward(
        self, session: Session, inputs: Operands, topk_ids: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns y and, if `keep`, what the backward needs."""
        x, weights, experts, limit = inputs
        kernels, link = one_sided_kernels(self.kind.backend), self._link(session, inputs)
        routing = kernels.route(link, topk_ids, self.counts)
        num_rows = link.num_rows if self.counts is None else self._received()[session.rank]
        z = x.new_empty((num_rows if keep else 0, 2 * link.shape.intermediate_size))
        y = kernels.forward(
            link, MoeInputs(x, weights, routing, experts, limit), z if keep else None
        )
        return y, [x, routing, z]

    def backward(
        self,
        session: Session,
        inputs: Operands,
        saved: list[Tensor],
        weight_grads: WeightGrads | None,
    ) -> tuple[Tensor, Tensor]:
        (x, routing, z), (dy, weights, experts, limit) = saved, inputs
        kernels, link = one_sided_kernels(self.kind.backend), self._link(session, inputs)
        as_in_forward = MoeInputs(x, weights, routing, experts, limit)
        return kernels.backward(link, as_in_forward, z, dy, weight_grads)

    def _received(self) -> list[int]:
        assert self.counts is not None
        num_ranks = len(self.counts)
        return self.counts.reshape(num_ranks, num_ranks, -1).sum((0, 2)).tolist()

    def _link(self, session: Session, inputs: Operands) -> Link:
        kind, options = self.kind, self.options
        if kind not in session.buffers:
            session.buffers[kind] = Buffers(kind, session.rank, session.size)
        buffers, num_tokens = session.buffers[kind], token_bucket(self.most_tokens)

        def allocate(size: int) -> list[Tensor]:
            place = (session, options.group, kind.device)
            memories, problem = symmetric.allocate(*place, size, options.timeout)
            if memories is None:
                raise Disagreement(MemoryError(f"cannot grow buffers to {size} bytes: {problem}"))
            return memories

        if options.capacity is None:
            needed = max(*self._received(), 1)
            usual = math.ceil(GROWTH * self.most_tokens * kind.top_k)
            buffers.reserve(num_tokens, max(needed, usual), allocate)
            # After a burst has grown the buffers, a small call still gets a small plan.
            num_rows = min(buffers.num_rows, token_bucket(needed))
        else:
            num_rows = min(options.capacity, session.size * num_tokens * kind.top_k)
            buffers.reserve(num_tokens, num_rows, allocate)

        num_experts, hidden_size, width = inputs.experts.down.shape
        dtype = str(kind.dtype).removeprefix("torch.")
        shape = MoeSpec(num_tokens, hidden_size, width, num_experts, kind.top_k, dtype)
        assert isinstance(session.mailbox, SharedMailbox)
        return Link(
            shape,
            num_rows,
            "pull" if kind.transport == "pull" else "push",
            session.rank,
            buffers.windows,
            buffers.addresses,
            options.timeout,
            session.mailbox.wait,
        )
