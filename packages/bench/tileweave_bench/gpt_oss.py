"""A checkpoint with gpt-oss-20b's shapes and layout, and random values."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GptOssConfig, GptOssForCausalLM

from tileweave_bench.moe.packed_problems import PUBLISHED, random_stack

_SIZES = {"num_local_experts": 32}
"""The config's defaults are those of gpt-oss-120b, which also has more layers."""
_FIRST, _DTYPE = "model.layers.0.", torch.bfloat16


def write_checkpoint(folder: Path, num_layers: int) -> None:
    """Every layer has the same values, since drawing them takes longer than writing them."""
    with torch.device("meta"):
        empty = GptOssForCausalLM(GptOssConfig(num_hidden_layers=1, **_SIZES)).state_dict()
    config = GptOssConfig(num_hidden_layers=num_layers, dtype=_DTYPE, **_SIZES)
    config.architectures = [GptOssForCausalLM.__name__]
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    torch.manual_seed(0)
    places: dict[str, str] = {}

    def write(number: int, tensors: dict[str, Tensor]) -> None:
        file = f"model-{number:05d}-of-{num_layers:05d}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        places.update(dict.fromkeys(tensors, file))

    def drawn(in_layer: bool) -> dict[str, Tensor]:
        keys = [key for key in empty if key.startswith(_FIRST) == in_layer]
        return {k: t for key in keys for k, t in _random(key, empty[key].shape).items()}

    write(0, drawn(in_layer=False))
    layer = drawn(in_layer=True)
    for number in range(num_layers):
        write(number + 1, {k.replace(".0.", f".{number}."): t for k, t in layer.items()})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _random(key: str, shape: torch.Size) -> dict[str, Tensor]:
    """A token's embedding outweighs what the layers add to it, so that the routes stay spread."""
    if len(shape) == 3:
        experts, inputs, outputs = shape
        kind, host = PUBLISHED["mxfp4"], torch.device("cpu")
        stack = random_stack((experts, outputs, inputs), kind, _DTYPE, host, seed=outputs)
        return {f"{key}_blocks": stack.codes.unflatten(2, (-1, 16)), f"{key}_scales": stack.scales}
    if "norm" in key:
        return {key: torch.ones(shape, dtype=_DTYPE)}
    bound = 16 if "embed_tokens" in key else 0.02
    return {key: torch.empty(shape, dtype=_DTYPE).uniform_(-bound, bound)}
