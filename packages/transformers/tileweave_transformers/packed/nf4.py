"""NF4 as bitsandbytes has it, without needing that package."""

import json
from collections.abc import Mapping
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from tileweave import Packed
from tileweave_plan.moe.packing import NIBBLE_VALUES

BLOCK = 64
STATE = "quant_state.bitsandbytes__"
"""Followed by the type, it is the key of a weight's settings, which are JSON in bytes."""


def _table(device: torch.device) -> Tensor:
    return torch.tensor(NIBBLE_VALUES["nf4"], dtype=torch.float32, device=device)


def quantize(stack: Tensor) -> Packed:
    """Each value gets the nearest code, in blocks of 64 that run along its matrix's rows."""
    _, rows, width = stack.shape
    if width % 2:
        raise ValueError(f"NF4 needs an even number of inputs, and there are {width}")
    table = _table(stack.device)
    borders, matrices = (table[:-1] + table[1:]) / 2, []
    for matrix in stack.detach():
        blocks = F.pad(matrix.flatten(), (0, -matrix.numel() % BLOCK)).view(-1, BLOCK).float()
        scales = blocks.abs().amax(1)
        unit = blocks * (1 / scales.clamp(min=1e-38))[:, None]
        codes = torch.bucketize(unit, borders, out_int32=True).byte().flatten()[: matrix.numel()]
        matrices.append(Packed((codes[::2] << 4 | codes[1::2]).view(1, rows, -1), scales, "nf4"))
    codes, scales = torch.cat([m.codes for m in matrices]), torch.cat([m.scales for m in matrices])
    return Packed(codes, scales, "nf4", block=matrices[0].packing[1:3], dtype=stack.dtype)


def from_bitsandbytes(codes: Tensor, state: Mapping[str, Tensor]) -> Packed:
    """`state` is `QuantState.as_dict(packed=True)`. Nested scales are expanded."""
    if (text := state.get(f"{STATE}nf4")) is None:
        raise ValueError("it is in bitsandbytes' FP4, not NF4")
    settings, scales = json.loads(bytes(text.tolist())), state["absmax"]
    if not torch.equal(state["quant_map"].float(), _table(state["quant_map"].device)):
        raise ValueError("its quant_map is not NF4's table")
    if "nested_blocksize" in settings:
        size, outer = settings["nested_blocksize"], state["nested_absmax"]
        if len(outer) != -(-len(scales) // size):
            raise ValueError(f"it has {len(outer)} nested scales for {len(scales)} blocks")
        outer = outer[torch.arange(len(scales), device=scales.device) // size]
        scales = state["nested_quant_map"][scales.int()] * outer + settings["nested_offset"]
    elif not scales.is_floating_point():
        raise ValueError("its absmax is quantised, and it has no nested scales")
    *leading, rows, width = settings["shape"]
    codes = codes.flatten().view(torch.uint8)
    if width % 2 or 2 * len(codes) != prod(settings["shape"]):
        raise ValueError(f"its {len(codes)} bytes are not whole rows of shape {settings['shape']}")
    codes = codes.view(prod(leading), rows, -1)
    return Packed(codes, scales.to(codes.device), "nf4", block=(1, settings["blocksize"]))
