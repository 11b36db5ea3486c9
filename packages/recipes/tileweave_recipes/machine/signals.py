"""Turns the signals that ask a job to end into a request that it can answer when ready."""

import os
import select
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

REQUEUE = signal.SIGUSR2
"""submitit sends this shortly before a job's time limit, and requeues the job from its handler."""

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, REQUEUE)


class Interrupted(KeyboardInterrupt):
    """A stop signal ended the work."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)


@contextmanager
def on_stop_signal(handler: Callable[[int], object]) -> Iterator[None]:
    # `nohup` works by ignoring SIGHUP, which must stay so.
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    previous = {
        number: signal.signal(number, lambda number, _: handler(number))
        for number in STOP_SIGNALS
        if not (nohup and number == signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, action in previous.items():
            signal.signal(number, action)


def interrupt(number: int) -> None:
    raise Interrupted(number)


def drop_closed_output() -> None:
    """Ctrl-C also ends a `| tee`. What is printed from then on must not cost a job its save."""
    poller = select.poll()
    for descriptor in (1, 2):
        poller.register(descriptor, 0)  # Errors and hang-ups are always reported.
    for descriptor, _ in poller.poll(0):
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
