"""MegaMoe and MegaMhc in Hugging Face models.

Importing this registers the "tileweave" implementations of the experts and of their parallelism.
"""

from importlib import import_module
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils.versions import require_version

from tileweave_adapters.options import MoeKeywords
from tileweave_adapters.report import Report, announce

require_version(
    "transformers>=5.27", "tileweave_transformers needs it: pip install -U transformers"
)

from tileweave_transformers import (  # noqa: E402, F401  Some only register what they define.
    deepseek_v4,
    experts,
    glm5_next,
    hy_v4,
    hyper_connections,
    llama4,
    parallel,
)

__all__ = ["apply"]


def apply[Model: nn.Module](
    model: Model,
    *,
    backend: str = "auto",
    transport: str = "auto",
    capacity: int | None = None,
    timeout: float | None = None,
    fp8: str | None = None,
) -> Model:
    """Switches the model's experts and hyper-connections to Tileweave in place.

    Parameters and state-dict keys stay as they are. If anything is refused, nothing is changed.
    `transport`, `capacity` and `timeout` are for `ep_implementation="tileweave"`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a loaded transformers model")
    keywords = MoeKeywords(backend, transport, capacity, timeout, fp8=fp8)
    settings = {
        module: experts.settings_for(module, name or "model", keywords)
        for name, module in model.named_modules()
        if experts.is_experts(module) or llama4.is_experts(module)
    }
    owner = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    if owner is None or not settings:
        raise ValueError(
            f"model={type(model).__name__} is not a transformers model with experts that use "
            "transformers' experts interface, so there is nothing that MegaMoe could run. "
            "For DeepSpeed's AutoEP use tileweave_deepspeed.replace_autoep."
        )

    owner.set_experts_implementation(experts.NAME)
    report = Report("tileweave_transformers")
    for name, module in model.named_modules():
        kind = type(module).__name__
        if module in settings:
            module._tileweave = settings[module]
        elif kind.endswith("Experts") and not name.endswith("shared_experts"):  # Those are dense.
            report.leave(name, f"{kind} does not use transformers' experts interface")
        if experts.is_experts(module):
            # transformers skips models whose source it cannot read, such as a notebook's subclass.
            module.config._experts_implementation = experts.NAME
            if reason := experts.why_stock(module):
                report.leave(name, reason)
            else:
                report.swapped["experts"] += 1
    llama4.convert(model, report)
    hyper_connections.convert(model, backend, report)
    for module in model.modules():
        _take_lora(module, "base_layer", module._modules.get("base_layer"))
    report.log()
    return model


def _take_lora(wrapper: nn.Module, name: str, inner: Any) -> None:
    """Turns PEFT's wrapper of a weight of our experts into `lora.ParamWrapper`."""
    kind = type(wrapper)
    if name != "base_layer" or kind.__name__ != "ParamWrapper":
        return
    while type(inner).__name__ == "ParamWrapper":
        inner = inner.base_layer
    is_chosen = experts.is_experts(inner) and inner.config._experts_implementation == experts.NAME
    if not (is_chosen or isinstance(inner, llama4.Llama4TextExperts)):
        return
    lora = import_module("tileweave_transformers.lora")
    if kind is lora.stock.ParamWrapper and {"_activate_lora", "get_delta_factors"} <= {*dir(kind)}:
        wrapper.__class__ = lora.ParamWrapper
    elif kind is not lora.ParamWrapper:
        announce(f"{kind.__module__}.ParamWrapper is not PEFT 0.22's", lora.MERGED)


# For the wrappers that PEFT makes after `apply`.
nn.modules.module.register_module_module_registration_hook(_take_lora)
