"""The arguments of a call that concern several ranks."""

import math
import os
from numbers import Real
from typing import Any, NamedTuple

import torch.distributed as dist

_TIMEOUT_VARIABLE = "TILEWEAVE_TIMEOUT"
_SPARE_VARIABLE = "TILEWEAVE_SPARE_SMS"
_TRANSPORTS = ("auto", "collective", "push", "pull")
DEFAULT_TIMEOUT = 600.0


class GroupOptions(NamedTuple):
    """As the caller gave them."""

    group: Any
    transport: str
    capacity: int | None
    timeout: float | None


def check_group_options(ep_group: Any, transport: Any, capacity: Any, timeout: Any) -> None:
    if transport not in _TRANSPORTS:
        raise ValueError(f"transport={transport!r} is unknown; use one of {_TRANSPORTS}")
    if ep_group is not None and not isinstance(ep_group, dist.ProcessGroup):
        raise TypeError(
            f"ep_group={ep_group!r} must be a process group that this rank belongs to, or None"
        )
    if capacity is not None:
        if isinstance(capacity, bool) or not isinstance(capacity, int):
            raise TypeError(f"capacity={capacity!r} must be a number of rows, or None to grow")
        if capacity < 1:
            raise ValueError(f"capacity={capacity} must be at least 1 row, or None to grow")
    if timeout is not None:
        seconds_to_wait(timeout)


def spare_sms() -> int:
    """How many multiprocessors a kernel that waits for other ranks leaves to other streams."""
    if not (text := os.environ.get(_SPARE_VARIABLE) or "0").strip().isdecimal():
        raise ValueError(f"{_SPARE_VARIABLE}={text!r} must be a number of multiprocessors")
    return int(text)


def seconds_to_wait(timeout: Any = None) -> float:
    if timeout is not None:
        if isinstance(timeout, bool) or not isinstance(timeout, Real):
            raise TypeError(f"timeout={timeout!r} must be a number of seconds")
        if not 0 < float(timeout) < math.inf:
            raise ValueError(f"timeout={timeout!r} must be a positive, finite number of seconds")
        return float(timeout)
    text = os.environ.get(_TIMEOUT_VARIABLE)
    try:
        seconds = float(text or DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"{_TIMEOUT_VARIABLE}={text!r} must be a positive number of seconds")
    return seconds
