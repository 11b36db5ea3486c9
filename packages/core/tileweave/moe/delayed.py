"""Backwards that return the rows' gradients at once, and leave the weights' for later."""

import warnings
import weakref
from collections import deque
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from tileweave.moe.autograd import apply, bind
from tileweave.moe.checks import Call
from tileweave.moe.signature import Signature
from tileweave.tensors import check_storage, check_unchanged, layout_of
from tileweave.tracing import unwatched
from tileweave_kernels.common.moe import Tensors
from tileweave_kernels.common.status import DeferredError
from tileweave_plan import Direction

_DROPPED = (
    "a DelayedGrads was dropped while it held the weight gradients of {} backwards, which are "
    "lost; call its backward_dw() until len() is 0, or its clear() to discard them"
)
_LOST = DeferredError(lambda details: RuntimeError(_DROPPED.format(details[0])))


class DelayedGrads:
    """The weight gradients that backwards of `grouped_experts` have left. `len` counts them."""

    def __init__(self) -> None:
        self._pending: deque[_WeightGrads] = deque()
        weakref.finalize(self, _report_loss, self._pending).atexit = False

    def __len__(self) -> int:
        return len(self._pending)

    def backward_dw(self) -> None:
        """Finishes the oldest of those backwards, if there is one, on the current stream.

        If a tensor that it reads has been freed or changed, it raises and keeps that backward.
        """
        if self._pending:
            self._pending[0].check()
            self._pending.popleft().finish()

    def clear(self) -> None:
        """Discards those backwards' weight gradients."""
        self._pending.clear()


def _report_loss(pending: deque["_WeightGrads"]) -> None:
    """A finaliser cannot raise, so the next call does."""
    if pending:
        _LOST.report(len(pending))
        warnings.warn(_DROPPED.format(len(pending)), RuntimeWarning, stacklevel=3)


def delaying_moe(call: Call, delayed: DelayedGrads) -> Tensor:
    """The weights stay out of y's graph, so that their hooks fire once, with their gradients."""
    call, signature = bind(call, may_trace=False)
    assert signature is not None
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.parameters)):
        return apply(*bind(call))
    x = call.x if call.x.requires_grad else call.x.detach().requires_grad_()
    frozen = [tensor.detach() for tensor in call.parameters]
    exchange = _Delaying(call, signature, delayed)
    return apply(call._replace(x=x, parameters=frozen, main_grads=None), signature, exchange)


class _Delaying:
    def __init__(self, call: Call, signature: Signature, delayed: DelayedGrads) -> None:
        self.signature, self.delayed = signature, weakref.ref(delayed)
        self.parameters, self.main_grads = call.parameters, call.main_grads and [*call.main_grads]
        self.edges = [get_gradient_edge(w) if w.requires_grad else None for w in call.parameters]
        self.shapes = [parameter.shape for parameter in call.parameters]

    def turn(self) -> AbstractContextManager[Any]:
        return unwatched()

    def __call__(self, direction: Direction, tensors: Tensors, **fields: Any) -> Tensors:
        if direction == "forward":
            return self.signature.run(direction, tensors, **fields)
        work = _WeightGrads(self, self.signature.run(direction, tensors, part="dgrad"))
        if (delayed := self.delayed()) is None:  # Nobody is left to call backward_dw.
            work.check()
            work.finish()
        else:
            delayed._pending.append(work)
        return {}


class _WeightGrads:
    def __init__(self, call: _Delaying, tensors: Tensors) -> None:
        self._call, self._tensors = call, tensors
        self._layouts = [*map(layout_of, tensors.values())]
        self._versions = [tensor._version for tensor in tensors.values()]

    def check(self) -> None:
        call, tensors = self._call, self._tensors
        labels = [call.signature.labels.get(name, name) for name in tensors]
        check_unchanged([*tensors.values()], self._layouts, labels)
        for label, tensor, version in zip(labels, tensors.values(), self._versions, strict=True):
            if tensor._version != version:
                raise RuntimeError(
                    f"{label} was changed in place since the backward, so its weight gradients are "
                    "lost; call backward_dw first, and now clear() to go on"
                )
        for label, tensor in zip(labels, tensors.values(), strict=True):
            check_storage(tensor, label)
        for grad, edge, shape in zip(call.main_grads or (), call.edges, call.shapes, strict=False):
            if edge is not None and grad is not None:
                check_unchanged(
                    [grad], [(shape, torch.float32, call.signature.device)], ["main_grads"]
                )
                check_storage(grad, "main_grads")

    def finish(self) -> None:
        call, like = self._call, self._tensors["x"]
        with torch.no_grad(), unwatched():
            grads = [
                edge and (call.main_grads[index] if call.main_grads else like.new_empty(shape))
                for index, (edge, shape) in enumerate(zip(call.edges, call.shapes, strict=True))
            ]
            call.signature.backward(
                dict(self._tensors), grads, bool(call.main_grads), None, "wgrad"
            )
        if not call.main_grads:
            edges = [edge for edge in call.edges if edge is not None]
            torch.autograd.backward(edges, [grad for grad in grads if grad is not None])
