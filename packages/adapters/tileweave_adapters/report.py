"""Tells the user what an adapter swapped, and what it left to the framework."""

import logging
from collections import Counter, defaultdict

import torch
import torch.distributed as dist

_logger = logging.getLogger("tileweave")
_logged: set[str] = set()


class Report:
    def __init__(self, adapter: str) -> None:
        self.adapter = adapter
        self.swapped: Counter[str] = Counter()
        self._places: defaultdict[str, list[str]] = defaultdict(list)

    def leave(self, place: str, reason: str) -> None:
        self._places[reason].append(place or "the model")

    def log(self) -> None:
        """One line. It is a warning if anything was left; otherwise only rank 0 shows it."""
        swapped = ", ".join(f"{kind}: {count}" for kind, count in self.swapped.items())
        left = ", ".join(
            f"{first}{f' and {len(others)} more' if others else ''} ({reason})"
            for reason, (first, *others) in self._places.items()
        )
        line = f"{self.adapter} swapped {swapped or 'nothing'}; left {left or 'nothing'}"
        if left or not dist.is_initialized() or dist.get_rank() == 0:
            _show(logging.WARNING if left else logging.INFO, line)
        else:
            _logger.info(line)
        _logged.update(self._places)

    def warn_of_left(self) -> None:
        for reason in self._places:
            warn_once(reason, "Tileweave's kernels do not run there")


@torch.compiler.assume_constant_result  # So that it runs, once, while a model is compiled.
def warn_once(
    reason: str,
    result: str = "it is called, outside Tileweave's kernels",
    level: int = logging.WARNING,
) -> bool:
    """For what is found after the swap, or chosen in it. Each reason is logged once."""
    if reason not in _logged:
        _logged.add(reason)
        (_show if level >= logging.WARNING else _logger.log)(level, f"{reason}, so {result}")
    return True


def _show(level: int, line: str) -> None:
    """Logs past the root's level and the handlers'. Only the `tileweave` logger's own hides it."""
    if _logger.level > logging.WARNING:
        return
    if not _logger.isEnabledFor(logging.WARNING):
        _logger.setLevel(logging.WARNING)  # The kernels' warnings bear on speed too.
    record = _logger.makeRecord(_logger.name, level, __file__, 0, line, (), None)
    handlers = _logger.handlers + logging.root.handlers * _logger.propagate
    if not _logger.disabled and any(handler.level <= level for handler in handlers):
        _logger.handle(record)
    elif logging.lastResort:
        logging.lastResort.handle(record)
