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
        """How many of each part. A part with the count 0 is named without one."""
        self._places: defaultdict[str, list[str]] = defaultdict(list)
        self._notes: dict[str, bool] = {}

    def leave(self, place: str, reason: str) -> None:
        self._places[reason].append(place or "the model")

    def note(self, sentence: str, warns: bool = False) -> None:
        self._notes[sentence] = warns

    def log(self, once: bool = False, ranks_agree: bool = False) -> None:
        """One line, a warning if anything was left. Rank 0 speaks for ranks that agree with it."""
        swapped = ", ".join(f"{kind}: {n}" if n else kind for kind, n in self.swapped.items())
        left = ", ".join(
            f"{first}{f' and {len(others)} more' if others else ''} ({reason})"
            for reason, (first, *others) in self._places.items()
        )
        line = f"{self.adapter} swapped {swapped or 'nothing'}; left {left or 'nothing'}"
        line, warns = ". ".join([line, *self._notes]), bool(left) or any(self._notes.values())
        if once and line in _logged:
            return
        _logged.update([line, *self._places])
        if not dist.is_initialized() or dist.get_rank() == 0 or (warns and not ranks_agree):
            _show(logging.WARNING if warns else logging.INFO, line)
        else:
            _logger.debug(line)

    def warn_of_left(self) -> None:
        for reason in self._places:
            warn_once(reason, "Tileweave's kernels do not run there")


@torch.compiler.assume_constant_result  # So that it runs, once, while a model is compiled.
def warn_once(reason: str, result: str = "it is called, outside Tileweave's kernels") -> bool:
    """For what is found after the swap. Each reason is logged once."""
    if reason not in _logged:
        _logged.add(reason)
        _show(logging.WARNING, f"{reason}, so {result}")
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
