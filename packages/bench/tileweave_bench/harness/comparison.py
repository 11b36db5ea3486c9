"""Checks and times the contenders of one case. One that fails does not stop the others."""

import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from tileweave_bench.harness.results import FLOOR, LIMIT, Result, fastest_peer, is_ours
from tileweave_bench.harness.timing import SelfTimed, Work, median_ms
from tileweave_kernels.reference.accuracy import TOLERANCE
from tileweave_recipes.machine.launch import RankError

PEER_SLACK = 3
"""Peers round more often than we do. This many tolerances still tell a wrong result."""


class DeviceLost(Exception):
    """A contender left the device unusable, as an illegal access does. It holds that one's row."""


class Unavailable(Exception):
    """A contender cannot run here as it is meant to, for the reason given."""


class WrongResult(Exception):
    """A contender's result is too far from the reference."""


def describe_error(error: Exception) -> str:
    """One line for a table. An unexpected error's traceback goes to stderr."""
    if isinstance(error, Unavailable | WrongResult):
        return f"{'not run' if isinstance(error, Unavailable) else 'wrong'}: {error}"
    details = error.details if isinstance(error, RankError) else traceback.format_exception(error)
    print("".join(details), end="", file=sys.stderr)
    return f"failed: {type(error).__name__}: {str(error).strip()}".splitlines()[0][:160]


class Comparison:
    def __init__(self, case: str, device: torch.device) -> None:
        self.case, self.device = case, device
        self.figures: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self.notes: dict[str, str] = {}
        self.dropped: dict[str, str] = {}
        """Why each contender that is out has no figures."""

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Drops `name` if the block raises, or the kernels that it launched fail."""
        # A first call may compile and tune for minutes, so the log says whose it is.
        print(f"{self.case}: running {name}", file=sys.stderr, flush=True)
        try:
            yield
            torch.get_device_module(self.device).synchronize()
        except Exception as error:
            self.drop(name, error)

    def check(self, name: str, error: float, limit: torch.dtype | float) -> None:
        """Raises if a relative error is over `limit`, or over the tolerance of that dtype."""
        if isinstance(limit, torch.dtype):
            limit = TOLERANCE[limit] * (1 if is_ours(name) else PEER_SLACK)
        if not error < limit:
            raise WrongResult(f"relative error {error:.2g}")
        self.figures[name]["error"] = error

    def time(self, figure: str, works: Mapping[str, Work | SelfTimed], rounds: int) -> None:
        """Times those that are still in. If one fails, the others start again without it."""
        turns: list[str] = []
        while left := {name: work for name, work in works.items() if name not in self.dropped}:
            try:
                return self.record(figure, median_ms(left, self.device, rounds, turns.append))
            except Exception as error:
                self.drop(turns[-1], error)

    def record(self, figure: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.figures[name][figure] = value

    def drop(self, name: str, error: Exception) -> None:
        self.dropped[name] = describe_error(error)
        traceback.clear_frames(error.__traceback__)  # They hold its tensors.
        try:
            torch.get_device_module(self.device).synchronize()
        except RuntimeError:
            raise DeviceLost(Result(self.case, name, note=self.dropped[name])) from error

    def results(self) -> list[Result]:
        """Our rows also get their speed-up over the fastest peer, and their share of each bound."""
        kept = {name: each for name, each in self.figures.items() if name not in self.dropped}
        rows = [Result(self.case, name, kept[name], self.notes.get(name, "")) for name in kept]
        baselines = {f"of_{bound}": fastest_peer(rows, [bound]) for bound in (FLOOR, LIMIT)}
        baselines["vs_best_peer"] = fastest_peer(rows)
        for name, figures in kept.items():
            for ratio, other in baselines.items():
                if other and is_ours(name) and "step_ms" in figures:
                    figures[ratio] = other.figures["step_ms"] / figures["step_ms"]
        return rows + [Result(self.case, name, note=note) for name, note in self.dropped.items()]
