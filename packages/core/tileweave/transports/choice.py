"""Which transports a group can use, and which one "auto" means."""

import logging
from functools import cache
from importlib import import_module

import torch
import torch.distributed as dist

from tileweave.backends import select_backend
from tileweave.transports import symmetric
from tileweave.transports.agreement import Disagreement, Terms
from tileweave.transports.options import GroupOptions, seconds_to_wait
from tileweave.transports.session import Session, session_for
from tileweave_kernels.ep_interface import ExchangeKernels

_ONE_SIDED = {
    "torch": ("tileweave_kernels.torch.moe_ep", "TorchExchange", ("cpu",)),
    "triton": ("tileweave_kernels.triton.ep.launch", "TritonExchange", ("cpu", "cuda")),
}
_PROBE_BYTES = 4096

_logger = logging.getLogger("tileweave")


@cache
def exchange_kernels(backend: str) -> ExchangeKernels:
    """A backend without its own uses the torch backend's, around the collective transport."""
    module, name, _ = _ONE_SIDED.get(backend, _ONE_SIDED["torch"])
    return getattr(import_module(module), name)()


def unavailable(
    transport: str, ep_group: dist.ProcessGroup, device: torch.device, backend: str = "auto"
) -> str | None:
    """Why `transport` cannot run on `ep_group`, or None if it can. All its ranks must ask."""
    if transport not in ("push", "pull"):
        return None
    options = GroupOptions(ep_group, transport, None, seconds_to_wait())
    session = session_for(ep_group, device, options.timeout)
    with session.in_step():
        return _obstacle(session, options, select_backend(backend, device).name, device)


def choose(session: Session, options: GroupOptions, terms: Terms, device: torch.device) -> str:
    """The transport to use. A collective, the first time. A named transport never falls back."""
    key = (terms.transport, terms.backend, terms.launch, device)
    if key not in session.choices:
        session.choices[key] = _choose(session, options, terms, device)
    return session.choices[key]


def _choose(session: Session, options: GroupOptions, terms: Terms, device: torch.device) -> str:
    name = options.transport
    if name == "collective":
        return name
    if (terms.backend, terms.launch) == ("triton", "staged"):
        obstacle: str | None = "rows travel inside the megakernel, which launch='staged' rules out"
    else:
        obstacle = _obstacle(session, options, terms.backend, device)
    if name != "auto":
        if obstacle:
            problem = f"transport={name!r} cannot run: {obstacle}; use 'collective' or 'auto'"
            raise Disagreement(ValueError(problem))
        return name
    if not obstacle and device.type == "cuda":
        card = str(torch.cuda.get_device_properties(device).uuid)
        if len(set(session.all_gather(card, "set-up", options.timeout))) < session.size:
            obstacle = "ranks share a GPU, so their kernels would take turns to wait"
    name = "collective" if obstacle else "push"
    reason = obstacle or "every rank can write to the others' memory"
    _logger.info("transport 'auto' chose %r for %d ranks: %s", name, session.size, reason)
    return name


def _obstacle(
    session: Session, options: GroupOptions, backend: str, device: torch.device
) -> str | None:
    if backend not in _ONE_SIDED or device.type not in _ONE_SIDED[backend][2]:
        return f"backend {backend!r} cannot reach other ranks' {device.type} memory"
    if session.why_unshared:
        return session.why_unshared
    _, problem = symmetric.allocate(session, options.group, device, _PROBE_BYTES, options.timeout)
    return problem and f"there is no symmetric memory ({problem})"
