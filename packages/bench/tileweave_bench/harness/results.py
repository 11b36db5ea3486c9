"""The rows of a benchmark's report, and which of them are ours, peers or bounds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

OURS = "tileweave"
FLOOR, LIMIT = "floor", "limit"
"""Bounds, not peers: the matmuls or the copy alone, and the processor's arithmetic."""
ANY_PEER = "any peer"


@dataclass(frozen=True)
class Result:
    """One contender on one case. `figures` are named with their unit, as in `forward_ms`."""

    case: str
    contender: str
    figures: Mapping[str, float] = field(default_factory=dict)
    note: str = ""
    """Why there are no figures, or anything else that a reader must know."""


@dataclass(frozen=True)
class Verdict:
    """One target on one case."""

    case: str
    target: str
    value: float | None
    verdict: str
    """One of "met", "missed" or "not shown"."""
    note: str = ""


def is_ours(contender: str) -> bool:
    return contender.lower().startswith(OURS)


def fastest_peer(
    rows: Iterable[Result], names: Sequence[str] = (ANY_PEER,), figure: str = "step_ms"
) -> Result | None:
    """The row with the least `figure` among the named contenders, in any dtype."""

    def is_named(name: str) -> bool:
        is_peer = not is_ours(name) and name not in (FLOOR, LIMIT)
        return name.partition(" (")[0] in names or (is_peer and ANY_PEER in names)

    found = [row for row in rows if figure in row.figures and is_named(row.contender)]
    return min(found, key=lambda row: row.figures[figure], default=None)
