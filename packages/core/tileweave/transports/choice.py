"""Which transports a group can use, and which one "auto" means."""

import logging

import torch
import torch.distributed as dist

from tileweave.backends import reaches_peers, select_backend
from tileweave.transports import symmetric
from tileweave.transports.agreement import Disagreement
from tileweave.transports.options import GroupOptions, seconds_to_wait
from tileweave.transports.session import Session, session_for

_PROBE_BYTES = 4096

_logger = logging.getLogger("tileweave")


def unavailable(
    transport: str, ep_group: dist.ProcessGroup, device: torch.device, backend: str = "auto"
) -> str | None:
    """Why `transport` cannot run on `ep_group`, or None if it can. All its ranks must ask."""
    if transport not in ("push", "pull"):
        return None
    session = session_for(ep_group, device, timeout := seconds_to_wait())
    with session.in_step():
        return _obstacle(session, ep_group, select_backend(backend, device).name, device, timeout)


def choose(
    session: Session,
    options: GroupOptions,
    backend: str,
    device: torch.device,
    timeout: float,
    obstacle: str | None,
) -> str:
    """The transport to use. A collective, the first time. A named transport never falls back.

    `obstacle` is what the caller already knows against push and pull.
    """
    name = options.transport
    if name == "collective" or (key := (name, backend, device, obstacle)) in session.choices:
        return name if name == "collective" else session.choices[key]
    obstacle = obstacle or _obstacle(session, options.group, backend, device, timeout)
    if name != "auto" and obstacle:
        problem = f"transport={name!r} cannot run: {obstacle}; use 'collective' or 'auto'"
        raise Disagreement(ValueError(problem))
    if name == "auto":
        if not obstacle and device.type == "cuda":
            card = str(torch.cuda.get_device_properties(device).uuid)
            if len(set(session.all_gather(card, "set-up", timeout))) < session.size:
                obstacle = "ranks share a GPU, so their kernels would take turns to wait"
        name = "collective" if obstacle else "push"
        reason = obstacle or "every rank can write to the others' memory"
        _logger.info("transport 'auto' chose %r for %d ranks: %s", name, session.size, reason)
    session.choices[key] = name
    return name


def _obstacle(
    session: Session, group: dist.ProcessGroup, backend: str, device: torch.device, timeout: float
) -> str | None:
    if not reaches_peers(backend, device):
        return f"backend {backend!r} cannot reach other ranks' {device.type} memory"
    if session.why_unshared:
        return session.why_unshared
    _, problem = symmetric.allocate(session, group, device, _PROBE_BYTES, timeout)
    return problem and f"there is no symmetric memory ({problem})"
