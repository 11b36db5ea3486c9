"""PEFT's LoRA on a pretrained model's experts."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import peft
from torch import nn

from tileweave_recipes.trainers.huggingface.original import Original
from tileweave_recipes.trainers.huggingface.sizes import has_stacked_experts
from tileweave_recipes.trainers.huggingface.source import text_modules
from tileweave_transformers import experts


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
    try:
        chosen = [] if layers is None else [*filter(re.compile(layers).search, linear)]
    except re.error as error:
        raise ValueError(
            f"framework.lora_layers={layers} is not a regular expression: {error}"
        ) from error
    if layers is not None and not chosen:
        raise ValueError(
            f"framework.lora_layers={layers} matches no linear layer; names look like {linear[0]}"
        )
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


def export_merged(model: Any, name: str, dtype: str, folder: Path, target: Path) -> None:
    merged = with_saved_lora(model, folder).merge_and_unload()
    Original(name).write(merged, merged.state_dict(), target, dtype)
