"""Which transports a group can use, and which one "auto" means."""

import logging
from collections.abc import Callable

import torch
import torch.distributed as dist

from tileweave.transports import gpus, symmetric
from tileweave.transports.agreement import Disagreement
from tileweave.transports.options import GroupOptions, seconds_to_wait
from tileweave.transports.session import Session, session_for

_PROBE_BYTES = 4096
_GPUS = ("cuda",)

_logger = logging.getLogger("tileweave")


def unavailable(transport: str, ep_group: dist.ProcessGroup, device: torch.device) -> str | None:
    """Why `transport` cannot run on `ep_group`, or None if it can. All its ranks must ask."""
    if transport not in ("push", "pull"):
        return None
    session = session_for(ep_group, device, timeout := seconds_to_wait())
    with session.in_step():
        return _why_not(session, ep_group, device, timeout)


def choose(
    session: Session,
    options: GroupOptions,
    lacking: str | None,
    device: torch.device,
    timeout: float,
    self_test: Callable[[], str | None],
) -> str:
    """The transport to use. A collective, the first time. A named transport never falls back.

    `lacking` is why the kernels cannot push or pull, if so. `self_test` is a collective that says
    what speaks against push on these GPUs.
    """
    name = options.transport
    if name == "collective" or (key := (name, lacking, device)) in session.choices:
        return name if name == "collective" else session.choices[key]
    why_not = lacking or _why_not(session, options.group, device, timeout, name != "auto")
    if name != "auto" and why_not:
        problem = f"transport={name!r} cannot run: {why_not}; use 'collective' or 'auto'"
        raise Disagreement(ValueError(problem))
    if name == "auto":
        on_gpus = device.type in _GPUS and not lacking
        why_not = why_not or (self_test() if on_gpus else None)
        name = "collective" if why_not else "push"
        reason = why_not or "every rank can write to the others' memory"
        # The GPUs of one host are expected to push.
        level = logging.WARNING if why_not and on_gpus and session.segment else logging.INFO
        _logger.log(level, "transport 'auto' chose %r for %d ranks: %s", name, session.size, reason)
    session.choices[key] = name
    return name


def _why_not(
    session: Session,
    group: dist.ProcessGroup,
    device: torch.device,
    timeout: float,
    may_share_gpus: bool = True,
) -> str | None:
    if device.type not in ("cpu", "cuda", "npu"):
        return f"ranks cannot address each other's {device.type} memory"
    if session.why_unshared:
        return session.why_unshared
    if device.type == "cuda" and (why := gpus.why_not(session, device, timeout, may_share_gpus)):
        return why
    if device.type == "npu" and session.size != dist.get_world_size():
        return "torch_npu allocates symmetric memory on all ranks at once, and ep_group is a part"
    _, problem = symmetric.allocate(session, group, device, _PROBE_BYTES, timeout)
    return problem and f"there is no symmetric memory ({problem})"
