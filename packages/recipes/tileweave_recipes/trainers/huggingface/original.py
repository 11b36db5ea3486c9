"""A pretrained model's own files, over which the trained tensors are written.

So the result keeps the source's class, names and shards, the tensors that transformers does not
load, such as prediction layers, and the bits of every tensor that training did not change.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tileweave_recipes.trainers.huggingface.source import find_file, weight_files

_SIDE_FILES = ["config.json", "generation_config.json", "processor_config.json"]
_SIDE_FILES += ["preprocessor_config.json", "video_preprocessor_config.json"]


class Original:
    """The tensors are mapped, so they take no memory and outlive the deletion of their files."""

    def __init__(self, name: str) -> None:
        from transformers.modeling_utils import load_state_dict

        self.shards = [load_state_dict(path) for path in weight_files(name)]
        self.tensors = {key: tensor for shard in self.shards for key, tensor in shard.items()}
        found = {file: find_file(name, file) for file in _SIDE_FILES}
        self.files = {file: path.read_bytes() for file, path in found.items() if path}
        self.is_quantised = b'"quant_method"' in self.files["config.json"]

    def write(self, model: Any, state: dict[str, Tensor], folder: Path, dtype: str) -> None:
        """`state` is that of `model`, which was loaded from these files and trained in `dtype`."""
        if (trained := self._in_own_names(model, state)) is not None:
            self.write_over(trained, folder, dtype)
        else:
            stored = _as_stored(model, state) | self.unused(model)
            model.save_pretrained(folder, state_dict=stored, save_original_format=False)
        if not (folder / "generation_config.json").exists():
            model.generation_config.to_json_file(folder / "generation_config.json")

    def unused(self, model: Any) -> dict[str, Tensor]:
        """The tensors that `model` did not load."""
        state = {key: tensor.to("meta") for key, tensor in model.state_dict().items()}
        names = _as_stored(model, state).keys()
        if (
            names - self.tensors.keys() <= model.all_tied_weights_keys.keys()
            and not self.is_quantised
        ):
            return {key: tensor for key, tensor in self.tensors.items() if key not in names}
        # Loading has renamed or expanded some, so only those that it is known to skip are safe.
        skipped = re.compile("|".join(model._keys_to_ignore_on_load_unexpected or ["(?!)"]))
        return {key: tensor for key, tensor in self.tensors.items() if skipped.search(key)}

    def write_over(self, trained: dict[str, Tensor], folder: Path, dtype: str) -> None:
        from safetensors.torch import save_file

        folder.mkdir(parents=True, exist_ok=True)
        count, places, size = len(self.shards), dict[str, str](), 0
        for number, shard in enumerate(self.shards, 1):
            name = f"model{f'-{number:05d}-of-{count:05d}' * (count > 1)}.safetensors"
            tensors = {key: _newer(old, trained.get(key, old)) for key, old in shard.items()}
            save_file(tensors, folder / name, {"format": "pt"})
            places |= dict.fromkeys(shard, name)
            size += sum(tensor.nbytes for tensor in tensors.values())
        if count > 1:
            index = {"metadata": {"total_size": size}, "weight_map": places}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        config = json.loads(self.files["config.json"])
        config.pop("auto_map", None)  # Its code was not used, and is not copied.
        _set_dtype(config, dtype)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _in_own_names(self, model: Any, state: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """None where the files hold the weights in a form that transformers cannot give back."""
        if self.is_quantised:
            return None
        for named in (_as_stored(model, state), state):
            stored = {tensor.data_ptr() for key, tensor in named.items() if key in self.tensors}
            # A tied weight may be stored under one of its names.
            if all(tensor.data_ptr() in stored for tensor in named.values()):
                return named
        return None


def _as_stored(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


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
