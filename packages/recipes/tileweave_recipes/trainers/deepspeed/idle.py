"""Keeps weight decay from weights that get no gradient, as torch's AdamW does by itself.

ZeRO gives such a weight a gradient of zeros, so that the indexer of a sparse attention shrinks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import utils
from torch import nn


class IdleWeights:
    def __init__(self, model: nn.Module) -> None:
        self._weights: list[Any] = [w for w in model.parameters() if w.requires_grad]
        self._used: set[torch.Tensor] = set()
        for weight in self._weights:
            weight.register_post_accumulate_grad_hook(self._used.add)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around the optimizer's step, on every rank."""
        is_used = torch.tensor(
            [weight in self._used for weight in self._weights], dtype=torch.int32
        )
        dist.all_reduce(is_used := is_used.to(self._weights[0].device))
        self._used.clear()
        idle = [w for w, used in zip(self._weights, is_used.tolist(), strict=True) if not used]
        is_zero_3 = hasattr(self._weights[0], "ds_id")
        read = utils.safe_get_local_fp32_param if is_zero_3 else utils.safe_get_full_fp32_param
        write = utils.safe_set_local_fp32_param if is_zero_3 else utils.safe_set_full_fp32_param
        masters = [read(weight).clone() for weight in idle]
        yield
        for weight, master in zip(idle, masters, strict=True):
            write(weight, master)
            (weight.ds_tensor if is_zero_3 else weight).data.copy_(master)
            if is_zero_3:
                weight.partition()  # Drops a copy that the step has gathered.
