"""The push and pull transports: the backend's own tasks move the rows, through shared windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
from torch import Tensor

from tileweave.backends import select_backend
from tileweave.moe.run import Exchange, Operands
from tileweave.transports.agreement import Disagreement
from tileweave.transports.buffers import GROWTH, Buffers
from tileweave.transports.mailbox import SharedMailbox
from tileweave.transports.options import GroupOptions, spare_sms
from tileweave.transports.session import session_for
from tileweave.transports.symmetric import allocate_or_raise
from tileweave_kernels.common.link import Link, Place, window_fields
from tileweave_kernels.common.moe import Grads, Launch
from tileweave_kernels.common.moe_executable import LinkedKernels
from tileweave_kernels.common.status import raise_deferred
from tileweave_plan import token_bucket
from tileweave_plan.moe.spec import OneSided


@dataclass
class OneSidedExchange(Exchange):
    options: GroupOptions
    timeout: float
    transport: str
    most_tokens: int
    counts: np.ndarray | None
    """[P, E], or None where a fixed capacity spares the host from reading them."""
    sends_x: bool = True

    def forward(
        self, operands: Operands, topk_ids: Tensor, keep: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        spec, device = operands.spec(self.most_tokens), operands.x.device
        rank, size = self.options.group.rank(), self.options.group.size()
        received = None if self.counts is None else self.counts.reshape(size, size, -1).sum((0, 2))
        if self.options.capacity is None:
            assert received is not None
            needed = int(received.max(initial=1))
            usual = math.ceil(GROWTH * self.most_tokens * spec.top_k)
            link = self._link(operands, max(needed, usual))
            # After a burst has grown the windows, a small call still gets a small plan.
            most_rows = min(link.num_rows, token_bucket(needed))
        else:
            most_rows = min(self.options.capacity, size * spec.num_tokens * spec.top_k)
            link = self._link(operands, most_rows)
        self.place = Place(rank, size, most_rows, cast(OneSided, self.transport))
        kernels = cast(LinkedKernels, select_backend(operands.options.backend, device).moe)
        launch = cast(Launch, operands.options.launch)
        self.program = kernels.linked_program(spec, device, self.place, launch)

        routing, *tables = self.program.connect(link, topk_ids, self.counts)
        num_rows = most_rows if received is None else int(received[rank])
        link, z = link._replace(num_rows=num_rows, tables=tables), operands.new_z(num_rows * keep)
        y = self.program.forward(operands.routed(routing), z if keep else None, link)
        _raise_if_finished(y)
        return y, (z, routing, *tables)

    def backward(
        self, operands: Operands, saved: Sequence[Tensor], dy: Tensor, grads: Grads | None
    ) -> tuple[Tensor, Tensor]:
        (z, routing, *tables), link = saved, self._link(operands, self.place.num_rows)
        link = link._replace(num_rows=len(z), tables=tables, sends_x=self.sends_x)
        gradients = self.program.backward(operands.routed(routing), z, dy, grads, link)
        _raise_if_finished(dy)
        return gradients

    def _link(self, operands: Operands, num_rows: int) -> Link:
        """Windows for at least `num_rows`. The link's `num_rows` is how many they hold."""
        spec, device, group = operands.spec(self.most_tokens), operands.x.device, self.options.group
        session, backend = session_for(group, device, self.timeout), operands.options.backend
        kind = (select_backend(backend, device).name, self.transport, device, spec.dtype)
        # Calls that are equal in these share their windows.
        if (key := (*kind, spec.hidden_size, spec.num_experts, spec.top_k)) not in session.buffers:
            fields = partial(window_fields, spec, session.size, self.transport == "pull")
            session.buffers[key] = Buffers(fields, session.rank, device)
        buffers, mailbox = session.buffers[key], session.mailbox
        allocate = partial(allocate_or_raise, session, group, device, timeout=self.timeout)
        buffers.reserve(spec.num_tokens, num_rows, allocate)
        assert isinstance(mailbox, SharedMailbox)
        waiting = (self.timeout, mailbox.wait, session.watchdog(device))
        return Link(
            buffers.windows, buffers.addresses, *waiting, buffers.num_rows, spare_sms=spare_sms()
        )


def _raise_if_finished(result: Tensor) -> None:
    """The interpreter has run a kernel by the time its launch returns."""
    try:
        if result.is_cpu:
            raise_deferred()
    except ValueError as error:
        raise Disagreement(error) from None
