"""The quantised checkpoints that can be read: which tensors make up a weight, and what it is.

A weight is known by the key that it would have in a 16-bit checkpoint.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave import Packed
from tileweave_transformers.packed import nf4

Settings = Mapping[str, Any]
"""A config's `quantization_config`."""
_METHODS = ("mxfp4", "fp8", "compressed-tensors", "bitsandbytes")
_NF4_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_INT4_PARTS = ("packed", "scale", "shape", "zero_point", "g_idx")
_FP4_BLOCK = (1, 32)
ACTIVATION_SCALES = ("activation_scale", "input_scale", "input_zero_point")
"""The endings of keys that are left out, since activations are never quantised."""


class Stored(NamedTuple):
    keys: Mapping[str, str]
    """Of its tensors, by role. Some roles are optional."""
    build: Callable[[Mapping[str, Tensor]], Packed]
    """A matrix becomes a stack of one."""


def settings_of(config: Any) -> Settings:
    """Empty for a model that is not quantised. Raises ValueError for what cannot be read."""
    owners = (config, config.get_text_config(decoder=True))
    settings: Any = next(filter(None, (getattr(c, "quantization_config", 0) for c in owners)), {})
    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
    if not isinstance(settings, Mapping):
        raise ValueError(f"its quantization_config is {settings!r}, not a table of settings")
    if settings and (found := [*dict.fromkeys(_unsupported(settings))]):
        raise ValueError(f"its quantization_config has {' and '.join(found)}")
    return settings


def _unsupported(settings: Settings) -> Iterator[str]:
    def only(table: Settings, key: str, *allowed: Any, default: Any = None) -> Iterator[str]:
        if (value := table.get(key, default)) not in allowed:
            yield f"{key}={value!r} (Tileweave reads {' or '.join(map(repr, allowed))})"

    yield from only(settings, "quant_method", *_METHODS)
    method = settings.get("quant_method")
    if method == "fp8" and not settings.get("weight_block_size", True):
        yield "no weight_block_size (Tileweave reads FP8 in blocks)"
    if method == "bitsandbytes":
        yield from only(settings, "load_in_8bit", False, default=False)
        yield from only(settings, "bnb_4bit_quant_type", "nf4", default="fp4")
    if method == "compressed-tensors":
        if settings.get("transform_config"):
            yield "a transform_config (Tileweave reads weights that are not rotated)"
        yield from only(settings.get("sparsity_config") or {}, "format", "dense", default="dense")
        for group in (settings.get("config_groups") or {"": {}}).values():
            weights, form = group.get("weights") or {}, group.get("format")
            yield from only(group if form else settings, "format", "pack-quantized")
            yield from only(weights, "num_bits", 4)
            yield from only(weights, "type", "int", default="int")
            yield from only(weights, "symmetric", True, default=True)
            yield from only(weights, "strategy", "group", "channel", default="group")
            yield from only(weights, "actorder", None, False, "weight", "static")


def find_weights(dtypes: Mapping[str, str], settings: Settings) -> dict[str, Stored]:
    """`dtypes` has every key of a checkpoint, with safetensors' name for its dtype."""
    method, found = settings.get("quant_method"), {}
    for key, dtype in dtypes.items():
        name, is_nf4, kind = key.partition(f".{nf4.STATE}")
        if is_nf4:  # bitsandbytes leaves no mark in the config when it quantises a parameter.
            keys = {part: f"{name}.{part}" for part in (*_NF4_PARTS, nf4.STATE + kind)}
            found[name] = Stored(keys | {"codes": name}, _nf4)
        elif method == "mxfp4" and key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            found[name] = Stored({"codes": key, "scales": f"{name}_scales"}, gpt_oss)
        elif method == "compressed-tensors" and key.endswith("weight_packed"):
            name = key.removesuffix("_packed")
            keys = {part: f"{name}_{part}" for part in _INT4_PARTS}
            found[name] = Stored(keys, partial(_int4, settings))
        elif method == "fp8":
            scales = f"{key}_scale_inv"
            is_codes = dtype in ("F8_E4M3", "I8") and not key.endswith(("scale", "scale_inv"))
            if is_codes and (short := key.removesuffix("weight") + "scale") in dtypes:
                scales = short  # DeepSeek-V4's name.
            if is_codes or scales in dtypes:
                build = partial(fp8, settings.get("weight_block_size"))
                found[key] = Stored({"codes": key, "scales": scales}, build)
    return found


def gpt_oss(parts: Mapping[str, Tensor]) -> Packed:
    stack: Any = Packed(parts["codes"], parts["scales"], "mxfp4").mT
    return stack


def fp8(block: Any, parts: Mapping[str, Tensor]) -> Packed:
    """Codes in int8 are DeepSeek-V4's FP4."""
    codes, scales = _as_stacks(parts["codes"], parts["scales"])
    if codes.dtype == torch.int8:
        return Packed(codes, scales, "mxfp4", block=_FP4_BLOCK)
    return Packed(codes, scales, "fp8", block=block)


def _int4(settings: Settings, parts: Mapping[str, Tensor]) -> Packed:
    if "g_idx" in parts:
        raise ValueError("it has a weight_g_idx, so its columns are in activation order")
    if "zero_point" in parts and parts["zero_point"].any():
        raise ValueError("it has a weight_zero_point, so it is asymmetric")
    codes, scales = _as_stacks(parts["packed"], parts["scale"])
    width = 8 * codes.shape[-1]
    if "shape" in parts and parts["shape"].tolist()[-2:] != [codes.shape[-2], width]:
        shapes = f"{parts['shape'].tolist()}, and its codes hold {[codes.shape[-2], width]}"
        raise ValueError(f"its weight_shape is {shapes}")
    groups = settings["config_groups"].values()
    sizes = [max(group["weights"].get("group_size") or 0, 0) or width for group in groups]
    size = next((size for size in sizes if -(-width // size) == scales.shape[-1]), sizes[0])
    return Packed(codes, scales, "int4", block=(1, size))


def _nf4(parts: Mapping[str, Tensor]) -> Packed:
    return nf4.from_bitsandbytes(parts["codes"], parts)


def _as_stacks(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return (codes[None], scales[None]) if codes.dim() == 2 else (codes, scales)
