"""MegaMoe and MegaMhc in Hugging Face models.

Importing this registers the "tileweave" implementations of the experts and of their parallelism.
"""

from torch import nn
from transformers import PreTrainedModel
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
    for module, found in settings.items():
        module._tileweave = found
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
