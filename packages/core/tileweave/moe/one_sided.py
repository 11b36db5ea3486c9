"""The push and pull transports: the backend's own tasks move the rows, through shared windows."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tileweave.moe.signature import Signature
from tileweave.transports.agreement import Disagreement
from tileweave.transports.buffers import GROWTH, Buffers
from tileweave.transports.mailbox import SharedMailbox
from tileweave.transports.options import GroupOptions, spare_sms
from tileweave.transports.session import session_for
from tileweave.transports.symmetric import allocate_or_raise
from tileweave_kernels.common.link import Link, Place
from tileweave_kernels.common.moe import Tensors
from tileweave_kernels.common.status import raise_deferred
from tileweave_plan import Direction, token_bucket


@dataclass
class OneSidedExchange:
    signature: Signature
    options: GroupOptions
    timeout: float
    transport: str
    most_tokens: int
    counts: np.ndarray | None
    """[P, E], or None where a fixed capacity spares the host from reading them."""

    def __call__(self, direction: Direction, tensors: Tensors, **fields: Any) -> Tensors:
        if direction == "forward":
            self.program = self.signature.program(self.most_tokens)
            link = self._first_link()
        else:
            link = self._link(self._reserve(self.place.num_rows))
        kept = self.program.run(direction, tensors, link, **fields)
        try:
            if tensors["x"].is_cpu:  # The interpreter has run a kernel when its launch returns.
                raise_deferred()
        except ValueError as error:
            raise Disagreement(error) from None
        return kept

    def _first_link(self) -> Link:
        """Settles the plan's size, which the backward keeps."""
        spec, group = self.program.spec, self.options.group
        rank, size = group.rank(), group.size()
        received = None if self.counts is None else self.counts.reshape(size, size, -1).sum((0, 2))
        if self.options.capacity is None:
            assert received is not None
            needed = int(received.max(initial=1))
            buffers = self._reserve(max(needed, math.ceil(GROWTH * self.most_tokens * spec.top_k)))
            # After a burst has grown the windows, a small call still gets a small plan.
            most_rows = min(buffers.num_rows, token_bucket(needed))
        else:
            most_rows = min(self.options.capacity, size * spec.num_tokens * spec.top_k)
            buffers = self._reserve(most_rows)
        self.place = Place(rank, size, most_rows, self.transport)
        self.num_rows = most_rows if received is None else int(received[rank])
        return self._link(buffers)

    def _reserve(self, num_rows: int) -> Buffers:
        spec, device, group = self.program.spec, self.signature.device, self.options.group
        session = session_for(group, device, self.timeout)
        kind = (self.signature.backend.name, self.transport, device, spec.dtype)
        # Calls that are equal in these share their windows.
        if (key := (*kind, spec.hidden_size, spec.num_experts, spec.top_k)) not in session.buffers:
            fields = partial(self.program.window_fields, session.size, self.transport == "pull")
            session.buffers[key] = Buffers(fields, session.rank, device)
        allocate = partial(allocate_or_raise, session, group, device, timeout=self.timeout)
        session.buffers[key].reserve(spec.num_tokens, num_rows, allocate)
        return session.buffers[key]

    def _link(self, buffers: Buffers) -> Link:
        device, group, windows = self.signature.device, self.options.group, [*buffers.windows]
        session = session_for(group, device, self.timeout)
        own = {"addresses": buffers.addresses, "watchdog": session.watchdog(device)}
        windows[session.rank] = windows[session.rank] | own
        assert isinstance(session.mailbox, SharedMailbox)
        rows = (self.counts, self.num_rows, windows)
        return Link(self.place, group, self.timeout, *rows, session.mailbox.wait, spare_sms())
