"""The one message that opens every pass: do all ranks mean the same call, and with what counts?"""

import json
from typing import NamedTuple

import numpy as np

from tileweave.transports.mailbox import Mailbox
from tileweave_kernels.peer_error import PeerError, name_ranks


class Terms(NamedTuple):
    """What the ranks must have in common."""

    step: str
    """Either "forward" or "backward of call N"."""
    hidden_size: int
    intermediate_size: int
    num_local_experts: int
    top_k: int
    dtype: str
    device_type: str
    swiglu_limit: float | None
    backend: str
    launch: str
    transport: str
    capacity: int | None


class Disagreement(Exception):
    """Carries an error that every rank raises at the same point, so the group stays in step."""


def agree(mailbox: Mailbox, terms: Terms, numbers: list[int], timeout: float) -> np.ndarray:
    """Returns every rank's `numbers`, one row each, if the terms are equal and nobody refused."""
    heading = json.dumps(terms).encode()
    message = heading + b"\0" + np.array(numbers, np.int64).tobytes()
    messages = mailbox.all_gather(message, terms.step, timeout)
    headings, bodies = zip(*(message.split(b"\0", 1) for message in messages), strict=True)
    if headings.count(heading) < len(headings):
        raise Disagreement(_explain([json.loads(text) for text in headings], mailbox.rank))
    return np.frombuffer(b"".join(bodies), np.int64).reshape(len(bodies), -1)


def refuse(mailbox: Mailbox, error: Exception, timeout: float) -> None:
    """Takes this rank's turn in `agree`, to pass on the error that its arguments caused."""
    mailbox.all_gather(json.dumps(str(error)).encode() + b"\0", "forward", timeout)


def _explain(headings: list[str | list[object]], own_rank: int) -> Exception:
    for rank, heading in enumerate(headings):
        if isinstance(heading, str):
            return ValueError(f"rank {rank} of ep_group refused this call: {heading}")
    name, values = next(
        (name, values)
        for name, *values in zip(Terms._fields, *headings, strict=True)
        if values.count(values[0]) < len(values)
    )
    sides = "; ".join(
        f"{value!r} on {name_ranks([rank for rank, own in enumerate(values) if own == value])}"
        for value in dict.fromkeys(values)
    )
    if name != "step":
        return ValueError(f"the ranks of ep_group disagree on {name}: {sides}. Make them equal")
    error = PeerError(
        f"the ranks of ep_group are in different ops: {sides}. A rank has skipped a call; all must "
        "run every forward and backward, in one order, even with no tokens"
    )
    error.ranks = tuple(rank for rank, value in enumerate(values) if value != values[own_rank])
    return error
