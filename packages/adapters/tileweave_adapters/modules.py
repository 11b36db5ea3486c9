"""Tells a stock module from one that another library has wrapped, hooked or quantised.

A fused call reads a module's weights in place of calling it. That gives the same values only for a
plain module: a wrapper's `weight` can be a frozen copy, and a hook can load or change anything.
Wrappers come and go at any time, so the adapters ask in every forward.
"""

from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from tileweave import Packed

# These only gather weights, which the adapters also do, or note what runs.
_HARMLESS_HOOKS = (
    "deepspeed.",
    "megatron.core.distributed.distributed_data_parallel",
    "tileweave_transformers.",
    "torch.distributed._tools.",
    "torch.utils.module_tracker",
    "transformer_engine.pytorch.graph",
)
_CONSTANT_TYPES = (bool, int, float, str, NoneType, FunctionType, BuiltinFunctionType, partial)


def why_not_plain(
    name: str, module: nn.Module, kind: type, harmless: tuple[str, ...] = ()
) -> str | None:
    """Why calling `module` may do other than `kind.forward` on plain weights, or None."""
    if type(module) is not kind:
        return f"{name} is a {type(module).__name__}"
    if "forward" in module.__dict__:
        return f"{name} has a replaced forward"
    for weight in module._parameters.values():
        if weight is not None and (reason := why_quantised(f"a weight of {name}", weight)):
            return reason
    return why_hooked(name, module, harmless)


def why_hooked(name: str, module: nn.Module, harmless: tuple[str, ...] = ()) -> str | None:
    """`harmless` names more packages whose hooks do not count."""
    for hooks in (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
        nn.modules.module._global_forward_pre_hooks,
        nn.modules.module._global_forward_hooks,
        nn.modules.module._global_backward_pre_hooks,
        nn.modules.module._global_backward_hooks,
    ):
        for hook in hooks.values() if hooks else ():
            if not comes_from(hook, _HARMLESS_HOOKS + harmless):
                return f"{name} has a hook"
    return None


def comes_from(function: object, packages: str | tuple[str, ...]) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(packages)


def why_quantised(name: str, weight: Tensor) -> str | None:
    """torchao's and quanto's tensors report the float dtype that they stand for."""
    if isinstance(weight, DTensor):
        weight = weight._local_tensor
    if hasattr(type(weight), "__tensor_flatten__"):
        return f"{name} is quantised to {type(weight).__name__}"
    if not weight.is_floating_point() or weight.element_size() == 1:
        return f"{name} is quantised to {weight.dtype}"
    return None


def constants_of(module: nn.Module) -> dict[str, Any]:
    """The numbers, flags and functions that the module's forward may read, by name."""
    own = (kind for kind in type(module).__mro__[::-1] if kind not in nn.Module.__mro__)
    shared = {name: v for kind in own for name, v in vars(kind).items() if not callable(v)}
    return {
        name: value
        for name, value in (shared | vars(module)).items()
        if type(value) in _CONSTANT_TYPES
        and not name.startswith("__")
        and name not in ("training", "forward", "_is_full_backward_hook")
    }


def has_constants(module: Any, constants: dict[str, Any]) -> bool:
    for name, known in constants.items():
        value = getattr(module, name, None)
        if type(value) is not type(known) or value != known:
            return False
    return True


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """The function that a call of the module ends in."""
    slot = _forward_slot(module)
    if slot not in module.__dict__:
        return type(module).forward
    forward = module.__dict__[slot]
    return forward.__func__ if isinstance(forward, MethodType) else forward


def _forward_slot(module: nn.Module) -> str:
    """accelerate's hooks replace `forward`, and call the bound method that they found there."""
    return "_old_forward" if "_old_forward" in module.__dict__ else "forward"


def swap_class(name: str, module: nn.Module, stock: type, ours: type[nn.Module]) -> str | None:
    """Makes a `stock` module one of its subclass `ours`, or says why our forward would not run."""
    kind = type(module)
    *mixins, base = kind.__bases__ if isinstance(module, FSDPModule) else (kind,)
    if base not in (stock, ours):
        return f"{name} is a {kind.__name__}"
    if forward_of(module) is not kind.forward:
        return f"{name} has a replaced forward"
    if mixins:  # FSDP gives each module a class of its own making.
        ours = type(kind.__name__, (*mixins, ours), {"__deepcopy__": vars(kind)["__deepcopy__"]})
    module.__class__ = ours
    if (slot := _forward_slot(module)) in vars(module):
        setattr(module, slot, MethodType(ours.forward, module))
    return None


def in_order_of_use(*weights: Tensor) -> list[Tensor]:
    """The weights, such that their gradients arrive last first, as those of separate ops do.

    ZeRO 2 fills its buckets in order of arrival, and a rank with a hook of its own runs the
    separate ops. ZeRO 3 could not free a weight that a view holds on to.
    """
    return [w if hasattr(w, "ds_id") or isinstance(w, Packed) else w.view_as(w) for w in weights]
