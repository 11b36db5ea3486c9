"""Opens a forward: counts the routes, agrees with the other ranks and picks the transport."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from tileweave.backends import select_backend
from tileweave.moe.call import MoeCall
from tileweave.transports.agreement import Disagreement, Terms, agree, refuse
from tileweave.transports.ascend import AscendExchange
from tileweave.transports.buffers import BufferKind
from tileweave.transports.choice import choose, exchange_kernels
from tileweave.transports.collective import CollectiveExchange
from tileweave.transports.one_sided import OneSidedExchange
from tileweave.transports.options import GroupOptions
from tileweave.transports.session import Session
from tileweave_kernels.ep_interface import overflow
from tileweave_kernels.moe_interface import Experts, bad_expert_id
from tileweave_kernels.status import raise_deferred
from tileweave_kernels.torch.ascend.moe import AscendKernels

Exchange = AscendExchange | CollectiveExchange | OneSidedExchange


@contextmanager
def refusing(session: Session, timeout: float) -> Iterator[None]:
    """Just before `agree`: makes a mistake that one rank finds an error on all of them."""
    try:
        yield
    except (TypeError, ValueError) as error:
        refuse(session.mailbox, error, timeout)
        raise Disagreement(error) from None


def open_exchange(session: Session, call: MoeCall, options: GroupOptions) -> tuple[Exchange, Terms]:
    x, ids, timeout = call.x, call.topk_ids, options.timeout
    experts = Experts.from_tensors(call.experts, call.options.layout)
    num_local, hidden_size, width = experts.down.shape
    num_experts, top_k = session.size * num_local, ids.shape[1]
    with refusing(session, timeout):
        backend = select_backend(call.options.backend, x.device).name
        own_counts = _count_routes(ids, num_experts) if options.capacity is None else []
        raise_deferred()  # After the read above, which has waited for earlier kernels.
    terms = Terms(
        "forward",
        hidden_size,
        width,
        num_local,
        top_k,
        str(x.dtype),
        x.device.type,
        call.options.swiglu_limit,
        backend,
        call.options.launch,
        options.transport,
        options.capacity,
    )
    numbers = agree(session.mailbox, terms, [len(x), *own_counts], timeout)
    transport = choose(session, options, terms, x.device)

    counts: np.ndarray | None = numbers[:, 1:]
    if options.capacity is not None:
        on_device = transport != "collective" and exchange_kernels(backend).counts_on_device
        counts = None if on_device else _counts_within_capacity(session, ids, terms, timeout)
    if isinstance(kernels := select_backend(backend, x.device).moe, AscendKernels):
        return AscendExchange(options, kernels, int(numbers[:, 0].max())), terms
    if transport == "collective":
        assert counts is not None
        return CollectiveExchange(options, call.options, exchange_kernels(backend), counts), terms
    kind = BufferKind(backend, transport, x.device, x.dtype, hidden_size, num_local, top_k)
    return OneSidedExchange(options, kind, int(numbers[:, 0].max()), counts), terms


def _counts_within_capacity(
    session: Session, ids: Tensor, terms: Terms, timeout: float
) -> np.ndarray:
    with refusing(session, timeout):
        own_counts = _count_routes(ids, session.size * terms.num_local_experts)
    counts = agree(session.mailbox, terms, own_counts, timeout)
    received = counts.reshape(session.size, session.size, -1).sum((0, 2))
    if terms.capacity and received.max() > terms.capacity:
        raise Disagreement(overflow(int(received.argmax()), int(received.max()), terms.capacity))
    return counts


def _count_routes(ids: Tensor, num_experts: int) -> list[int]:
    """The routes to each expert, in one read from the device."""
    bins = ids.reshape(-1).long().clamp(-2, num_experts) + 2
    totals = bins.new_zeros(num_experts + 3).scatter_add_(0, bins, torch.ones_like(bins))
    too_low, _, *counts, too_high = totals.tolist()
    if too_low or too_high:
        raise bad_expert_id(int(ids.min() if too_low else ids.max()), num_experts)
    return counts
