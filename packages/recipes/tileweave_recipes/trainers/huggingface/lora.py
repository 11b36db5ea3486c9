"""PEFT's LoRA on a pretrained model's experts."""

import re
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import nn

from tileweave_transformers import experts, llama4


def add_lora(model: Any, rank: int, alpha: float | None = None, layers: str | None = None) -> Any:
    """`layers` is a regular expression for the linear layers that get it too."""
    modules = dict(model.named_modules())
    stacks = {
        f"{name.rpartition('.')[2]}.{weight}"
        for name, module in modules.items()
        if experts.is_experts(module) or llama4.is_experts(module)
        for weight in experts.weight_names(module)
    }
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


def export_merged(name: str, dtype: str, folder: Path, target: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=getattr(torch, dtype), trust_remote_code=False
    )
    with_saved_lora(model, folder).merge_and_unload().save_pretrained(target)
