"""A model's safetensors files, read one weight at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from tileweave import Packed
from tileweave_transformers.packed import formats

_NAN_EXPONENT = 255


class Checkpoint:
    """It has the keys of the 16-bit checkpoint. Without safetensors files it is empty.

    Tensors are read and not mapped, so the files never count as the process's memory.
    `hub` are the keywords that find a model's files, such as `revision`.
    """

    def __init__(
        self, name: str, settings: formats.Settings, variant: str | None = None, **hub: Any
    ) -> None:
        self._name, self._hub = name, hub
        files = [self._open(shard) for shard in self._shards(variant)]
        self._files = {key: file for file in files for key in file.keys()}  # noqa: SIM118
        self.dtypes = {key: file.get_slice(key).get_dtype() for key, file in self._files.items()}
        self.quantised = formats.find_weights(self.dtypes, settings)
        parts = {key for stored in self.quantised.values() for key in stored.keys.values()}
        self._plain = [
            key
            for key in self._files
            if key not in parts and not (settings and key.endswith(formats.ACTIVATION_SCALES))
        ]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._plain, *self.quantised])

    def find(self, file: str) -> Path | None:
        path = cached_file(
            self._name, file, _raise_exceptions_for_missing_entries=False, **self._hub
        )
        return Path(path) if path else None

    def packed(self, key: str) -> Packed:
        keys, build = self.quantised[key]
        parts = {role: self._read(each) for role, each in keys.items() if each in self._files}
        try:
            stack = build(parts)
        except KeyError as error:
            raise ValueError(f"{key} lacks its {keys.get(error.args[0], error)}") from error
        except (ValueError, TypeError, IndexError) as error:
            raise ValueError(f"{key} is damaged or not supported: {error}") from error
        scales = stack.scales
        if not (scales.isfinite() if scales.is_floating_point() else scales != _NAN_EXPONENT).all():
            raise ValueError(f"{key} is damaged: it has a scale that is not finite")
        return stack

    def expanded(self, key: str, dtype: torch.dtype) -> Tensor:
        """A tensor that is not quantised keeps its own dtype."""
        if key not in self.quantised:
            return self._read(key)
        stack: Any = self.packed(key).to(dtype)
        return stack[0] if len(stack) == 1 and key.endswith(".weight") else stack.dequantize()

    def _read(self, key: str) -> Tensor:
        return self._files[key].get_tensor(key)

    def _shards(self, variant: str | None) -> list[str]:
        ending = f".{variant}" if variant else ""
        if self.find(whole := f"model{ending}.safetensors"):
            return [whole]
        if not (index := self.find(f"model.safetensors.index{ending}.json")):
            return []
        try:
            return sorted({*json.loads(index.read_bytes())["weight_map"].values()})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{index.name} is not an index of shards ({error!r})") from error

    def _open(self, shard: str) -> Any:
        if not (path := self.find(shard)):
            raise ValueError(f"its file {shard} is missing")
        try:
            return safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"its file {shard} is cut short or damaged ({error})") from error
