"""MegaMoe and MegaMhc in Hugging Face models. Importing this registers the "tileweave" experts."""

from torch import nn
from transformers import PreTrainedModel
from transformers.utils.versions import require_version

require_version(
    "transformers>=5.27", "tileweave_transformers needs it: pip install -U transformers"
)

from tileweave_transformers import deepseek_v4, experts  # noqa: E402

__all__ = ["apply"]


def apply[Model: nn.Module](model: Model, *, backend: str = "auto") -> Model:
    """Switches the model's experts, and DeepSeek-V4's mHC blocks, to Tileweave in place.

    Parameters and state-dict keys stay as they are. If anything is refused, nothing is changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a loaded transformers model")
    limits = {
        module: experts.checked_limit(module, name or "model")
        for name, module in model.named_modules()
        if experts.is_experts(module)
    }
    owner = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    if owner is None or not limits:
        raise ValueError(
            f"model={type(model).__name__} is not a transformers model with experts that use "
            "transformers' experts interface, so there is nothing that MegaMoe could run. "
            "For DeepSpeed's AutoEP use tileweave_deepspeed.replace_autoep."
        )
    layers = deepseek_v4.find_layers(model)

    owner.set_experts_implementation(experts.NAME)
    for module, limit in limits.items():
        module._tileweave = experts.Settings(limit, backend)
        # transformers skips models whose source it cannot read, such as a notebook's subclass.
        module.config._experts_implementation = experts.NAME
    for layer in layers:
        deepseek_v4.convert(layer, backend)
    return model
