"""Hooks that notice what other libraries do to a model, before or after `apply`."""

from importlib import import_module
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tileweave_adapters.modules import comes_from, forward_of, swap_class
from tileweave_adapters.report import Report, warn_once
from tileweave_transformers import experts, hyper_connections, llama4

_BYPASSED = "Tileweave's kernels run there only if that calls the forward that it replaced"
_LIGER = "Tileweave's kernels do not run there; pass liger_kernel_config={'swiglu': False}"


def convert_experts(model: nn.Module, report: Report) -> None:
    """For a model whose experts have their settings."""
    llama4.convert(model, report)
    for name, module in model.named_modules():
        kind, is_dense = type(module).__name__, name.endswith("shared_experts")
        if experts.is_experts(module):
            if reason := why_bypassed(module) or experts.why_stock(module):
                report.leave(name, reason)
            else:
                report.swapped["experts"] += 1
        elif kind.endswith("Experts") and not (is_dense or llama4.is_experts(module)):
            report.leave(name, f"{kind} does not use transformers' experts interface")


def watch(model: nn.Module) -> None:
    """Hooks the modules whose forward leads to the kernels."""
    for module in model.modules():
        holds_experts = any("_tileweave" in vars(part) for part in (module, *module.children()))
        is_ours = holds_experts or isinstance(module, hyper_connections.DecoderLayer)
        if is_ours and _before_forward not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_before_forward)


def why_bypassed(module: Any) -> str | None:
    forward, kind = forward_of(module), type(module).__name__
    if experts.is_experts(module):
        if (chosen := module.config._experts_implementation) != experts.NAME:
            return f"{kind} is set to {chosen!r}"
        is_stock = experts.calls_interface(module)
    else:
        is_stock = forward is type(module).forward
    if is_stock or comes_from(forward, "transformers.distributed."):  # That wraps ours.
        return None
    return f"{kind} has a forward from {getattr(forward, '__module__', 'another library')}"


def _before_forward(module: nn.Module, inputs: Any) -> None:
    if reason := why_bypassed(module):
        result = _LIGER if "liger_kernel" in reason else _BYPASSED
        warn_once(reason, "Tileweave's kernels do not run there" if "set to" in reason else result)


def take_lora(wrapper: nn.Module, inner: Any) -> None:
    """Turns PEFT's wrapper of a weight of our experts into `lora.ParamWrapper`."""
    kind = type(wrapper)
    if kind.__name__ != "ParamWrapper":
        return
    while type(inner).__name__ == "ParamWrapper":
        inner = inner.base_layer
    is_chosen = experts.is_experts(inner) and inner.config._experts_implementation == experts.NAME
    if not (is_chosen or isinstance(inner, llama4.Llama4TextExperts)):
        return
    lora = import_module("tileweave_transformers.lora")
    if not hasattr(kind, "get_delta_factors"):
        warn_once(f"{kind.__module__}.ParamWrapper is not PEFT 0.22's", lora.MERGED)
    elif reason := swap_class(
        "PEFT's wrapper", wrapper, lora.stock.ParamWrapper, lora.ParamWrapper
    ):
        warn_once(reason, lora.MERGED)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs whenever any module gets a child, so each case begins with a cheap test."""
    if child is None:
        return
    if name == "base_layer":
        take_lora(parent, child)
    old = parent._modules.get(name)
    if old is not None and _before_forward in old._forward_pre_hooks.values():
        if not any("_tileweave" in vars(module) for module in child.modules()):
            reason = f"{type(child).__name__} has taken the place of {type(old).__name__}"
            warn_once(reason, "what tileweave_transformers swapped there no longer runs")
    elif isinstance(parent, PreTrainedModel) and old is None:
        config = vars(parent).get("config")
        if getattr(config, "_experts_implementation", None) == experts.NAME:
            _convert_while_loading(child)


def _convert_while_loading(part: nn.Module) -> None:
    """For `experts_implementation="tileweave"`: Llama 4 ignores it, and a compiler cannot probe."""
    new: list[Any] = [m for m in part.modules() if "_tileweave" not in vars(m)]
    for module in new:
        is_chosen = (
            experts.is_experts(module) and module.config._experts_implementation == experts.NAME
        )
        if is_chosen or llama4.is_experts(module):
            module._tileweave = experts.settings_for(module, None)
    convert_experts(part, report := Report("tileweave_transformers"))
    watch(part)
    report.warn_of_left()


nn.modules.module.register_module_module_registration_hook(_on_registration)
