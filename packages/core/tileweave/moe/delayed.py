"""Backwards that return the rows' gradients at once, and leave the weights' for later."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from tileweave.machinery import check_memory, unwatched
from tileweave.moe.autograd import moe
from tileweave.moe.checks import MoeCall
from tileweave.moe.run import Exchange, Operands, new_grads
from tileweave_kernels.common.moe import Grads


class DelayedGrads:
    """The weight gradients that backwards of `grouped_experts` have left. `len` counts them."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def backward_dw(self) -> None:
        """Finishes the oldest of those backwards, if there is one, on the current stream."""
        if self._waiting:
            self._waiting.popleft()()


def delaying_moe(call: MoeCall, delayed: DelayedGrads) -> Tensor:
    """The weights stay out of y's graph, so that their hooks fire once, with their gradients."""
    trains = any(weight.requires_grad for weight in call.experts)
    if not (torch.is_grad_enabled() and (trains or call.main_grads)):
        return moe(call)
    x = call.x.detach().requires_grad_() if trains and not call.x.requires_grad else call.x
    frozen = call._replace(x=x, experts=[weight.detach() for weight in call.experts], main_grads=[])
    return moe(frozen, _Delaying(call, delayed))


class _Delaying(Exchange):
    def __init__(self, call: MoeCall, delayed: DelayedGrads) -> None:
        self.delayed, self.main_grads = delayed, call.main_grads
        self.experts, self.trained = call.experts, call.trained()
        self.edges = {
            i: get_gradient_edge(w) for i, w in enumerate(call.experts) if w.requires_grad
        }

    def turn(self) -> AbstractContextManager[Any]:
        return unwatched()

    def backward(
        self, operands: Operands, saved: Sequence[Tensor], dy: Tensor, grads: Grads | None
    ) -> tuple[Tensor, Tensor]:
        finish: Callable[[Grads], object]
        (z, routing), read = saved, [operands.x, dy]
        if program := operands.own(operands.program()):
            dx, dweights, finish = program.backward_in_two(operands.routed(routing), z, dy)
        else:  # All that such a program offers is a whole backward, so that runs twice.
            finish = partial(super().backward, operands, saved, dy)
            dx, dweights = super().backward(operands, saved, dy, None)
            read += [operands.weights, *operands.experts.values()]
        versions = [(tensor, tensor._version) for tensor in read]
        self.delayed._waiting.append(partial(self._finish, finish, operands, versions))
        return dx, dweights

    def _finish(
        self,
        finish: Callable[[Grads], object],
        operands: Operands,
        versions: list[tuple[Tensor, int]],
    ) -> None:
        for tensor, version in versions:
            check_memory(tensor, "a tensor that backward_dw reads")
            if tensor._version != version:
                raise RuntimeError(
                    "rows, a weight or the gradient of the result was changed in place since the "
                    "backward; call backward_dw first"
                )
        for grad in self.main_grads:
            check_memory(grad, "main_grads")
        with torch.no_grad(), unwatched():
            grads = self.main_grads or new_grads(self.experts, self.trained)
            if into := operands.options.stacks(grads):
                finish(Grads(into, bool(self.main_grads)))
        if not self.main_grads:
            torch.autograd.backward([*self.edges.values()], [grads[i] for i in self.edges])
