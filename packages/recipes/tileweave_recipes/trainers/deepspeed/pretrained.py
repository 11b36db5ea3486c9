"""A Hugging Face MoE model, by hub name or folder."""

import re
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import tileweave_transformers
from tileweave_recipes.config import Config
from tileweave_recipes.machine.files import find_broken_json
from tileweave_recipes.trainers.deepspeed import settings_of, uses_autoep
from tileweave_transformers.experts import is_experts

# Each `ModelConfig` field, and the names that model families give it.
_FIELDS = {
    "vocab_size": ("vocab_size",),
    "tie_embeddings": ("tie_word_embeddings",),
    "num_layers": ("num_hidden_layers",),
    "hidden_size": ("hidden_size",),
    "num_heads": ("num_attention_heads",),
    "num_kv_heads": ("num_key_value_heads", "num_attention_heads"),
    "head_dim": ("head_dim",),
    "num_dense_layers": ("first_k_dense_replace",),
    "dense_size": ("intermediate_size",),
    "num_experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "top_k": ("num_experts_per_tok",),
    "expert_size": ("moe_intermediate_size", "intermediate_size"),
    "num_streams": ("hc_mult",),
}


def _read_config(name: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(name).get_text_config()
    except (OSError, ValueError) as error:
        raise ValueError(
            f"model.pretrained={name} is not a Hugging Face model's name or folder: "
            f"{find_broken_json(Path(name)) or error}"
        ) from error


def describe(name: str) -> dict[str, object]:
    source = _read_config(name)
    fields = {}
    for field, names in _FIELDS.items():
        values = [getattr(source, name, None) for name in names]
        if found := [value for value in values if isinstance(value, int)]:
            fields[field] = found[0]
    if not fields.get("num_experts"):
        raise ValueError(f"model.pretrained={name} has no routed experts; name a MoE model")
    num_shared = getattr(source, "n_shared_experts", None) or 0
    return {
        "head_dim": fields["hidden_size"] // fields["num_heads"],
        "shared_expert_size": num_shared * fields["expert_size"],
        "mhc": "classic" if "num_streams" in fields else "none",
        **fields,
    }


def check_autoep(name: str, ep: int) -> None:
    from deepspeed.module_inject.auto_ep_presets.registry import preset_name_for_hf_model_type

    family = _read_config(name).model_type
    if preset_name_for_hf_model_type(family) is None:
        raise ValueError(
            f"layout.ep={ep} with model.pretrained runs on AutoEP, which has no preset for "
            f"{family} models; set layout.ep=1 framework.autoep=false, and scale with layout.dp"
        )


@cache
def trained_share(name: str, trainable: str) -> float:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(_read_config(name))
    _freeze(model, trainable)
    return model.num_parameters(only_trainable=True) / model.num_parameters()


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


def load(config: Config) -> nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        config.model.pretrained, dtype=getattr(torch, config.train.dtype)
    )
    if (trainable := settings_of(config).trainable) is not None:
        _freeze(model, trainable)
    if config.train.recompute:
        model.activation_checkpointing_enable({"use_reentrant": False})
    if not (config.kernels.stock or uses_autoep(config)):
        tileweave_transformers.apply(model, backend=config.kernels.backend)
    return model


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
