"""Matches a checkpoint's keys with a model's weights, and joins quantised experts into stacks."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as stock

from tileweave import Packed
from tileweave_transformers import experts, llama4
from tileweave_transformers.packed.checkpoint import Checkpoint

_FLOATS = ("F64", "F32", "F16", "BF16")
_JOINS = {(stock.MergeModulelist, 0), (stock.Concatenate, 1)}


@dataclass
class Lazy:
    """Like a slice of safetensors, it is read when transformers indexes it."""

    read: Callable[[], Tensor]

    def __getitem__(self, _: Any) -> Tensor:
        return self.read()


def stacks_of(model: nn.Module) -> dict[str, Tensor]:
    """The routed experts' weights, by name."""
    return {
        f"{name}.{weight}": getattr(module, weight)
        for name, module in model.named_modules()
        if experts.is_experts(module) or llama4.is_experts(module)
        for weight in experts.weight_names(module)
    }


def lazy_state(
    checkpoint: Checkpoint, model: Any, conversions: Sequence[Any]
) -> tuple[dict[str, Lazy], set[str]]:
    """A state dict for a model like this one, and the names of the stacks that come packed."""
    renamings = [each for each in conversions if isinstance(each, stock.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, stock.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    weights, stacks, prefix = model.state_dict(), stacks_of(model), model.base_model_prefix
    state, packed = {}, set()
    sources: dict[str, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(checkpoint, key=stock.dot_natural_key):
        name, pattern = stock.rename_source_key(key, renamings, converters, prefix, weights)
        if name not in weights and key in weights:
            name, pattern = key, None
        is_float = key in checkpoint.quantised or checkpoint.dtypes[key] in _FLOATS
        if name in weights and weights[name].is_floating_point() and not is_float:
            raise ValueError(f"{key} is in {checkpoint.dtypes[key]} and has no scales")
        state[key] = Lazy(partial(checkpoint.expanded, key, torch.float32))
        for target in _targets(name, by_pattern.get(pattern)) & stacks.keys():
            sources[target][pattern].append(key)

    for name, like in stacks.items():
        if not (found := sources[name]):
            if name in model.all_tied_weights_keys:
                continue
            raise ValueError(f"it has no weights for {name}")
        converter = by_pattern.get(next(iter(found)))
        groups = [found[each] for each in converter.source_patterns] if converter else [found[None]]
        steps = {
            (type(op), getattr(op, "dim", None)) for op in getattr(converter, "operations", ())
        }
        if (stock.MergeModulelist, 0) in steps:
            _check_experts(name, groups, len(like))
        keys = [key for group in groups for key in group]
        if not (quantised := [key for key in keys if key in checkpoint.quantised]):
            continue
        if plain := [key for key in keys if key not in checkpoint.quantised]:
            raise ValueError(f"{quantised[0]} is quantised, and {plain[0]} of its stack is not")
        packed.add(name)
        if steps <= {(stock.Transpose, None)}:
            state[keys[0]] = Lazy(partial(checkpoint.packed, keys[0]))
        elif steps <= _JOINS:
            for key in keys:
                del state[key]
            state[name] = Lazy(partial(_joined, checkpoint, groups))
        else:
            raise ValueError(f"transformers rearranges {keys[0]} in a way that packed codes cannot")
    return state, packed


def _targets(name: str, converter: Any) -> set[str]:
    """A key is renamed to its converter's first target."""
    first, *others = converter.target_patterns if converter else [name]
    return {name, *(name.replace(first, other) for other in others)}


def _check_experts(name: str, groups: Sequence[Sequence[str]], num_experts: int) -> None:
    """transformers would stack the matrices that there are, whatever their numbers."""
    for keys in groups:
        numbers = [int(re.findall(r"\.(\d+)\.", key)[-1]) for key in keys]
        if absent := {*range(num_experts)} - {*numbers}:
            beside = f", beside {keys[0]}" if keys else ""
            raise ValueError(f"it lacks a matrix of expert {min(absent)} for {name}{beside}")
        if len(keys) > num_experts:
            raise ValueError(f"it has {keys[-1]}, and its config has {num_experts} experts")


def _joined(checkpoint: Checkpoint, groups: Sequence[Sequence[str]]) -> Packed:
    """A group's matrices are stacked, and the groups' rows follow one another."""
    parts = [[checkpoint.packed(key) for key in keys] for keys in groups]
    first = parts[0][0]
    for keys, group in zip(groups, parts, strict=True):
        for key, part in zip(keys, group, strict=True):
            if _kind(part) != _kind(first):
                raise ValueError(f"{key} differs from {groups[0][0]} in its shape or format")
    format, height, width, _ = first.packing
    rows = first.shape[1]
    share = gcd(rows, height) if len(groups) > 1 else height  # The gate's last block may be short.
    codes = torch.cat([torch.cat([p.codes for p in own], 1) for own in zip(*parts, strict=True)])
    stacked = (torch.cat([part.scales for part in group]) for group in parts)
    scales = [s.repeat_interleave(height // share, 1)[:, : -(-rows // share)] for s in stacked]
    codes = codes.view(torch.float8_e4m3fn) if format == "fp8" else codes
    return Packed(codes, torch.cat(scales, 1), format, block=(share, width))


def _kind(part: Packed) -> tuple[Any, ...]:
    return part.shape, part.packing, part.scales.dtype
