"""Tells the log what an adapter swapped, and what it left to the framework."""

import logging
from collections import Counter, defaultdict

import torch

_logger = logging.getLogger("tileweave")
_announced: set[str] = set()


class Report:
    def __init__(self, adapter: str) -> None:
        self.adapter = adapter
        self.swapped: Counter[str] = Counter()
        self._places: defaultdict[str, list[str]] = defaultdict(list)

    def leave(self, place: str, reason: str) -> None:
        self._places[reason].append(place or "the model")

    def log(self) -> None:
        """One line. It is a warning if anything was left, so that it shows without any setup."""
        swapped = ", ".join(f"{kind}: {count}" for kind, count in self.swapped.items())
        left = ", ".join(
            f"{first}{f' and {len(others)} more' if others else ''} ({reason})"
            for reason, (first, *others) in self._places.items()
        )
        level = logging.WARNING if left else logging.INFO
        parts = self.adapter, swapped or "nothing", left or "nothing"
        _logger.log(level, "%s swapped %s; left %s", *parts)
        _announced.update(self._places)


def announce(
    reason: str,
    result: str = "it is called, outside Tileweave's kernels",
    level: int = logging.WARNING,
) -> None:
    """For what is found after the swap, or chosen in it. Each reason is logged once."""
    if not torch.compiler.is_compiling() and reason not in _announced:
        _announced.add(reason)
        _logger.log(level, "%s, so %s", reason, result)
