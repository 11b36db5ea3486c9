"""Has torch take 16-bit matmuls in FP32, on a processor that has no instructions for them.

torch's own fallback sums in FP32 too, but a linear layer's backward runs on one thread, a hundred
times more slowly. The tensors keep their dtype.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_BLOCK = 1024  # A weight is widened in squares of this side, so that it has no FP32 copy.
_FEW_ROWS = 8  # With fewer, torch's dot products are faster than widening the weight.
_ATTENTION = ("bmm", "baddbmm", "_scaled_dot_product_flash_attention_for_cpu_backward")

type _Kernel = Callable[..., Any]


def is_emulated(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a processor lacks matmul instructions for it."""
    if device.type != "cpu" or dtype not in _INSTRUCTIONS:
        return False
    return not any(map(torch.cpu.get_capabilities().get, _INSTRUCTIONS[dtype]))


@cache
def widen_matmuls(dtype: torch.dtype) -> torch.library.Library:
    """For the rest of this process, since the cache keeps the result alive."""
    library = torch.library.Library("aten", "IMPL")
    ways = {"mm": _by_blocks, "addmm": _by_blocks} | dict.fromkeys(_ATTENTION, _at_once)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, way in ways.items():
            own = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
            library.impl(name, partial(way, dtype, own), "CPU", with_keyset=True)
    return library


def _at_once(dtype: torch.dtype, own: _Kernel, keys: Any, *args: Any, **options: Any) -> Any:
    if any(tensor.dtype != dtype for tensor in args[:3]):
        return own(keys, *args, **options)
    args, options = tree_map_only(Tensor, Tensor.float, (args, options))
    return tree_map_only(Tensor, lambda result: result.to(dtype), own(keys, *args, **options))


def _by_blocks(dtype: torch.dtype, own: _Kernel, keys: Any, *args: Tensor, **scales: Any) -> Tensor:
    """`mm`, or with a bias first, `addmm`. Whatever is wrong with the arguments, torch names."""
    *bias, left, right = args
    if any(tensor.dtype != dtype for tensor in args) or not _gains(left, right):
        return own(keys, *args, **scales)
    result = left.new_empty(len(left), right.shape[1])
    start = (bias[0] if bias else left.new_zeros(())).expand_as(result)
    for rows, columns in product(*map(_blocks, result.shape)):
        total, factors = start[rows, columns].float(), scales
        for inner in _blocks(len(right)):
            pair = (left[rows, inner].float(), right[inner, columns].float())
            total, factors = torch.addmm(total, *pair, **factors), scales | {"beta": 1}
        result[rows, columns] = total
    return result


def _gains(left: Tensor, right: Tensor) -> bool:
    fits = left.dim() == right.dim() == 2 and left.shape[1] == len(right) > 0
    return fits and (len(left) >= _FEW_ROWS or right.stride(0) != 1)


def _blocks(size: int) -> list[slice]:
    return [slice(first, first + _BLOCK) for first in range(0, size, _BLOCK)]
