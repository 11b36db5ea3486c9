"""Causal attention that stays within each conversation of a packed row.

Rotary scores depend only on the distance between two tokens, so positions need no reset.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tileweave_recipes.trainers import Batch


def run_lengths(batch: Batch) -> Tensor | None:
    """Of each conversation, row after row, on the host. None where each row is one run."""
    if batch.positions is None:
        return None
    starts = (batch.positions.flatten() == 0).nonzero()[:, 0]
    return starts.diff(append=torch.tensor([batch.positions.numel()]))


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None, scale: float | None = None
) -> Tensor:
    """All are [B, heads, S, width]. A call for each run keeps the fused kernels, with no mask."""
    is_grouped = query.shape[1] != key.shape[1]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=is_grouped
        )

    if lengths is None:
        return attend(query, key, value)
    runs = [
        x.transpose(0, 1).flatten(1, 2)[None].split(lengths.tolist(), 2)
        for x in (query, key, value)
    ]
    joined = torch.cat([*map(attend, *runs)], 2)
    return joined[0].unflatten(1, (len(query), -1)).transpose(0, 1)
