"""Which transports a group can use, and which one "auto" means."""

import logging
from collections.abc import Callable

import torch
import torch.distributed as dist

from tileweave.backends import reaches_peers, select_backend
from tileweave.transports import gpus, symmetric
from tileweave.transports.agreement import Disagreement
from tileweave.transports.options import GroupOptions, seconds_to_wait
from tileweave.transports.session import Session, session_for

_PROBE_BYTES = 4096
_GPUS = ("cuda",)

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
    self_test: Callable[[], str | None],
) -> str:
    """The transport to use. A collective, the first time. A named transport never falls back.

    `self_test` is a collective that says what speaks against push on these GPUs.
    """
    name = options.transport
    if name == "collective" or (key := (name, backend, device)) in session.choices:
        return name if name == "collective" else session.choices[key]
    obstacle = _obstacle(session, options.group, backend, device, timeout, name != "auto")
    if name != "auto" and obstacle:
        problem = f"transport={name!r} cannot run: {obstacle}; use 'collective' or 'auto'"
        raise Disagreement(ValueError(problem))
    if name == "auto":
        on_gpus = device.type in _GPUS and reaches_peers(backend, device)
        obstacle = obstacle or (self_test() if on_gpus else None)
        name = "collective" if obstacle else "push"
        reason = obstacle or "every rank can write to the others' memory"
        # The GPUs of one host are expected to push.
        level = logging.WARNING if obstacle and on_gpus and session.segment else logging.INFO
        _logger.log(level, "transport 'auto' chose %r for %d ranks: %s", name, session.size, reason)
    session.choices[key] = name
    return name


def _obstacle(
    session: Session,
    group: dist.ProcessGroup,
    backend: str,
    device: torch.device,
    timeout: float,
    may_share_gpus: bool = True,
) -> str | None:
    if not reaches_peers(backend, device):
        return f"backend {backend!r} cannot reach other ranks' {device.type} memory"
    if session.why_unshared:
        return session.why_unshared
    if device.type == "cuda" and (why := gpus.obstacle(session, device, timeout, may_share_gpus)):
        return why
    _, problem = symmetric.allocate(session, group, device, _PROBE_BYTES, timeout)
    return problem and f"there is no symmetric memory ({problem})"
