"""What both blocks check, and how they live with PyTorch's tracers, modes and hooks."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import _disable_current_modes

ACTIVATION_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN = frozenset({Tensor, Parameter, type(None)})
_NOTHING = nullcontext()


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int):
            raise TypeError(f"{name}={count!r} must be an integer")
        if count < 1:
            raise ValueError(f"{name}={count} must be at least 1")


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether a pass must be one `torch.library` operator, and not the calls inside it.

    Selective checkpointing would keep those calls' results, which the pass goes on to write to.
    The operators cost host time, and their first call imports torch's compiler, and Triton with it.
    """
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return not _PLAIN.issuperset(map(type, tensors))


def no_grad() -> AbstractContextManager[Any]:
    """As torch's, which costs host time also where gradients are off already."""
    return torch.no_grad() if torch.is_grad_enabled() else _NOTHING


def unwatched() -> AbstractContextManager[Any]:
    """Hides a pass that cannot be an operator from dispatch modes, for the same reason."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else _NOTHING


def refuse_transforms(name: str) -> None:
    if torch.compiler.is_compiling():
        return
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            f"{name} cannot run under torch.func's grad, vmap or jvp; use torch.autograd.grad, "
            "and fold a batch into the tokens"
        )
    if torch.jit.is_tracing():
        raise RuntimeError(
            f"torch.jit.trace cannot record {name}; use torch.export or torch.compile"
        )


def dense[T: (Tensor, Tensor | None)](tensor: T, name: str) -> T:
    """`tensor` as kernels read it. A saved-tensor hook may hand one back with any strides."""
    if tensor is None:
        return tensor
    if type(tensor) in _PLAIN and not tensor.untyped_storage().nbytes():
        check_memory(tensor, name)
    return tensor.contiguous()


def check_memory(tensor: Tensor, name: str) -> None:
    """FSDP and Megatron free a tensor's storage between two uses. A kernel would fault on it."""
    if type(tensor) in _PLAIN and not tensor.untyped_storage().nbytes() and tensor.numel():
        raise RuntimeError(
            f"the storage of {name} has been freed; restore it before each pass that reads it"
        )


def first_order(
    name: str, grads: Sequence[Tensor | None], sources: Iterable[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """`grads`, which were computed from `sources` under `no_grad`, as a backward returns them.

    `once_differentiable` guards only the path through the incoming gradient, so it lets a penalty
    on the gradient of `y.sum()` pass as a constant.
    """
    if not torch.is_grad_enabled():
        return tuple(grads)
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
