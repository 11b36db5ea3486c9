"""MegaMoe and MegaMhc in Hugging Face models. Importing this registers the "tileweave" experts."""

from torch import nn
from transformers import PreTrainedModel
from transformers.utils.versions import require_version

from tileweave_adapters.options import MoeKeywords
from tileweave_adapters.report import Report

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
    MoeKeywords(backend)
    settings = {
        module: experts.settings_for(module, name or "model", backend)
        for name, module in model.named_modules()
        if experts.is_experts(module)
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
            # transformers skips models whose source it cannot read, such as a notebook's subclass.
            module.config._experts_implementation = experts.NAME
            if reason := experts.why_stock(module):
                report.leave(name, reason)
            else:
                report.swapped["experts"] += 1
        elif kind.endswith("Experts"):
            report.leave(name, f"{kind} does not use transformers' experts interface")
    deepseek_v4.convert(model, backend, report)
    report.log()
    return model
