"""The MoE as one autograd node, on one rank or several."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from tileweave.moe.checks import Call, Options, check_call
from tileweave.moe.ops import flatten, moe_backward, moe_forward, unflatten
from tileweave.moe.signature import Signature, signature_of
from tileweave.tensors import check_storage, check_unchanged, layout_of
from tileweave.tracing import (
    direct_apply,
    first_order,
    is_traced,
    is_whole_backward,
    leaves_behind,
    refuse_transforms,
    will_run,
)
from tileweave_kernels.common.moe import Tensors
from tileweave_plan import Direction

_FIRST_PARAMETER = 3
"""Among a node's inputs, and among the tensors of its backward."""
_requires_grad = attrgetter("requires_grad")


class Exchange(Protocol):
    """Runs a call's passes in place of `Signature.run`."""

    def turn(self) -> AbstractContextManager[Any]:
        """Around all that a pass does, so that other ranks learn of an error."""

    def __call__(self, direction: Direction, tensors: Tensors, **fields: Any) -> Tensors: ...


def bind(call: Call, may_trace: bool = True) -> tuple[Call, Signature | None]:
    """Checks a call and applies autocast. It gets no signature if it is to be an operator."""
    x, ids, weights, parameters, main_grads, options = call
    refuse_transforms("mega_moe" if options.rows == "routed" else "grouped_experts")
    dtype = signature = None
    if isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(kind := x.device.type):
        dtype = torch.get_autocast_dtype(kind)
    if may_trace and is_traced(x, ids, weights, *parameters, *(main_grads or ())):
        check_call(call, dtype is not None)
    else:
        signature = signature_of(call, dtype)
    if dtype is None:
        return call, signature
    tensors = dict(zip(("x", *options.names), (x, *parameters), strict=True))
    casts = [n for n, t in tensors.items() if t.dtype != dtype and not options.packing_of(n)]
    if not casts:
        return call, signature
    for name in casts:
        if signature:
            check_storage(tensors[name], signature.labels[name])
        tensors[name] = tensors[name].to(dtype)
    call = call._replace(x=tensors.pop("x"), parameters=[*tensors.values()])
    return call, signature and signature_of(call, dtype)


def apply(call: Call, signature: Signature | None, exchange: Exchange | None = None) -> Tensor:
    x, ids, weights, parameters, main_grads, options = call
    keep = torch.is_grad_enabled() and True in [t.requires_grad for t in (x, weights, *parameters)]
    if signature is not None:
        return _apply((signature, exchange, keep, main_grads), x, ids, weights, *parameters)
    stand_ins = [x.new_empty(()) if grad is None else grad for grad in main_grads or ()]
    return moe_forward(x, ids, weights, parameters, stand_ins, keep, *flatten(options))[0]


class _Moe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Signature, Any, bool, Any], *tensors: Tensor) -> Tensor:
        signature, exchange, keep, main_grads = how
        if exchange is None:
            y, kept = signature.forward(tensors, keep, None)
        else:
            with exchange.turn():
                y, kept = signature.forward(tensors, keep, exchange)
        if keep:
            _save(ctx, signature, exchange, signature.options, tensors, kept, main_grads)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, *others = _differentiate(ctx, dy)
        return None, dx, None, *others


_apply = direct_apply(_Moe)


class _Saved(NamedTuple):
    """What a node holds beside its saved tensors: x, the routing weights, the parameters, and what
    the forward kept."""

    signature: Signature | None
    exchange: Exchange | None
    options: Options
    names: tuple[str, ...]
    trained: list[bool]
    main_grads: list[Any]
    """Other microbatches add to these between our two passes, which a saved tensor would forbid."""
    layouts: list[Any]
    """Of dy, the saved tensors, and the `main_grads` of the trained parameters."""


def _save(
    ctx: Any,
    signature: Signature | None,
    exchange: Exchange | None,
    options: Options,
    tensors: Sequence[Tensor],
    kept: Tensors,
    main_grads: Sequence[Any] | None,
) -> None:
    x, _, weights, *parameters = tensors
    ctx.save_for_backward(*(saved := (x, weights, *parameters, *kept.values())))
    trained, main_grads = [*map(_requires_grad, parameters)], [*(main_grads or ())]
    layouts = [*map(layout_of, (x, *saved, *compress(main_grads, trained)))]
    names = ("dy", "x", "weights", *options.names, *kept)
    ctx.moe = _Saved(signature, exchange, options, names, trained, main_grads, layouts)


def _differentiate(ctx: Any, dy: Tensor | None) -> Sequence[Tensor | None]:
    """The gradients of x, of the routing weights and of each parameter."""
    exchange = ctx.moe.exchange
    try:
        saved = ctx.saved_tensors  # A checkpoint runs its forwards again here.
    except Exception:
        if exchange is None:
            raise
        with exchange.turn():
            raise
    given = (torch.zeros_like(saved[0]) if dy is None else dy, *saved)
    gradients: Callable[[], Sequence[Tensor | None]] = partial(_gradients, ctx, given)
    if torch.is_grad_enabled():
        sources = given[: _FIRST_PARAMETER + len(ctx.moe.trained)]
        gradients = partial(first_order, ctx.moe.options.labels()["call"], gradients, sources)
    if exchange is None:
        return gradients()
    with exchange.turn():
        return gradients()


def _gradients(ctx: Any, given: Sequence[Tensor]) -> Sequence[Tensor | None]:
    signature, exchange, options, names, trained, main_grads, layouts = ctx.moe
    own = slice(_FIRST_PARAMETER, _FIRST_PARAMETER + len(trained))
    is_operator = exchange is None and (signature is None or is_traced(*given[:2]))
    # A compiled backward is traced once, and then serves every kind of backward.
    compiling = is_operator and is_fake(given[1])
    checked = (*given, *compress(main_grads, trained))
    if not compiling and layouts != [*map(layout_of, checked)]:
        labels = [options.labels().get(name, name) for name in names]
        check_unchanged(checked, layouts, labels + ["main_grads"] * (len(checked) - len(given)))
    wanted = adds = trained
    if not (compiling or is_whole_backward()):
        nodes = [node for node, _ in ctx.next_functions[own]]
        wanted = [node is not None and will_run(node) is not False for node in nodes]
        adds = [
            bool(is_wanted and main_grads) and any(added for _, added in leaves_behind(node))
            for is_wanted, node in zip(wanted, nodes, strict=True)
        ]
    accumulate = bool(main_grads) and any(adds)
    grads: list[Any] = [None] * len(trained)
    returned = [*grads]
    for index, parameter in compress(enumerate(given[own]), wanted):
        if not accumulate:
            grads[index] = returned[index] = torch.empty_like(parameter)
        elif adds[index]:
            grads[index] = main_grads[index]
        else:
            grads[index] = returned[index] = torch.zeros_like(parameter, dtype=torch.float32)
    tensors = dict(zip(names, given, strict=True))
    if not is_operator:
        return *signature.backward(tensors, grads, accumulate, exchange), *returned
    first = map(tensors.get, ("dy", "x", "weights", "z", "routing"))
    grads = [given[1].new_empty(()) if grad is None else grad for grad in grads]
    arguments = (*first, given[own], grads, accumulate, compiling, *flatten(options))
    return *moe_backward(*arguments), *returned


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (*tensors, parameters, main_grads, _), (_, z, routing) = inputs[:6], output
    ctx.mark_non_differentiable(z, routing)
    ctx.set_materialize_grads(False)
    kept, options = {"z": z, "routing": routing}, unflatten(*inputs[6:])
    _save(ctx, None, None, options, (*tensors, *parameters), kept, main_grads)


def _operator_backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Any, ...]:
    dx, dweights, *parameter_grads = _differentiate(ctx, dy)
    grads = dx, None, dweights, parameter_grads, [None] * len(ctx.moe.main_grads)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


moe_forward.register_autograd(_operator_backward, setup_context=_set_up_operator)
