"""The blockwise FP8 casts. Each returns FP32: the E4M3 values times their block's scale.

Products of such numbers are exact in FP32, so a plain matmul of them is the recipe's. The rounding
is arithmetic, since not every device has the dtype.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tileweave_kernels.common.moe import Tensors, parts_of
from tileweave_plan.moe.spec import FP8_BLOCK

_EXPONENT = 0x7F800000
_ONE_BINADE = 1 << 23


def cast(values: Tensor, rows: int, columns: int) -> Tensor:
    """With a scale for each `rows` x `columns` of the last two axes. The last blocks may be short.

    A block that holds an infinity or a NaN becomes NaN.
    """
    height, width = values.shape[-2:]
    padded = F.pad(values.float(), (0, -width % columns, 0, -height % rows))
    blocks = padded.unflatten(-1, (-1, columns)).unflatten(-3, (padded.shape[-2] // rows, rows))
    scales = _scales(blocks.abs().amax((-3, -1), keepdim=True))
    scaled = blocks / scales
    # E4M3 has eight steps in each binade, down to that of 2**-6.
    steps = (scaled.view(torch.int32) & _EXPONENT).view(torch.float32).clamp(min=2**-6) / 8
    return ((scaled / steps).round() * steps * scales).reshape(padded.shape)[..., :height, :width]


def _scales(largest: Tensor) -> Tensor:
    """The least normal power of two that brings `largest` down to 448 = 1.75 * 2**8."""
    bits = (largest.nan_to_num(0, 0).view(torch.int32) + _ONE_BINADE // 4 - 1) & _EXPONENT
    scales = (bits - 8 * _ONE_BINADE).clamp(min=_ONE_BINADE).view(torch.float32)
    return scales.masked_fill(~largest.isfinite(), torch.nan)


def cast_weights(tensors: Tensors, halves: int) -> Tensors:
    """No block holds rows of both the gate and the up projection, unless they are interleaved."""
    first = torch.cat(parts_of(tensors, "w1"), 1).unflatten(1, (halves, -1))
    return {name: tensor for name, tensor in tensors.items() if name != "up"} | {
        "w1": cast(first, FP8_BLOCK, FP8_BLOCK).flatten(1, 2),
        "w2": cast(tensors["w2"], FP8_BLOCK, FP8_BLOCK),
    }
