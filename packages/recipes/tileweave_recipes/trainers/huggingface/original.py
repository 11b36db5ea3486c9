"""A pretrained model's own files, over which the trained tensors are written.

So the result keeps the source's class, names and shards, the tensors that transformers does not
load, such as prediction layers, and the bits of every tensor that training did not change.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tileweave_recipes.trainers.huggingface.source import (
    find_file,
    loading,
    read_config,
    weight_files,
)

_SIDE_FILES = ["config.json", "generation_config.json", "processor_config.json"]
_SIDE_FILES += ["preprocessor_config.json", "video_preprocessor_config.json"]


class Original:
    """The tensors are mapped, so they take no memory and outlive the deletion of their files."""

    def __init__(self, name: str) -> None:
        from transformers.modeling_utils import load_state_dict

        from tileweave_transformers.packed.checkpoint import Checkpoint
        from tileweave_transformers.packed.formats import settings_of

        with loading(name):
            settings = settings_of(read_config(name))
            self._checkpoint = Checkpoint(name, settings)
        self.shards = [load_state_dict(path) for path in weight_files(name)]
        self.tensors = {key: tensor for shard in self.shards for key, tensor in shard.items()}
        found = {file: find_file(name, file) for file in _SIDE_FILES}
        self.files = {file: path.read_bytes() for file, path in found.items() if path}
        self.is_quantised = bool(settings or self._checkpoint.quantised)

    def write(self, model: Any, state: dict[str, Tensor], folder: Path, dtype: str) -> None:
        """`state` is that of `model`, which was loaded from these files and trained in `dtype`."""
        if self.is_quantised:
            self.write_by_layer(model, state, folder, dtype)
        elif (trained := self._in_own_names(model, state)) is not None:
            self.write_over(trained, folder, dtype)
        else:
            stored = _as_stored(model, state) | self.unused(model)
            model.save_pretrained(folder, state_dict=stored, save_original_format=False)
        _add_generation_config(model, folder)

    def write_by_layer(
        self,
        model: Any,
        state: dict[str, Tensor],
        folder: Path,
        dtype: str,
        expand: Callable[[Tensor], Tensor] = Tensor.detach,
    ) -> None:
        """As `write`, with nothing quantised. A shard is one layer, and only that is in memory."""
        source, keys = self._checkpoint, {*self._checkpoint}
        as_stored = partial(_as_stored, model)
        own = next((r for r in (as_stored, dict) if _needed(model, state, r) <= keys), None)
        rename: Any = own or as_stored
        names = rename(_on_meta(state)).keys() & (keys | _needed(model, state, rename))
        unused = keys - names if own else {*filter(_skipped(model).search, keys - names)}
        layers, others = _by_layer(state), _by_layer(unused)

        def shards() -> Iterator[dict[str, Tensor]]:
            for layer in layers:
                shard = rename({key: expand(state[key]) for key in layer})
                for key in [*shard]:
                    if key not in names:
                        del shard[key]
                    elif key in keys and key not in source.quantised:
                        shard[key] = _newer(source.expanded(key, shard[key].dtype), shard[key])
                    else:
                        shard[key] = shard[key].clone(memory_format=torch.contiguous_format)
                yield shard
            for layer in others:
                yield {key: source.expanded(key, getattr(torch, dtype)) for key in layer}

        write_shards(shards(), len(layers) + len(others), folder)
        files = self.files
        if not own:  # It may be the text part alone.
            config = json.loads(model.config.to_json_string())
            config["architectures"] = [type(model).__name__]
            files = files | {"config.json": json.dumps(config).encode()}
        _write_side_files(files, folder, dtype)
        _add_generation_config(model, folder)

    def unused(self, model: Any) -> dict[str, Tensor]:
        """The tensors that `model` did not load."""
        names = _as_stored(model, _on_meta(model.state_dict())).keys()
        if names - self.tensors.keys() <= model.all_tied_weights_keys.keys():
            return {key: tensor for key, tensor in self.tensors.items() if key not in names}
        return {key: self.tensors[key] for key in filter(_skipped(model).search, self.tensors)}

    def write_over(self, trained: dict[str, Tensor], folder: Path, dtype: str) -> None:
        shards = (
            {key: _newer(old, trained.get(key, old)) for key, old in shard.items()}
            for shard in self.shards
        )
        write_shards(shards, len(self.shards), folder)
        _write_side_files(self.files, folder, dtype)

    def _in_own_names(self, model: Any, state: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """None where the files hold the weights in a form that transformers cannot give back."""
        for named in (_as_stored(model, state), state):
            stored = {tensor.data_ptr() for key, tensor in named.items() if key in self.tensors}
            # A tied weight may be stored under one of its names.
            if all(tensor.data_ptr() in stored for tensor in named.values()):
                return named
        return None


def _as_stored(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def _on_meta(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: torch.empty(t.shape, dtype=t.dtype, device="meta") for key, t in state.items()}


def _needed(model: Any, state: dict[str, Tensor], rename: Callable[..., Any]) -> set[str]:
    """The names that files must have. A tied weight needs only one."""
    untied = {key: t for key, t in state.items() if key not in model.all_tied_weights_keys}
    return {*rename(_on_meta(untied))}


def _skipped(model: Any) -> re.Pattern[str]:
    """Where loading has renamed tensors, only those that it is known to skip are surely unused."""
    return re.compile("|".join(model._keys_to_ignore_on_load_unexpected or ["(?!)"]))


def _by_layer(keys: Collection[str]) -> list[list[str]]:
    layers = defaultdict(list)
    for key in sorted(keys):
        layer = re.match(r".*?\.\d+\.", key)
        layers[layer and layer[0]].append(key)
    return [*layers.values()]


def write_shards(shards: Iterable[dict[str, Tensor]], count: int, folder: Path) -> None:
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    places, size = dict[str, str](), 0
    for number, shard in enumerate(shards, 1):
        name = f"model{f'-{number:05d}-of-{count:05d}' * (count > 1)}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        places |= dict.fromkeys(shard, name)
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # Before the next one is made.
    if count > 1:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_side_files(files: dict[str, bytes], folder: Path, dtype: str) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)
    config = json.loads(files["config.json"], object_hook=_unquantised)
    config.pop("auto_map", None)  # Its code was not used, and is not copied.
    _set_dtype(config, dtype)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _unquantised(config: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in config.items() if k not in ("quantization_config", "expert_dtype")}


def _add_generation_config(model: Any, folder: Path) -> None:
    if not (folder / "generation_config.json").exists():
        model.generation_config.to_json_file(folder / "generation_config.json")


def _newer(old: Tensor, new: Tensor) -> Tensor:
    """A copy that shares no memory, as safetensors needs. An FP32 tensor stays one."""
    if new.shape == old.shape and torch.equal(old.to(new.dtype), new):
        new = old
    dtype = torch.float32 if old.dtype == torch.float32 else new.dtype
    return new.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _set_dtype(config: dict[str, Any], dtype: str, is_top: bool = True) -> None:
    """So that transformers does not round the trained weights when it loads them."""
    keys = [key for key in ("dtype", "torch_dtype") if config.get(key)] or ["dtype"] * is_top
    config.update({key: dtype for key in keys if config.get(key) != "float32"})
    for part in config.values():
        if isinstance(part, dict) and "model_type" in part:
            _set_dtype(part, dtype, is_top=False)
