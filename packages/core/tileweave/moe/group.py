"""A call over several ranks: they agree on it, pick a transport, and stay in step if one errs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from tileweave.moe.autograd import apply
from tileweave.moe.checks import Call
from tileweave.moe.collective import CollectiveExchange
from tileweave.moe.one_sided import OneSidedExchange
from tileweave.moe.self_test import self_test
from tileweave.moe.signature import Run, Signature
from tileweave.tracing import unwatched
from tileweave.transports.agreement import Disagreement, Label
from tileweave.transports.choice import choose
from tileweave.transports.options import (
    DEFAULT_TIMEOUT,
    GroupOptions,
    check_group_options,
    seconds_to_wait,
    spare_sms,
)
from tileweave.transports.session import Session, session_for
from tileweave_kernels.common import observe
from tileweave_kernels.common.link import Link, Place, overflow
from tileweave_kernels.common.moe import GRADS, Tensors
from tileweave_kernels.common.routing import bad_expert_id
from tileweave_kernels.common.status import raise_deferred
from tileweave_plan import Direction


def parallel_moe(
    bound: Callable[[bool], tuple[Call, Any]],
    options: GroupOptions,
    label: Label | None,
    x: Any,
    down: Any,
) -> Tensor:
    """y for the call that `bound` returns. If that raises on one rank, all ranks raise.

    `x` and `down` are the caller's, not yet checked.
    """
    device = next((t for t in (x, down) if isinstance(t, Tensor)), torch.empty(0)).device
    timeout = DEFAULT_TIMEOUT
    with suppress(TypeError, ValueError):  # These are raised again below, for all ranks to see.
        timeout = seconds_to_wait(options.timeout)
    with unwatched():
        session = session_for(options.group, device, timeout)
    try:
        check_group_options(*options)
        seconds_to_wait(options.timeout)
        spare_sms()
        call, signature = bound(False)
    except Exception:
        with unwatched(), session.turn(timeout):
            raise
    is_lasting = isinstance(down, Parameter) or (down.is_leaf and down.requires_grad)
    exchange = GroupExchange(signature, options, timeout, label, down if is_lasting else None)
    return apply(call, signature, exchange)


@dataclass(eq=False)
class GroupExchange:
    """Opens each pass, and leaves the rest to its transport."""

    signature: Signature
    options: GroupOptions
    timeout: float
    label: Label | None
    weight: Tensor | None
    """A layer with no `label` goes by the first call with this."""

    @property
    def session(self) -> Session:
        """`close` may end one between a forward and its backward."""
        return session_for(self.options.group, self.signature.device, self.timeout)

    @contextmanager
    def turn(self) -> Iterator[None]:
        with unwatched(), self.session.turn(self.timeout):
            yield

    def __call__(self, direction: Direction, tensors: Tensors, **fields: Any) -> Tensors:
        session = self.session
        if direction == "forward":
            self.transport = self._transport(self._agree(len(tensors["x"])), tensors["ids"])
        else:
            trains = not GRADS.isdisjoint(tensors)
            fields["sends_x"] = bool(session.agree(self.step, None, [trains], self.timeout).any())
        with observe.experts_from(session.rank * self.signature.spec.num_experts):
            return self.transport(direction, tensors, **fields)

    def _agree(self, num_tokens: int) -> int:
        """Returns the largest token count."""
        session, weight, options = self.session, self.weight, self.options
        terms = self.signature.terms.plus(transport=options.transport, capacity=options.capacity)
        label = self.label or (None if weight is None else session.labels.get(weight))
        own = [label is None, num_tokens]
        unlabelled, tokens = session.agree("forward", terms, own, self.timeout, label).T
        session.num_calls += 1
        self.step = f"backward of call {session.num_calls}"
        if weight is not None and unlabelled.any():
            session.labels[weight] = Label("weights", f"the weights of call {session.num_calls}")
        return int(tokens.max())

    def _transport(self, most_tokens: int, ids: Tensor) -> Run:
        signature, options, timeout = self.signature, self.options, self.timeout
        session, device, backend = self.session, signature.device, signature.backend.name
        program = signature.program(most_tokens)
        own, why_not = program.transports(device), None
        if options.transport.replace("auto", "push") not in own:
            why_not = f"backend {backend!r} cannot reach other ranks' {device.type} memory"
        trial = partial(self_test, backend, options, timeout, device)
        name = choose(session, options, why_not, device, timeout, trial)
        if name not in own:
            return CollectiveExchange(signature, options, timeout, most_tokens)
        on_device = options.capacity and not program.needs_counts
        counts = None if on_device else self._counts(ids, session.size * program.spec.num_experts)
        if name != "collective":
            return OneSidedExchange(signature, options, timeout, name, most_tokens, counts)
        link = Link(Place(session.rank, session.size, 0, name), options.group, timeout, counts)
        return partial(program.run, link=link)

    def _counts(self, topk_ids: Tensor, num_experts: int) -> np.ndarray:
        """Every rank's routes to each expert, [P, E]."""
        session, capacity = self.session, self.options.capacity
        session.reopen()
        own = _count_routes(topk_ids, num_experts)
        raise_deferred()  # After the read above, which has waited for earlier kernels.
        counts = session.agree("forward", None, own, self.timeout)
        received = counts.reshape(session.size, session.size, -1).sum((0, 2))
        if capacity is not None and received.max() > capacity:
            raise Disagreement(overflow(int(received.argmax()), int(received.max()), capacity))
        return counts


def _count_routes(ids: Tensor, num_experts: int) -> list[int]:
    """The routes to each expert, in one read from the device."""
    bins = ids.reshape(-1).long().clamp(-2, num_experts) + 2
    totals = bins.new_zeros(num_experts + 3).scatter_add_(0, bins, torch.ones_like(bins))
    too_low, _, *counts, too_high = totals.tolist()
    if too_low or too_high:
        raise bad_expert_id(int(ids.min() if too_low else ids.max()), num_experts)
    return counts
