"""Who is still running in one case. A contender that fails takes no other with it."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from tileweave_bench.report import Result
from tileweave_bench.timing import Work, median_ms
from tileweave_kernels.reference.accuracy import TOLERANCE
from tileweave_recipes.machine.launch import RankError

OURS = "tileweave"
FLOOR = "floor"
PEER_SLACK = 3
"""Peers round more often than we do. This many tolerances still tell a wrong result."""


class DeviceLost(Exception):
    """A contender left the device unusable to this process, as an illegal access does."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result


class Unavailable(Exception):
    """A contender cannot run here as it is meant to, for the reason given."""


def summarise(error: Exception) -> str:
    """One line for a table. An unexpected error's traceback goes to stderr."""
    if isinstance(error, Unavailable):
        return str(error)
    if isinstance(error, RankError):
        print(error.details, end="", file=sys.stderr)
    else:
        traceback.print_exception(error)
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:160]


class Roster:
    def __init__(self, case: str, device: torch.device, failed: str = "failed") -> None:
        self.case, self.device, self._failed = case, device, failed
        self.absent: dict[str, str] = {}
        """Why each contender that is out has no figures."""

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Puts `name` out if the block raises, or the kernels that it launched fail."""
        try:
            yield
            self._synchronize()
        except Exception as error:
            self.drop(name, error)

    def judge_error(self, name: str, error: float, dtype: torch.dtype) -> None:
        """Puts `name` out if its relative error against the reference is too large."""
        if not error < TOLERANCE[dtype] * (1 if name.startswith(OURS) else PEER_SLACK):
            self.absent[name] = f"wrong: relative error {error:.2g}"

    def announce(self, name: str) -> None:
        """A first call may compile and tune for minutes, so the log says whose it is."""
        print(f"{self.case}: checking {name}", file=sys.stderr, flush=True)

    def median_ms(self, works: Mapping[str, Work], rounds: int) -> dict[str, float]:
        """Times those that are still in. If one fails, the others start again without it."""
        turns: list[str] = []
        while left := {name: work for name, work in works.items() if name not in self.absent}:
            try:
                return median_ms(left, self.device, rounds, turns.append)
            except Exception as error:
                self.drop(turns[-1], error)
        return {}

    def absentees(self) -> list[Result]:
        return [Result(self.case, name, note=note) for name, note in self.absent.items()]

    def drop(self, name: str, error: Exception) -> None:
        self.absent[name] = f"{self._failed}: {summarise(error)}"
        traceback.clear_frames(error.__traceback__)  # They hold its tensors.
        try:
            self._synchronize()
        except RuntimeError:
            raise DeviceLost(Result(self.case, name, note=self.absent[name])) from error

    def _synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()
