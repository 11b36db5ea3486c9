"""A checkpoint's weights. Torch's distributed format joins their shards without any ranks."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint

from tileweave_recipes.trainers.pickles import only_known_classes

_PARTS = ("embedding.", "decoder.", "mtp.", "output_layer.")


class StoredWeights:
    def __init__(self, folder: Path) -> None:
        with warnings.catch_warnings(action="ignore"):  # It lists every package that it lacks.
            from megatron.core.safe_globals import patch_dcp_metadata_loading

        patch_dcp_metadata_loading()  # torch's own reader runs whatever the index's pickle calls.
        index: Any = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
        self._folder, self._index = folder, index
        self.keys = [key for key in index if hasattr(index[key], "size") and key.startswith(_PARTS)]

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        state = {
            key: torch.empty(self._index[key].size, dtype=self._index[key].properties.dtype)
            for key in keys
        }
        # It warns that there is no process group.
        with warnings.catch_warnings(action="ignore"), only_known_classes():
            checkpoint.load(state, checkpoint_id=self._folder, no_dist=True)
        return state
