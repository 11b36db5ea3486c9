"""The push and pull transports: the backend's own tasks move the rows, through shared buffers."""

import math
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from tileweave.transports import symmetric
from tileweave.transports.agreement import Disagreement
from tileweave.transports.buffers import GROWTH, BufferKind, Buffers
from tileweave.transports.choice import exchange_kernels
from tileweave.transports.mailbox import SharedMailbox
from tileweave.transports.options import GroupOptions
from tileweave.transports.session import Session
from tileweave_kernels.ep_interface import Link, OneSidedProgram, Operands, RankSpec
from tileweave_kernels.moe_interface import WeightGrads
from tileweave_kernels.status import raise_deferred
from tileweave_plan import token_bucket
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe_ep import OneSided


@dataclass
class OneSidedExchange:
    """One call's forward and backward."""

    options: GroupOptions
    kind: BufferKind
    most_tokens: int
    counts: np.ndarray | None
    """[P, E], or None where a fixed capacity spares the host from reading them."""
    spec: RankSpec = field(init=False)
    program: OneSidedProgram = field(init=False)

    def forward(
        self, session: Session, inputs: Operands, topk_ids: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns y and, if `keep`, what the backward needs."""
        x, kind, num_tokens = inputs.tokens, self.kind, token_bucket(self.most_tokens)
        if self.options.capacity is None:
            assert self.counts is not None
            needed = int(
                self.counts.reshape(session.size, session.size, -1).sum((0, 2)).max(initial=1)
            )
            usual = math.ceil(GROWTH * self.most_tokens * kind.top_k)
            link, room = self._link(session, max(needed, usual))
            # After a burst has grown the buffers, a small call still gets a small plan.
            num_rows = min(room, token_bucket(needed))
        else:
            num_rows = min(self.options.capacity, session.size * num_tokens * kind.top_k)
            link, _ = self._link(session, num_rows)
        num_experts, hidden_size, width = inputs.experts.down.shape
        dtype = str(kind.dtype).removeprefix("torch.")
        shape = MoeSpec(num_tokens, hidden_size, width, num_experts, kind.top_k, dtype)
        transport: OneSided = "pull" if kind.transport == "pull" else "push"
        self.spec = RankSpec(shape, session.size, num_rows, transport, session.rank, kind.device)
        self.program = exchange_kernels(kind.backend).program(self.spec)

        tables = self.program.route(link, topk_ids, self.counts)
        z = x.new_empty((self.program.rows_kept(self.counts) if keep else 0, 2 * width))
        y = self.program.forward(link, inputs, tables, z if keep else None)
        self._raise_if_finished()
        return y, [x, z, *tables]

    def backward(
        self,
        session: Session,
        inputs: Operands,
        saved: list[Tensor],
        weight_grads: WeightGrads | None,
    ) -> tuple[Tensor, Tensor]:
        (x, z, *tables), (link, _) = saved, self._link(session, self.spec.num_rows)
        gradients = self.program.backward(link, inputs, tables, x, z, weight_grads)
        self._raise_if_finished()
        return gradients

    def _link(self, session: Session, num_rows: int) -> tuple[Link, int]:
        """Buffers for at least `num_rows`, and how many they hold."""
        kind, options = self.kind, self.options
        if kind not in session.buffers:
            session.buffers[kind] = Buffers(kind, session.rank, session.size)

        def allocate(size: int) -> list[Tensor]:
            place = (session, options.group, kind.device)
            memories, problem = symmetric.allocate(*place, size, options.timeout)
            if memories is None:
                raise Disagreement(MemoryError(f"cannot grow buffers to {size} bytes: {problem}"))
            return memories

        buffers, mailbox = session.buffers[kind], session.mailbox
        buffers.reserve(token_bucket(self.most_tokens), num_rows, allocate)
        assert isinstance(mailbox, SharedMailbox)
        link = Link(buffers.windows, buffers.addresses, options.timeout, mailbox.wait)
        return link, buffers.num_rows

    def _raise_if_finished(self) -> None:
        """The interpreter has run a kernel by the time its launch returns."""
        try:
            if self.kind.device.type == "cpu":
                raise_deferred()
        except ValueError as error:
            raise Disagreement(error) from None
