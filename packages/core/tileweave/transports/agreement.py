"""The one message that opens every pass: do all ranks mean the same call, and with what numbers?"""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tileweave.transports.mailbox import Mailbox
from tileweave_kernels.common.peer_error import PeerError, name_ranks


class Label(NamedTuple):
    """Which layer a call is. Two labels say nothing about each other unless they are of a kind."""

    kind: str
    name: str


class Terms(NamedTuple):
    """What must be equal on all ranks. The values travel only if the digests differ."""

    digest: str
    values: dict[str, Any]

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Terms":
        return cls(hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32], values)

    def plus(self, **more: Any) -> "Terms":
        return Terms(f"{self.digest} {[*more.values()]}", self.values | more)


class Disagreement(Exception):
    """Carries an error that every rank raises at the same point, so the group stays in step."""


def agree(
    mailbox: Mailbox,
    step: str,
    terms: Terms | None,
    numbers: Sequence[int],
    timeout: float,
    label: Label | None = None,
) -> np.ndarray:
    """Returns every rank's `numbers`, one row each, if all else is equal and nobody refused."""
    heading = json.dumps([step, label, terms and terms.digest]).encode()
    message = heading + b"\0" + np.array(numbers, np.int64).tobytes()
    messages = mailbox.all_gather(message, step, timeout)
    headings, bodies = zip(*(message.split(b"\0", 1) for message in messages), strict=True)
    if headings.count(heading) < len(headings):

        def all_values() -> list[Any]:
            own = json.dumps(terms and terms.values).encode()
            return [*map(json.loads, mailbox.all_gather(own, step, timeout))]

        if error := _explain([*map(json.loads, headings)], all_values, mailbox.rank):
            raise Disagreement(error)
    return np.frombuffer(b"".join(bodies), np.int64).reshape(len(bodies), -1)


def refuse(mailbox: Mailbox, error: Exception, timeout: float) -> None:
    """Takes this rank's turn in `agree`, to pass on the error that kept it from its call."""
    reason = str(error) if isinstance(error, TypeError | ValueError) else repr(error)
    mailbox.all_gather(json.dumps(reason).encode() + b"\0", "forward", timeout)


def _explain(
    headings: list[Any], all_values: Callable[[], list[Any]], own_rank: int
) -> Exception | None:
    for rank, heading in enumerate(headings):
        if isinstance(heading, str):
            return ValueError(f"rank {rank} of ep_group refused this call: {heading}")
    steps, labels, digests = zip(*headings, strict=True)
    if len(set(steps)) > 1:
        return _out_of_step("ops", steps, own_rank)
    terms = all_values() if len(set(digests)) > 1 else [{}]
    for name in terms[0]:
        if len(set(values := [own[name] for own in terms])) > 1:
            sides = _sides(values)
            return ValueError(f"the ranks of ep_group disagree on {name}: {sides}. Make them equal")
    kinds, names = zip(*(label or (None, None) for label in labels), strict=True)
    comparable = len(set(kinds)) == 1
    return _out_of_step("layers", names, own_rank) if comparable and len(set(names)) > 1 else None


def _out_of_step(what: str, values: Sequence[str], own_rank: int) -> PeerError:
    error = PeerError(
        f"the ranks of ep_group are in different {what}: {_sides(values)}. A rank has skipped a "
        "call; all must run every forward and backward, in one order, even with no tokens"
    )
    error.ranks = tuple(rank for rank, value in enumerate(values) if value != values[own_rank])
    return error


def _sides(values: Sequence[Any]) -> str:
    return "; ".join(
        f"{value!r} on {name_ranks([rank for rank, own in enumerate(values) if own == value])}"
        for value in dict.fromkeys(values)
    )
