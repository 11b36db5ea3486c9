"""PEFT's LoRA on a pretrained model's experts."""

import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import Tensor, nn

from tileweave import Packed
from tileweave_recipes.config import Config
from tileweave_recipes.trainers.huggingface.original import Original
from tileweave_recipes.trainers.huggingface.sizes import has_stacked_experts
from tileweave_recipes.trainers.huggingface.source import load_model, matching_names, text_modules
from tileweave_transformers import experts

_ADAPTER = "adapter"


def add_lora(model: Any, rank: int, alpha: float | None = None, layers: str | None = None) -> Any:
    """`layers` is a regular expression for the linear layers that get it too."""
    modules = text_modules(model)
    stacks = {
        f"{name}.{weight}"
        for name, module in modules.items()
        if has_stacked_experts(module)
        for weight in experts.weight_names(module)
    }
    endings = {".".join(stack.split(".")[-2:]) for stack in stacks}
    if stacks == {name for name, _ in model.named_parameters() if name.endswith((*endings,))}:
        stacks = endings
    if not stacks:
        raise ValueError(f"{type(model).__name__} has no stacked experts to add LoRA to")
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    chosen = []
    if layers is not None:
        chosen = matching_names("framework.lora_layers", layers, linear, "linear layer", 0)
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    if tied := [name for name in chosen if uses[modules[name].weight] > 1]:
        raise ValueError(
            f"framework.lora_layers={layers} matches {tied[0]}, which shares its weight with the "
            "embedding, so its LoRA could not be merged; leave it out"
        )
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha or rank,  # type: ignore[arg-type]
        target_modules=chosen,
        target_parameters=sorted(stacks),
    )
    return peft.get_peft_model(model, settings)


def with_saved_lora(model: Any, folder: Path) -> Any:
    return peft.PeftModel.from_pretrained(model, folder)


def export_merged(config: Config, text_only: bool, folder: Path, target: Path) -> None:
    """`folder` has the adapter. Packed experts are expanded and merged a layer at a time."""
    name, dtype = str(config.model.pretrained), config.train.dtype
    model = with_saved_lora(load_model(name, dtype, text_only, config.model.quantize), folder)
    wrappers = {}
    for module in model.modules():
        if isinstance(module, ParamWrapper) and isinstance(module.get_param(), Packed):
            wrappers[module.get_param()] = module
        elif isinstance(module, LoraLayer):
            module.merge()
    model, original = model.unload(), Original(name)
    if wrappers:
        state = model.state_dict(keep_vars=True)
        original.write_by_layer(model, state, target, dtype, lambda w: _merged(w, wrappers.get(w)))
    else:
        original.write(model, model.state_dict(), target, dtype)
    (target / _ADAPTER).mkdir()  # Beside the weights, transformers would add it a second time.
    for file in folder.glob("adapter_*"):
        shutil.copyfile(file, target / _ADAPTER / file.name)


@torch.no_grad()
def _merged(weight: Tensor, wrapper: Any) -> Tensor:
    if wrapper is None:  # A tower's experts may be packed too.
        return weight.dequantize() if isinstance(weight, Packed) else weight.detach()
    left, right, scale = wrapper.get_delta_factors(*wrapper.active_adapters)
    merged = torch.empty(weight.shape, dtype=weight.dtype)
    for expert, matrix in enumerate(merged):
        factors = left[expert].float(), right[expert].float()
        matrix.copy_(weight[expert].float().addmm_(*factors, alpha=scale))
    return merged
