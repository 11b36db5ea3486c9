"""Weights and optimizer state in Megatron's distributed format, loadable under any layout."""

from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.optimizer import ChainedOptimizer

from tileweave_recipes.trainers.pickles import only_known_classes

_METADATA = {
    "distrib_optim_sharding_type": "fully_reshardable",
    "chained_optim_avoid_prefix": True,
    "singleton_local_shards": False,
}


def start_adam_state(optimizer: ChainedOptimizer) -> None:
    """Megatron cannot save or load torch's Adam before it has state, made on its first step."""
    for part in optimizer.chained_optimizers:
        for group in part.param_groups:
            for shard in group["params"]:
                part.optimizer.state[shard] = {
                    "step": torch.zeros((), device=shard.device if group.get("fused") else "cpu"),
                    "exp_avg": torch.zeros_like(shard),
                    "exp_avg_sq": torch.zeros_like(shard),
                }


def separate_adam_steps(optimizer: ChainedOptimizer) -> None:
    """A load hands torch's Adam one step tensor for all parameters, and each would advance it."""
    for part in optimizer.chained_optimizers:
        for moments in part.optimizer.state.values():
            if "step" in moments:
                moments["step"] = moments["step"].clone()


def save(model: LanguageModule, optimizer: ChainedOptimizer, folder: Path) -> None:
    weights = model.sharded_state_dict(metadata=dict(_METADATA))
    state = {
        "model": weights,
        "optimizer": optimizer.sharded_state_dict(weights, metadata=_METADATA),
    }
    folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state, str(folder), content_metadata=dict(_METADATA))


@only_known_classes()
def load_weights(model: LanguageModule, folder: Path) -> None:
    wanted = {"model": model.sharded_state_dict(metadata=dict(_METADATA))}
    model.load_state_dict(dist_checkpointing.load(wanted, str(folder))["model"])


@only_known_classes()
def load(model: LanguageModule, optimizer: ChainedOptimizer, folder: Path) -> None:
    """Megatron gives experts an optimizer of their own only under expert parallelism, and its own
    load needs as many optimizers as were saved. So each takes its tensors by key, and only the step
    count and loss scale from the rest.
    """
    weights = model.sharded_state_dict(metadata=dict(_METADATA))
    parts = optimizer.chained_optimizers
    metadata = _METADATA | {"checkpoint_version": 3.1}
    states = [
        part.sharded_state_dict(weights, is_loading=True, metadata=metadata) for part in parts
    ]
    wanted = {
        "model": weights,
        "tensors": dict(enumerate(state["param_state"] for state in states)),
    }
    loaded = dist_checkpointing.load(wanted, str(folder))
    model.load_state_dict(loaded["model"])
    saved: dict[Any, Any] = loaded["optimizer"].get(0, loaded["optimizer"])
    for index, (part, state) in enumerate(zip(parts, states, strict=True)):
        state["param_state"] = loaded["tensors"][index]
        for group in state["optimizer"]["param_groups"]:
            group["step"] = saved["optimizer"]["param_groups"][0]["step"]
        if "grad_scaler" in saved:
            state["grad_scaler"] = saved["grad_scaler"]
        part.load_state_dict(state)
    separate_adam_steps(optimizer)
