"""A Hugging Face MoE model, by hub name or folder."""

import re
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import tileweave_transformers
from tileweave_recipes.config import Config
from tileweave_recipes.trainers.deepspeed import EXPORT, settings_of, uses_autoep
from tileweave_recipes.trainers.huggingface.families import read_config
from tileweave_transformers.experts import is_experts


def check_autoep(name: str, ep: int) -> None:
    from deepspeed.module_inject.auto_ep_presets.registry import preset_name_for_hf_model_type

    family = read_config(name).model_type
    if preset_name_for_hf_model_type(family) is None:
        raise ValueError(
            f"layout.ep={ep} with model.pretrained runs on AutoEP, which has no preset for "
            f"{family} models; set layout.ep=1 framework.autoep=false, and scale with layout.dp"
        )


@cache
def trained_share(
    name: str, trainable: str | None, lora_rank: int, lora_layers: str | None
) -> float:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            read_config(name), trust_remote_code=False
        )
        num_pretrained = model.num_parameters()
        if lora_rank:
            model = _lora().add_lora(model, lora_rank, layers=lora_layers)
    if trainable is not None:
        _freeze(model, trainable)
    return model.num_parameters(only_trainable=True) / num_pretrained


def _lora() -> Any:
    """Only LoRA needs PEFT."""
    return import_module("tileweave_recipes.trainers.huggingface.lora")


def _freeze(model: nn.Module, trainable: str) -> None:
    try:
        pattern = re.compile(trainable)
    except re.error as error:
        raise ValueError(
            f"framework.trainable={trainable} is not a regular expression: {error}"
        ) from error
    weights = dict(model.named_parameters())
    if not any(map(pattern.search, weights)):
        raise ValueError(
            f"framework.trainable={trainable} matches no weight; names look like {[*weights][1]}"
        )
    for name, weight in weights.items():
        if not pattern.search(name):
            weight.requires_grad_(False)


def load(config: Config, saved: Path | None) -> nn.Module:
    """`saved` is a checkpoint, whose adapter takes the place of a new one."""
    settings = settings_of(config)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        config.model.pretrained, dtype=getattr(torch, config.train.dtype), trust_remote_code=False
    )
    if settings.trainable is not None:
        _freeze(model, settings.trainable)
    if config.train.recompute:
        model.activation_checkpointing_enable({"use_reentrant": False})
    if not (config.kernels.stock or uses_autoep(config)):
        tileweave_transformers.apply(model, backend=config.kernels.backend, fp8=config.kernels.fp8)
    if not settings.lora_rank:
        return model
    if saved:
        return _lora().with_saved_lora(model, saved / EXPORT)
    return _lora().add_lora(model, settings.lora_rank, settings.lora_alpha, settings.lora_layers)


def forward(config: Config, engine: nn.Module, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what `Decoder` does. The balancing loss is the model's own, where it has one."""
    num_experts = config.model.num_experts
    load = torch.zeros(config.model.num_layers, num_experts + 1, device=tokens.device)

    def count(layer: int, is_router: bool, module: nn.Module, inputs: Any, outputs: Any) -> None:
        ids = (outputs if is_router else inputs)[1].flatten()
        load[layer].index_add_(0, ids, torch.ones_like(ids, dtype=load.dtype))

    with ExitStack() as hooks:
        for name, module in engine.named_modules():
            is_autoep = getattr(module, "_is_autoep_layer", False)
            if (is_autoep or is_experts(module)) and (index := re.search(r"\.(\d+)\.", name)):
                hook = partial(count, int(index[1]), is_autoep)
                watched = module.router if is_autoep else module
                hooks.enter_context(watched.register_forward_hook(hook))
        balances = config.model.aux_loss_weight > 0
        output = engine(input_ids=tokens, use_cache=False, output_router_logits=balances)
    balancing_loss = getattr(output, "aux_loss", None)
    if not isinstance(balancing_loss, Tensor):
        balancing_loss = load.new_zeros(())
    return output.logits, balancing_loss, load[:, :num_experts]
