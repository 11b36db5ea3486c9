"""What a checkpoint says of its layout, and a `Decoder`'s whole weights from any layout's files.

DeepSpeed's own converter reads neither experts under tensor parallelism nor AutoEP under ZeRO 3.
"""

import math
import re
from collections import defaultdict
from contextlib import AbstractContextManager
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tileweave_recipes.config import Config, ModelConfig
from tileweave_recipes.machine.files import read_json, write_json
from tileweave_recipes.machine.shell import format_override
from tileweave_recipes.trainers.deepspeed import settings_of
from tileweave_recipes.trainers.pickles import describe_error, only_known_classes

TAG = "engine"
_SHARDING = "sharding.json"
_SHARDING_VERSION = 2  # Version 1 had no LoRA.
_NO_LORA = {"framework.lora_rank": 0, "framework.lora_alpha": None, "framework.lora_layers": None}

# What the MoE layer and AutoEP call a weight, and its name here.
_ROUTED_NAMES = {
    r"ffn\.routed\..*gate\.(wg\.)?weight": "router",
    r"ffn\.routed\..*correction_bias": "router_bias",
    r"ffn\.routed\..*deepspeed_experts\.(.*)\.weight": r"\1",
    r"ffn\.routed\.experts\.w2\.(\d+)": r"\1.down_proj",
    r"ffn\.routed\.experts\.w[13]\.(\d+)": r"\1.gate_up_proj",
}


def write_sharding(folder: Path, config: Config) -> None:
    write_json(folder / _SHARDING, _SHARDING_VERSION, _sharding(config))


def check_sharding(folder: Path, config: Config) -> None:
    """ZeRO's flat optimizer shards would load into another layout as the wrong weights."""
    saved, current = _read_sharding(folder), _sharding(config)
    if changes := [
        format_override(key, value) for key, value in saved.items() if current[key] != value
    ]:
        raise ValueError(
            f"{folder} holds optimizer state that DeepSpeed cannot reshard; "
            f"resume with {' '.join(changes)}"
        )


def only_deepspeed_classes() -> AbstractContextManager[None]:
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    return only_known_classes(DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address)


def plain_name(key: str) -> str:
    for pattern, name in _ROUTED_NAMES.items():
        key = re.sub(pattern, name, key)
    return key


def read_weights(folder: Path, model: ModelConfig) -> dict[str, Tensor]:
    """By `plain_name`. Those that need no joining stay on disk until they are used."""
    sharding, files = _read_sharding(folder), folder / TAG
    tp, states = sharding["layout.tp"], []
    if sharding["framework.zero_stage"] == 3:
        states.append(_read_partitions(files, sharding))
    else:
        num_moe_layers = model.num_layers - model.num_dense_layers
        for rank in range(tp):
            states.append(_load(files / (name := f"mp_rank_{rank:02d}_model_states.pt"))["module"])
            for layer, expert in product(range(num_moe_layers), range(model.num_experts)):
                states.append(_load(files / f"layer_{layer}_expert_{expert}_{name}"))
    shards = defaultdict(list)
    for state in states:
        for key in sorted(state):  # AutoEP's gate, w1, before its up, w3.
            shards[plain_name(key)].append(state[key])
    weights = {name: _join(name, parts, model, tp) for name, parts in shards.items()}
    if model.tie_embeddings:
        weights["head.weight"] = weights["embedding.weight"]
    return weights


def _join(name: str, parts: list[Tensor], model: ModelConfig, tp: int) -> Tensor:
    """Undoes `Linear.load_shard`."""
    if len(parts) == 1 or not re.search(r"_proj|(query|key_value|output)\.weight", name):
        return parts[0]
    if re.search("down_proj|output", name):
        return torch.cat(parts, 1)
    in_halves = "gate_up" in name or ("key_value" in name and not model.latent_attention)
    num_pieces = 2 if in_halves and tp > 1 else 1
    return torch.cat([part.unflatten(0, (num_pieces, -1)) for part in parts], 1).flatten(0, 1)


def _read_partitions(files: Path, sharding: dict[str, Any]) -> dict[str, Tensor]:
    """ZeRO 3 keeps an equal slice of each FP32 weight on each rank of the weight's group."""
    prefix, ep = "bf16_" * (sharding["train.dtype"] == "bfloat16"), sharding["layout.ep"]
    first = _load(files / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    ranks = [
        _load(files / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        for rank in range(ep * sharding["layout.dp"])
    ]
    state = {key: first["module"][key] for key in first["buffer_names"]}
    for group, shapes in enumerate(first["param_shapes"]):
        flat = [rank["optimizer_state_dict"]["fp32_flat_groups"][group].data for rank in ranks]
        start = 0
        for key, shape in shapes.items():
            is_experts, count = ".routed.experts." in key, math.prod(shape)
            step = ep if is_experts else 1
            size = math.ceil(count / (len(ranks) // step))
            slices = [values[start : start + size] for values in flat]
            whole = torch.cat([torch.cat(slices[i::step])[:count].view(shape) for i in range(step)])
            if not key.endswith(("_boundary.phi", "_boundary.alpha", "_boundary.bias")):
                whole = whole.to(getattr(torch, sharding["train.dtype"]))  # mHC's stay in FP32.
            state |= {f"{key}.{e}": w for e, w in enumerate(whole)} if is_experts else {key: whole}
            start += size
    return state


def _load(path: Path) -> Any:
    try:
        with only_deepspeed_classes():
            return torch.load(path, "cpu", mmap=True)
    except Exception as error:  # Unpickling raises anything.
        raise ValueError(f"{path} is missing or damaged ({describe_error(error)})") from error


def _read_sharding(folder: Path) -> dict[str, Any]:
    return _NO_LORA | read_json(folder / _SHARDING, _SHARDING_VERSION, dict, "a record of a layout")


def _sharding(config: Config) -> dict[str, Any]:
    settings = settings_of(config)
    return {
        **{f"layout.{key}": size for key, size in config.layout.sizes.items()},
        "train.dtype": config.train.dtype,
        "framework.zero_stage": settings.zero_stage,
        "framework.autoep": settings.autoep,
        "framework.trainable": settings.trainable,
        **{key: attrgetter(key)(config) for key in _NO_LORA},
    }
