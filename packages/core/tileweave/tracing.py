"""How both blocks live with PyTorch's tracers, dispatch modes and autograd engine."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Parameter
from torch.utils._python_dispatch import _disable_current_modes

_PLAIN = frozenset({Tensor, Parameter, type(None)})
_NOTHING = nullcontext()


def is_traced(*tensors: Any) -> bool:
    """Whether a pass must be one `torch.library` operator, and not the calls inside it.

    Selective checkpointing would keep those calls' results, which the pass goes on to write to.
    The operators cost host time, and their first call imports torch's compiler, and Triton with it.
    """
    if torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return not _PLAIN.issuperset(map(type, tensors))


def remembered[T](check: Callable[..., T], *keywords: Any) -> T:
    """`check(*keywords)`, which outside the compiler runs only for new keywords."""
    if not torch.compiler.is_dynamo_compiling():
        try:
            return _remembered(check, *keywords)
        except TypeError:  # One of them has no hash, or `check` is about to say what is wrong.
            pass
    return check(*keywords)


_remembered = lru_cache(256, typed=True)(operator.call)


def unwatched() -> AbstractContextManager[Any]:
    """Hides a pass that cannot be an operator from dispatch modes, for the same reason."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else _NOTHING


def refuse_transforms(name: str) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            f"{name} cannot run under torch.func's grad, vmap or jvp; use torch.autograd.grad, "
            "and fold a batch into the tokens"
        )
    if torch._C._is_tracing():
        raise RuntimeError(
            f"torch.jit.trace cannot record {name}; use torch.export or torch.compile"
        )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less its work for the transforms that `refuse_transforms` keeps out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_whole_backward() -> bool:
    """False in `torch.autograd.grad` and `backward(inputs=...)`, which skip part of the graph."""
    return torch.autograd._is_checkpoint_valid()


def leaves_behind(node: Node) -> Iterator[tuple[Tensor, bool]]:
    """Each leaf that `node` leads to, and whether the running backward adds to its `.grad`."""
    seen, waiting = {node}, [node]
    while waiting:
        node = waiting.pop()
        if isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
            yield node.variable, will_run(node) is True
        later = {following for following, _ in node.next_functions if following} - seen
        seen |= later
        waiting += later


def will_run(node: Node) -> bool | None:
    """In the running backward. None for a leaf whose gradient `torch.autograd.grad` returns."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:
        return None


def first_order(
    name: str, gradients: Callable[[], Sequence[Tensor | None]], sources: Iterable[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """For a backward that builds a graph: `gradients`, which depend on `sources` but not in it.

    `once_differentiable` guards only the path through the incoming gradient, so it lets a penalty
    on the gradient of `y.sum()` pass as a constant.
    """
    with torch.no_grad():
        grads = gradients()
    return _Refusal.apply(name, grads, *sources)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str, grads: Sequence[Tensor | None], *_: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        ctx.block = name
        return tuple(grads)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            f"cannot differentiate twice through {ctx.block}, which has no second derivative; "
            "detach its gradients, or use plain PyTorch layers for this loss"
        )
