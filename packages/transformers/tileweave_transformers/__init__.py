"""MegaMoe and MegaMhc in Hugging Face models.

Importing this registers the "tileweave" implementations of the experts and of their parallelism.
"""

import os
from inspect import signature
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils.versions import require_version

from tileweave_adapters.options import MoeKeywords
from tileweave_adapters.report import Report

require_version(
    "transformers>=5.27", "tileweave_transformers needs it: pip install -U transformers"
)

from tileweave_transformers import (  # noqa: E402, F401  Some only register what they define.
    deepseek_v4,
    experts,
    glm5_next,
    hooks,
    hy_v4,
    hyper_connections,
    llama4,
    offload,
    parallel,
)
from tileweave_transformers.packed import loading, quantizer  # noqa: E402
from tileweave_transformers.packed.conversion import Conversion  # noqa: E402

__all__ = ["apply", "from_pretrained"]

_REFUSED_KEYWORDS = {
    "trust_remote_code": "Tileweave runs no code from a checkpoint",
    "quantization_config": "quantize='nf4' takes its place",
    "gguf_file": "Tileweave reads safetensors",
    "state_dict": "the weights come from the named model's files",
    "output_loading_info": "a missing weight raises",
    "ignore_mismatched_sizes": "a weight of another shape raises",
}


def apply[Model: nn.Module](
    model: Model,
    *,
    backend: str = "auto",
    transport: str = "auto",
    capacity: int | None = None,
    timeout: float | None = None,
    fp8: str | None = None,
    offload_experts: bool = False,
) -> Model:
    """Switches the model's experts and hyper-connections to Tileweave in place.

    Parameters and state-dict keys stay as they are, but for quantised experts, which become
    `Packed`. If anything is refused, nothing is changed. `transport`, `capacity` and `timeout` are
    for `ep_implementation="tileweave"`. With `offload_experts`, the experts stay in host memory and
    run there.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a loaded transformers model")
    keywords = MoeKeywords(backend, transport, capacity, timeout, fp8=fp8)
    owner = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    conversion = Conversion(model if owner is None else owner)
    new: dict[Any, Any] = conversion.replacements
    modules = {name: new.get(module, module) for name, module in model.named_modules()}
    settings = {
        module: experts.settings_for(module, name or "model", keywords)
        for name, module in modules.items()
        if experts.is_experts(module) or llama4.is_experts(module)
    }
    if owner is None or not settings:
        raise ValueError(
            f"model={type(model).__name__} is not a transformers model with experts that use "
            "transformers' experts interface, so there is nothing that MegaMoe could run. "
            "For DeepSpeed's AutoEP use tileweave_deepspeed.replace_autoep."
        )

    conversion.commit()
    quantizer.attach(owner)
    owner.set_experts_implementation(experts.NAME)
    for module, found in settings.items():
        module._tileweave = found
        offload.set_offloaded(module, offload_experts)
        if experts.is_experts(module):
            # transformers skips models whose source it cannot read, such as a notebook's subclass.
            module.config._experts_implementation = experts.NAME
    report = Report("tileweave_transformers")
    hooks.convert_experts(model, report)
    hyper_connections.convert(model, backend, report)
    for module in model.modules():
        hooks.take_lora(module, module._modules.get("base_layer"))
    hooks.watch(model)
    report.log()
    return model


def from_pretrained(
    name: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    model_class: Any = AutoModelForCausalLM,
    **keywords: Any,
) -> Any:
    """Loads a model and applies Tileweave. Quantised experts stay packed, and frozen.

    `quantize="nf4"` packs 16-bit experts as they are read. `keywords` are `apply`'s and those of
    transformers' `from_pretrained`.
    """
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"name is a {type(name).__name__}; pass a hub name or a folder")
    if quantize not in (None, "nf4"):
        raise ValueError(f"quantize={quantize!r} is unknown; use 'nf4' or None")
    for key, reason in _REFUSED_KEYWORDS.items():
        if keywords.pop(key, None):
            raise ValueError(f"{key} is not taken, since {reason}; leave it out")
    if not keywords.get("weights_only", True):
        raise ValueError("weights_only=False could run code from a checkpoint; leave it out")
    ours = {key: keywords.pop(key) for key in signature(apply).parameters if key in keywords}
    MoeKeywords(**{key: value for key, value in ours.items() if key != "offload_experts"})
    device = keywords.pop("device_map", None) if ours.get("offload_experts") else None
    device = offload.one_device(device)
    try:
        model = loading.load(os.fspath(name), quantize, model_class, keywords)
    except ValueError as error:
        raise ValueError(f"{name} cannot be loaded: {error}") from error
    apply(model, **ours)
    return model if device is None else model.to(device)
