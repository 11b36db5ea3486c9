"""DeepSeek-V4's weights between Megatron and a Hugging Face folder.

An export has the names of DeepSeek's published files. transformers reads those, and they have a
place for the prediction layers, which its class lacks.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from tileweave_recipes.config import Config, DeepSeekV4Config
from tileweave_recipes.trainers.huggingface import deepseek_v4, source
from tileweave_recipes.trainers.huggingface.original import Original, write_shards
from tileweave_recipes.trainers.huggingface.weights import UNUSED, Keeper
from tileweave_recipes.trainers.megatron.stored import StoredWeights

_ENDS = {
    "embedding.word_embeddings.weight": "embed.weight",
    "decoder.final_norm.weight": "norm.weight",
    "output_layer.weight": "head.weight",
}
# Within a layer. `{}` is `attn` or `ffn`.
_RENAMES = {
    r"^hyper_connection\.mapping_proj\.weight": "hc_{}_fn",
    r"^hyper_connection\.bias": "hc_{}_base",
    r"^hyper_connection\.alpha_\w+": "hc_{}_scale",
    r"^inner_layer\.\w+_layernorm": "{}_norm",
    r"^inner_layer\.(self_attention(\.core_attention)?|mlp)": "{}",
    r"linear_q_down_proj": "wq_a",
    r"linear_q_up_proj": "wq_b",
    r"linear_kv_proj": "wkv",
    r"linear_o_group_proj": "wo_a.weight",
    r"linear_proj": "wo_b",
    r"linear_w": "w",
    r"_layernorm": "_norm",
    r"router\.expert_bias": "gate.bias",
    r"router": "gate",
    r"experts\.experts": "experts.*",
    r"linear_fc1": "w1",  # With `w3` below it.
    r"linear_fc2": "w2",
}
_SCALES = ("alpha_pre", "alpha_post", "alpha_res")  # The three values of one published tensor.


def published_name(key: str) -> str:
    """Of a key in Megatron's checkpoint. `*` stands for an expert's number."""
    if key in _ENDS:
        return _ENDS[key]
    pattern = r"(?:decoder|mtp\.layers\.(\d+))\.(?:(?:mtp_model_layer\.)?layers\.(\d+)\.)?(.*)"
    [(depth, sublayer, name)] = re.findall(pattern, key)
    prefix = f"mtp.{depth}." if depth else ""
    if not sublayer:
        return prefix + name.replace("final_layernorm", "norm")
    layer, is_ffn = divmod(int(sublayer), 2)
    for ours, theirs in _RENAMES.items():
        name = re.sub(ours, theirs.format("ffn" if is_ffn else "attn"), name)
    return (prefix or f"layers.{layer}.") + name


def _halves(name: str) -> list[str]:
    """The published tensors whose rows make up one of Megatron's."""
    return [name, name.replace(".w1.", ".w3.")] if ".w1." in name else [name]


def export(config: Config, v4: DeepSeekV4Config, folder: Path, target: Path) -> None:
    """One layer at a time, each to a file of its own."""
    from transformers import GenerationConfig

    def layer_of(key: str) -> list[str]:
        return re.findall(r"^\w+\.\d+\.", published_name(key))

    dtype, pretrained = getattr(torch, config.train.dtype), config.model.pretrained
    stored = StoredWeights(folder)
    layers = [[*keys] for _, keys in groupby(sorted(stored.keys, key=layer_of), layer_of)]

    def shards() -> Iterator[dict[str, Tensor]]:
        for keys in layers:
            shard = dict(_published(stored.read(keys), dtype))
            if keys is layers[-1] and pretrained and (unused := Path(pretrained, UNUSED)).exists():
                shard |= load_file(unused)
            yield shard

    write_shards(shards(), len(layers), target)
    if pretrained:
        settings = source.read_config(pretrained)
        generation = source.read_generation_config(pretrained)
    else:
        settings = deepseek_v4.to_transformers(config.model, v4)
        generation = GenerationConfig.from_model_config(settings)
    settings.architectures, settings.dtype = ["DeepseekV4ForCausalLM"], dtype
    vars(settings).pop("auto_map", None)  # Its code was not used, and is not copied.
    settings.save_pretrained(target)
    generation.to_json_file(target / "generation_config.json")


def _published(state: dict[str, Tensor], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in state.items():
        name = published_name(key)
        if key.endswith(_SCALES):
            tensor = torch.cat([state[f"{key.rpartition('.')[0]}.{part}"] for part in _SCALES])
        other = torch.float32 if tensor.is_floating_point() else torch.int64
        tensor = tensor.to(dtype if name.endswith(".weight") else other)
        for expert, whole in enumerate(tensor if "*" in name else [tensor]):
            names = _halves(name.replace("*", str(expert)))
            yield from zip(names, (part.clone() for part in whole.chunk(len(names))), strict=True)


class V4Source:
    """The mapped files of `model.pretrained`, of which a rank reads only its own weights."""

    def __init__(self, config: Config) -> None:
        self._name = name = str(config.model.pretrained)
        rules = get_checkpoint_conversion_mapping(deepseek_v4.MODEL_TYPE)
        self._rules = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._tensors = Original(name).tensors
        self._stored_names = {self._loaded_name(key): key for key in self._tensors}
        self._configs = source.read_config(name), source.read_generation_config(name)
        self._num_experts = config.model.num_experts
        self._used: set[str] = set()

    def read(self, key: str, index: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
        """The tensor of a checkpoint's `key`, or that of the expert at `index` in it."""
        name = published_name(key)
        if "*" not in name:
            parts = [*map(self._find, _halves(name))]
        elif self._loaded_name(stack := _stack_name(name)) in self._stored_names:
            parts = [self._find(stack)[index]]
        else:
            parts = [self._find(each.replace("*", str(*index))) for each in _halves(name)]
        if key.endswith(_SCALES):
            parts = [parts[0][_SCALES.index(key.rpartition(".")[2])][None]]
        if any(part.shape != (shape[0] // len(parts), *shape[1:]) for part in parts):
            raise ValueError(
                f"model.pretrained={self._name} has {name} in a shape that does not fit its config"
            )
        if name.endswith("tid2eid"):
            self._check_table(name, parts[0])
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def keeper(self) -> Keeper:
        """Every rank calls it, once it has read its weights."""
        used: list[set[str]] = [set()] * dist.get_world_size()
        dist.all_gather_object(used, self._used)
        known = set().union(*used)
        unused = {key: t for key, t in self._tensors.items() if _any_expert(key) not in known}
        return Keeper(*self._configs, unused)

    def _check_table(self, name: str, table: Tensor) -> None:
        """Megatron would run a repeated expert once, where transformers runs it each time."""
        ids = table.sort().values
        if not (ids.diff().all() and ids.min() >= 0 and ids.max() < self._num_experts):
            raise ValueError(
                f"model.pretrained={self._name} must give each token different experts of its "
                f"{self._num_experts} in {name}; transformers leaves a new model's table at zero"
            )

    def _find(self, name: str) -> Tensor:
        if (key := self._stored_names.get(self._loaded_name(name))) is None:
            raise ValueError(f"model.pretrained={self._name} has no weights for {name}")
        self._used.add(_any_expert(key))
        return self._tensors[key]

    def _loaded_name(self, key: str) -> str:
        """Files have DeepSeek's names, transformers' or a mix. It loads them all under this one."""
        return rename_source_key(key.removeprefix("model."), self._rules, [])[0]


def _stack_name(name: str) -> str:
    return name.replace("*.w1.weight", "gate_up_proj").replace("*.w2.weight", "down_proj")


def _any_expert(key: str) -> str:
    return re.sub(r"experts\.\d+", "experts.*", key)
