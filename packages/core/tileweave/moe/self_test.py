"""Tries a group's push kernels against the collective transport, before "auto" relies on them."""

from contextlib import suppress

import torch

from tileweave.moe.checks import Call, checked_options
from tileweave.moe.collective import CollectiveExchange
from tileweave.moe.one_sided import OneSidedExchange
from tileweave.moe.signature import Signature
from tileweave.transports.buffers import Buffers
from tileweave.transports.options import GroupOptions
from tileweave.transports.session import session_for
from tileweave_kernels.common import observe
from tileweave_kernels.common.link import Link
from tileweave_kernels.common.moe import Tensors
from tileweave_kernels.common.status import raise_deferred
from tileweave_kernels.common.step import random_step, run_step
from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error
from tileweave_plan.moe import MoeSpec

SPEC = MoeSpec(num_tokens=256, hidden_size=256, intermediate_size=128, num_experts=2, top_k=2)
_SECONDS = 5.0
"""The most that a kernel waits. Ranks meet on the host once their kernels are compiled."""
_NUM_STEPS = 2
"""The second finds the first one's rows in the windows."""


class _Failed(Exception):
    """On all ranks at once."""


def self_test(
    backend: str, options: GroupOptions, timeout: float, device: torch.device
) -> str | None:
    """A collective. Returns, on all ranks alike, why push is not to be trusted, or None."""
    session = session_for(options.group, device, timeout)
    session.reopen()
    _settle(device)  # An error of the caller's own kernels is not the test's.
    session.agree("self-test", None, [0], timeout)
    options = options._replace(capacity=session.size * SPEC.num_tokens * SPEC.top_k)
    steps = [
        [
            random_step(SPEC, device, step * session.size + session.rank, session.size)
            for _ in range(2)
        ]
        for step in range(_NUM_STEPS)
    ]
    collective = CollectiveExchange(
        _signature("torch", steps[0][0]), options, timeout, SPEC.num_tokens
    )
    push = _PushOnTrial(
        _signature(backend, steps[0][0]), options, timeout, "push", SPEC.num_tokens, None
    )
    kept, session.buffers = session.buffers, {}
    try:
        with observe.paused():
            for first, second in steps:
                push.compare(first, run_step(collective, second))
    except _Failed as failure:
        return f"push failed its self-test ({failure})"
    finally:
        session.buffers = kept
    return None


class _PushOnTrial(OneSidedExchange):
    """Before each pass and after each step the ranks vote, so all stop when one has a problem."""

    _voting = False

    def compare(self, tensors: Tensors, expected: Tensors) -> None:
        try:
            results = run_step(self, tensors)
            _settle(self.signature.device)
            for name, result in results.items():
                if (
                    not (error := relative_error(result, expected[name]))
                    < 2 * TOLERANCE[torch.bfloat16]
                ):
                    raise RuntimeError(f"{name} is off by {error:.2g} of the collective result")
        except Exception as problem:
            if self._voting:
                raise
            with suppress(Exception):
                _settle(self.signature.device)
            self._vote(f"on rank {self.options.group.rank()}, {problem}")
        self._vote()

    def _link(self, buffers: Buffers) -> Link:
        def ready() -> None:
            _settle(self.signature.device)
            self._vote()

        return super()._link(buffers)._replace(timeout=_SECONDS, before_launch=ready)

    def _vote(self, problem: str | None = None) -> None:
        self._voting = True
        session = session_for(self.options.group, self.signature.device, self.timeout)
        if problem := next(
            filter(None, session.all_gather(problem, "self-test", self.timeout)), ""
        ):
            raise _Failed(problem)
        self._voting = False


def _settle(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    raise_deferred()


def _signature(backend: str, tensors: Tensors) -> Signature:
    options = checked_options(
        "EOI", "swiglu", None, backend, "megakernel", None, names=("w1", "w2")
    )
    x, ids, weights, *parameters = (tensors[name] for name in ("x", "ids", "weights", "w1", "w2"))
    return Signature(Call(x, ids, weights, parameters, None, options), x.dtype)
