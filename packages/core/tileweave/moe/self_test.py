"""Tries a group's push kernels against the collective transport, before "auto" relies on them."""

from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tileweave.moe.checks import MoeOptions
from tileweave.moe.collective import CollectiveExchange
from tileweave.moe.one_sided import OneSidedExchange
from tileweave.moe.run import Exchange, Operands
from tileweave.transports.options import GroupOptions
from tileweave.transports.session import session_for
from tileweave_kernels.common import observe
from tileweave_kernels.common.link import Link
from tileweave_kernels.common.moe import Grads
from tileweave_kernels.common.status import raise_deferred
from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error
from tileweave_plan.moe import MoeSpec

SPEC = MoeSpec(num_tokens=256, hidden_size=256, intermediate_size=128, num_experts=2, top_k=2)
_SECONDS = 5.0
"""The most that a kernel waits. Ranks meet on the host once their kernels are compiled."""
_NUM_STEPS = 2
"""The second finds the first one's rows in the windows."""
_RESULTS = ("y", "dx", "the routing weights' gradient", "dW1", "dW2")


class _Failed(Exception):
    """On all ranks at once."""


def self_test(options: GroupOptions, timeout: float, device: torch.device) -> str | None:
    """A collective. Returns, on all ranks alike, why push is not to be trusted, or None."""
    session = session_for(options.group, device, timeout)
    session.reopen()
    _settle(device)  # An error of the caller's own kernels is not the test's.
    session.agree("self-test", {}, [0], timeout)
    options = options._replace(capacity=session.size * SPEC.num_tokens * SPEC.top_k)
    collective = CollectiveExchange(options, timeout, SPEC.num_tokens)
    push = _PushOnTrial(options, timeout, "push", SPEC.num_tokens, None, device=device)
    kept, session.buffers = session.buffers, {}
    try:
        with observe.paused():
            for step in range(_NUM_STEPS):
                seed = step * session.size + session.rank
                push.compare(seed, _step(collective, "torch", seed, session.size, device))
    except _Failed as failure:
        return f"push failed its self-test ({failure})"
    finally:
        session.buffers = kept
    return None


@dataclass
class _PushOnTrial(OneSidedExchange):
    """Before each pass and after each step the ranks vote, so all stop when one has a problem."""

    device: torch.device = field(kw_only=True)
    _voting = False

    def compare(self, seed: int, expected: list[Tensor]) -> None:
        try:
            results = _step(self, "triton", seed, self.options.group.size(), self.device)
            _settle(self.device)
            for name, *pair in zip(_RESULTS, results, expected, strict=True):
                if not (error := relative_error(*pair)) < 2 * TOLERANCE[torch.bfloat16]:
                    raise RuntimeError(f"{name} is off by {error:.2g} of the collective result")
        except Exception as problem:
            if self._voting:
                raise
            with suppress(Exception):
                _settle(self.device)
            self._vote(f"on rank {self.options.group.rank()}, {problem}")
        self._vote()

    def _link(self, operands: Operands, num_rows: int) -> Link:
        def ready() -> None:
            _settle(self.device)
            self._vote()

        return super()._link(operands, num_rows)._replace(timeout=_SECONDS, before_launch=ready)

    def _vote(self, problem: str | None = None) -> None:
        self._voting = True
        session = session_for(self.options.group, self.device, self.timeout)
        if problem := next(
            filter(None, session.all_gather(problem, "self-test", self.timeout)), ""
        ):
            raise _Failed(problem)
        self._voting = False


def _settle(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    raise_deferred()


def _step(
    exchange: Exchange, backend: str, seed: int, num_ranks: int, device: torch.device
) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    tokens, hidden, width = SPEC.num_tokens, SPEC.hidden_size, SPEC.intermediate_size

    def normal(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values * (shape[-1] ** -0.5 if len(shape) == 3 else 1)).to(device, torch.bfloat16)

    x, dy, weights = normal(tokens, hidden), normal(tokens, hidden), normal(tokens, SPEC.top_k)
    stacks = [
        normal(SPEC.num_experts, *matrix) for matrix in ((2 * width, hidden), (hidden, width))
    ]
    ids = normal(tokens, num_ranks * SPEC.num_experts).topk(SPEC.top_k).indices
    options = MoeOptions("EOI", SPEC.activation, backend, "megakernel")
    operands = Operands.of(x, weights, stacks, options)
    y, saved = exchange.forward(operands, ids, keep=True)
    grads = [torch.empty_like(stack) for stack in stacks]
    into = Grads(options.stacks(grads), accumulate=False)
    return [y, *exchange.backward(operands, saved, dy, into), *grads]
