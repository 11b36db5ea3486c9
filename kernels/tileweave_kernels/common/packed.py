"""Expands quantised matrices in plain PyTorch."""

import torch
from torch import Tensor

from tileweave_plan.moe.packing import NIBBLE_VALUES, Packing


def expand(codes: Tensor, scales: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
    """One matrix, from its bytes of codes and its scales."""
    if packing.by_columns:
        return expand(codes.mT, scales.mT, packing.transposed(), dtype).mT
    if packing.format == "fp8":
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        table = torch.tensor(
            NIBBLE_VALUES[packing.format], device=codes.device, dtype=torch.float32
        )
        nibbles = (codes & 15, codes >> 4)[:: -1 if packing.high_first else 1]
        values = table[torch.stack(nibbles, 2).flatten(1).int()]
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    rows, columns = (
        torch.arange(size, device=codes.device) // block
        for size, block in zip(values.shape, packing[1:3], strict=True)
    )
    return values.mul_(scales.float()[rows][:, columns]).to(dtype)
