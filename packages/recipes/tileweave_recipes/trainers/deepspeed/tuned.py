"""Writes a fine-tuned model, or its adapter, as a Hugging Face folder, whatever its layout."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer
from deepspeed.runtime.zero import GatheredParameters
from torch import Tensor

from tileweave_recipes.config import Config
from tileweave_recipes.trainers.huggingface.original import Original
from tileweave_recipes.trainers.huggingface.own_class import attach_code
from tileweave_recipes.trainers.huggingface.weights import copy_tokenizer


def save_tuned(
    config: Config, model: Any, keys: Sequence[str], original: Original | None, folder: Path
) -> None:
    """Every rank calls it. `keys` are the state dict's, from before AutoEP replaced any layer.

    The first rank has the `original`, unless the model is an adapter's.
    """
    tensors = model.state_dict(keep_vars=True)
    layers = {f"{name}.": m for name, m in model.named_modules() if isinstance(m, AutoEPMoELayer)}
    state, is_writer = {}, dist.get_rank() == 0
    for key in keys:
        if prefix := next((prefix for prefix in layers if key.startswith(prefix)), None):
            whole = _from_autoep(layers[prefix], key.removeprefix(prefix))
        else:
            whole = _whole(tensors[key])
        if is_writer:
            state[key] = whole.cpu()
    if is_writer:
        first_keys: dict[int, str] = {}
        for key in filter(state.__contains__, tensors):  # Tied weights are written once.
            state[key] = state[first_keys.setdefault(id(tensors[key]), key)]
        if original:
            original.write(model, state, folder, config.train.dtype)
        else:
            model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        attach_code(folder)
        copy_tokenizer(config, folder)


def _whole(tensor: Tensor) -> Tensor:
    if not hasattr(tensor, "ds_id"):
        return tensor.detach()
    with GatheredParameters([tensor]):
        return tensor.detach().clone()


def _from_autoep(layer: AutoEPMoELayer, key: str) -> Tensor:
    owner, _, name = key.partition(".")
    if owner.startswith("shared_expert"):
        shared = layer.shared_experts_gate if owner.endswith("gate") else layer.shared_experts
        return _whole(shared.get_parameter(name))
    if key.endswith("e_score_correction_bias"):
        return _whole(layer.router.e_score_correction_bias)
    if owner != "experts":
        return _whole(layer.router.gate.get_parameter(name))
    parts = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}[name]
    local = torch.cat([_whole(getattr(layer.experts, part)) for part in parts], dim=1)
    if layer.ep_size == 1:
        return local
    stacked = local.new_empty(layer.num_experts, *local.shape[1:])
    dist.all_gather_into_tensor(stacked, local, group=layer.ep_group)
    return stacked
