"""Moves weights between a framework's fused matrices and a transformers model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tileweave_recipes.config import BYTES, Config
from tileweave_recipes.trainers.huggingface import own_class
from tileweave_recipes.trainers.huggingface.families import family_of, settings_for
from tileweave_recipes.trainers.huggingface.original import Original
from tileweave_recipes.trainers.huggingface.source import load_model, read_config

_OWN_NAMES = {
    "granitemoe": {".mlp.gate.": ".block_sparse_moe.router.", ".mlp.": ".block_sparse_moe."},
    "qwen2_moe": {".shared_experts.": ".shared_expert."},
}
# Qwen2-MoE weighs its shared expert by a sigmoid of this. With zeros, that is one half.
_GATE, _HALVED = "shared_expert_gate.weight", "shared_expert.down_proj.weight"

_IN_FP32 = ("correction_bias", "_hc.fn", "_hc.base", "_hc.scale")

UNUSED = "unused.safetensors"  # What a pretrained model's files hold beside its weights.


class Fused(NamedTuple):
    """A tensor's rows: those of the named weights, a part of each for one group after another."""

    names: list[str]  # As DeepSeek-V3's class has them.
    num_groups: int = 1

    @classmethod
    def of(cls, pattern: str, layer: int | str | None, num_groups: int = 1) -> "Fused":
        """`pattern` is like `mlp.{gate,up}_proj.weight`."""
        start, _, rest = pattern.partition("{")
        options, _, end = rest.partition("}")
        prefix = "" if layer is None else f"model.layers.{layer}."
        return cls([prefix + start + option + end for option in options.split(",")], num_groups)

    def names_in(self, family: str) -> list[str]:
        names = self.names
        for common, own in _OWN_NAMES.get(family, {}).items():
            names = [name.replace(common, own) for name in names]
        return names


def save(config: Config, weights: Iterable[tuple[Fused, Tensor]], target: Path, **mhc: Any) -> None:
    """`mhc` are the settings of our own class in which the framework's mHC differs."""
    dtype, pretrained = getattr(torch, config.train.dtype), config.model.pretrained
    if pretrained:
        settings = read_config(pretrained)
    else:
        family = family_of(config.model)
        rest = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), None)
        if family == own_class.MODEL_TYPE:
            own_class.register()
            rest |= mhc
        settings = transformers.AutoConfig.for_model(
            family,
            max_position_embeddings=config.train.seq_length,
            **settings_for(config.model, family) | rest,
        )
    kind = (
        "AutoModelForPreTraining" if settings.model_type == "mistral4" else "AutoModelForCausalLM"
    )
    with torch.device("meta"):
        model = getattr(transformers, kind).from_config(
            settings, dtype=dtype, trust_remote_code=False
        )
    empty = model.state_dict()
    state = {
        name: torch.zeros(like.shape, dtype=dtype)
        for name, like in empty.items()
        if name.endswith(_GATE) or not like.numel()
    }
    for fused, tensor in weights:
        names, groups = fused.names_in(settings.model_type), fused.num_groups
        sizes = [len(empty[name]) // groups for name in names]
        for name, part in zip(
            names, tensor.unflatten(0, (groups, -1)).split(sizes, 1), strict=True
        ):
            part = part * 2 if name.endswith(_HALVED) else part
            wanted = torch.float32 if name.endswith(_IN_FP32) else dtype
            state[name] = part.reshape(empty[name].shape).to(wanted)
    if config.model.tie_embeddings:
        state["lm_head.weight"] = state["model.embed_tokens.weight"]
    if missing := empty.keys() - state.keys():
        raise ValueError(f"it has no weights for {min(missing)}")
    state = revert_weight_conversion(model, state)
    if pretrained and (unused := Path(pretrained, UNUSED)).exists():
        state |= load_file(unused)
    model.save_pretrained(target, state_dict=state, save_original_format=False)


class Keeper(NamedTuple):
    """What an export needs beside the trained weights. It holds none of those."""

    config: transformers.PreTrainedConfig
    generation_config: transformers.GenerationConfig
    unused: dict[str, Tensor]

    def __call__(self, folder: Path) -> None:
        self.config.to_json_file(folder / "config.json")
        self.generation_config.to_json_file(folder / "generation_config.json")
        if self.unused:
            save_file({key: tensor.clone() for key, tensor in self.unused.items()}, folder / UNUSED)


class Source:
    """The weights of `model.pretrained`, in host memory."""

    def __init__(self, config: Config) -> None:
        name = str(config.model.pretrained)
        if (original := Original(name)).is_quantised:  # NF4 may leave no mark in the config.
            raise ValueError(
                f"model.pretrained={name} needs framework=deepspeed, as its weights are quantised"
            )
        model = load_model(name, config.train.dtype)
        self._family, self._state = model.config.model_type, model.state_dict()
        self._configs = model.config, model.generation_config
        self._unused = original.unused(model)
        if any(weight.any() for key, weight in self._state.items() if key.endswith(_GATE)):
            raise ValueError(
                f"model.pretrained={name} needs framework=deepspeed, as it gates its shared expert"
            )

    def keeper(self) -> Keeper:
        return Keeper(*self._configs, self._unused)

    def __getitem__(self, fused: Fused) -> Tensor:
        parts = [
            self._state[name] / 2 if name.endswith(_HALVED) else self._state[name]
            for name in fused.names_in(self._family)
        ]
        if len(parts) == 1:
            return parts[0]
        return torch.cat([p.unflatten(0, (fused.num_groups, -1)) for p in parts], 1).flatten(0, 1)


def copy_tokenizer(config: Config, folder: Path) -> None:
    if config.data.tokenizer != BYTES:
        transformers.AutoTokenizer.from_pretrained(
            config.data.tokenizer, trust_remote_code=False
        ).save_pretrained(folder)
