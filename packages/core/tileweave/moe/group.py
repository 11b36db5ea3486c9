"""A call over several ranks: they agree on it, pick a transport, and stay in step if one errs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from tileweave.backends import select_backend
from tileweave.machinery import unwatched
from tileweave.moe.ascend import AscendExchange
from tileweave.moe.autograd import moe
from tileweave.moe.checks import MoeCall
from tileweave.moe.collective import CollectiveExchange
from tileweave.moe.one_sided import OneSidedExchange
from tileweave.moe.run import Exchange, Operands
from tileweave.moe.self_test import self_test
from tileweave.transports.agreement import Disagreement, Label
from tileweave.transports.choice import choose
from tileweave.transports.options import DEFAULT_TIMEOUT, GroupOptions, seconds_to_wait, spare_sms
from tileweave.transports.session import Session, session_for
from tileweave_kernels.common import observe
from tileweave_kernels.common.link import overflow
from tileweave_kernels.common.moe import Grads, bad_expert_id
from tileweave_kernels.common.status import raise_deferred
from tileweave_kernels.npu.moe.plans import AscendKernels


def parallel_moe(
    check: Callable[[], MoeCall], options: GroupOptions, label: Label | None, hints: Sequence[Any]
) -> Tensor:
    """y for the call that `check` returns. If that raises on one rank, all ranks raise.

    `hints` are arguments, checked or not, among which a tensor shows the call's device.
    """
    tensors = (hint for hint in hints if isinstance(hint, Tensor))
    device = next(tensors, torch.empty(0)).device
    timeout = DEFAULT_TIMEOUT
    with suppress(TypeError, ValueError):  # `check` raises these again, for all ranks to see.
        timeout = seconds_to_wait(options.timeout)
    with unwatched():
        session = session_for(options.group, device, timeout)
    try:
        call = check()
        seconds_to_wait(options.timeout)
        spare_sms()
    except Exception:
        with unwatched(), session.turn(timeout):
            raise
    return moe(call, GroupExchange(options, timeout, device, label, call.down))


class GroupExchange(Exchange):
    """Opens each pass, and leaves the rest to its transport's exchange."""

    def __init__(
        self,
        options: GroupOptions,
        timeout: float,
        device: torch.device,
        label: Label | None,
        weight: Tensor,
    ) -> None:
        self.options, self.timeout, self.device = options, timeout, device
        self.label, self.weight = label, weight if isinstance(weight, Parameter) else None

    @property
    def group(self) -> dist.ProcessGroup:
        return self.options.group

    @property
    def session(self) -> Session:
        """`close` may end one between a forward and its backward."""
        return session_for(self.group, self.device, self.timeout)

    @contextmanager
    def turn(self) -> Iterator[None]:
        with unwatched(), self.session.turn(self.timeout):
            yield

    def forward(
        self, operands: Operands, topk_ids: Tensor, keep: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        session, options, x = self.session, self.options, operands.x
        backend = select_backend(operands.options.backend, x.device)
        num_local, hidden_size, width = operands.experts.down.shape
        shape = operands.spec(1)
        terms = {
            "hidden_size": hidden_size,
            "intermediate_size": width,
            "num_local_experts": num_local,
            "top_k": topk_ids.shape[1],
            "dtype": str(x.dtype),
            "device_type": x.device.type,
            "swiglu_limit": shape.activation.limit,
            "activation": repr(shape.activation),
            "what is added to gate_up_weight": repr(shape.gate_up),
            "what is added to down_weight": repr(shape.down),
            "fp8": shape.fp8,
            "backend": backend.name,
            "launch": operands.options.launch,
            "transport": options.transport,
            "capacity": options.capacity,
        }
        most_tokens = self._agree(terms, len(x))
        trial = partial(self_test, options, self.timeout, x.device)
        transport = choose(session, options, backend.name, x.device, self.timeout, trial)

        kernels, num_experts = backend.moe, session.size * num_local
        self.inner: Exchange
        if isinstance(kernels, AscendKernels):
            self._counts(topk_ids, num_experts)
            self.inner = AscendExchange(self.group, kernels, most_tokens)
        elif transport == "collective":
            self.inner = CollectiveExchange(options, self.timeout, most_tokens)
        else:
            on_device = options.capacity and getattr(kernels, "counts_on_device", False)
            counts = None if on_device else self._counts(topk_ids, num_experts)
            self.inner = OneSidedExchange(options, self.timeout, transport, most_tokens, counts)
        with observe.experts_from(session.rank * num_local):
            return self.inner.forward(operands, topk_ids, keep)

    def backward(
        self, operands: Operands, saved: Sequence[Tensor], dy: Tensor, grads: Grads | None
    ) -> tuple[Tensor, Tensor]:
        session = self.session
        trainers = session.agree(self.step, {}, [grads is not None], self.timeout)
        if isinstance(self.inner, OneSidedExchange):
            self.inner.sends_x = bool(trainers.any())
        with observe.experts_from(session.rank * len(operands.experts.down)):
            return self.inner.backward(operands, saved, dy, grads)

    def _agree(self, terms: dict[str, Any], num_tokens: int) -> int:
        """The largest token count. A layer with no label goes by its weights' first call."""
        session, weight = self.session, self.weight
        label = self.label or (None if weight is None else session.labels.get(weight))
        own = [label is None, num_tokens]
        unlabelled, tokens = session.agree("forward", terms, own, self.timeout, label).T
        session.num_calls += 1
        self.step = f"backward of call {session.num_calls}"
        if weight is not None and unlabelled.any():
            session.labels[weight] = Label("weights", f"the weights of call {session.num_calls}")
        return int(tokens.max())

    def _counts(self, topk_ids: Tensor, num_experts: int) -> np.ndarray:
        """Every rank's routes to each expert, [P, E]."""
        session, capacity = self.session, self.options.capacity
        session.reopen()
        own = _count_routes(topk_ids, num_experts)
        raise_deferred()  # After the read above, which has waited for earlier kernels.
        counts = session.agree("forward", {}, own, self.timeout)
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
