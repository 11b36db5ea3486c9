"""A collective does not say who is missing, so ranks that wait long say so in the group's store."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from threading import Thread

import torch.distributed as dist

HEARTBEAT_SECONDS = 1.0
_LAST_QUESTION_SECONDS = 5.0


class Heartbeat:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._rank, self._size = group.rank(), group.size()
        self.store = dist.PrefixStore("tileweave", group.get_group_store())
        self.opening = self.store.add(f"openings of {self._rank}", 1)
        """A group that is closed and opened again starts afresh."""
        self.num_waits = 0
        self._gave_up = f"gave up in opening {self.opening}"
        self._question: Future[object] | None = None
        self._answer()

    def answer(self) -> int | None:
        """Says that this rank is waiting. Returns a rank that has given up."""
        with suppress(TimeoutError):
            return self._ask(self._answer, HEARTBEAT_SECONDS / 2)
        return None

    def give_up(self) -> None:
        with suppress(TimeoutError):
            self._ask(lambda: self.store.set(self._gave_up, str(self._rank)))

    def absentees(self) -> tuple[list[int], bool]:
        """The ranks that have not reached this rank's wait, and whether the store answers."""
        others = [rank for rank in range(self._size) if rank != self._rank]
        known = others if len(others) == 1 else []
        try:
            self._ask(self._answer)
            if known:
                return known, True
            time.sleep(HEARTBEAT_SECONDS)
            numbers = self._ask(lambda: [self.store.add(str(rank), 0) for rank in others])
        except (RuntimeError, TimeoutError):
            return known, False
        return [r for r, n in zip(others, numbers, strict=True) if n < self.num_waits], True

    def _answer(self) -> int | None:
        self.store.set(str(self._rank), str(self.num_waits))
        return int(self.store.get(self._gave_up)) if self.store.check([self._gave_up]) else None

    def _ask[T](self, question: Callable[[], T], seconds: float = _LAST_QUESTION_SECONDS) -> T:
        """A store behind a broken link blocks for many minutes, so a thread does the asking."""
        if self._question and not wait([self._question], seconds).done:
            raise TimeoutError
        answer: Future[T] = Future()

        def ask() -> None:
            try:
                answer.set_result(question())
            except RuntimeError as error:
                answer.set_exception(error)

        self._question = answer  # type: ignore[assignment]
        Thread(target=ask, daemon=True).start()
        return answer.result(seconds)
