"""Random quantised experts, and their values worked out one by one."""

import itertools
from dataclasses import replace
from functools import cache

import torch

from tileweave_bench.moe.packed_problems import PUBLISHED, Quantisation, random_stack

FORMATS = PUBLISHED | {"odd blocks": Quantisation("int4", (3, 5), torch.float16)}


def random_packed(shape, kind, dtype, seed=0):
    return random_stack(shape, FORMATS[kind], dtype, torch.device("cpu"), seed)


@cache
def _normal_floats():
    """As QLoRA's appendix derives them. They agree with its table to FP32's last digit or two."""
    quantiles = (torch.linspace(0.9677083, 0.5, n)[:-1] for n in (8, 9))
    low, high = (torch.special.ndtri(q.double()) for q in quantiles)
    return (torch.cat([-low, torch.zeros(1), high.flip(0)]) / high[0]).float().tolist()


def by_definition(packed):
    """Of a `random_packed`."""
    name, height, width, _ = packed.packing
    codes, scales, values = packed.codes.tolist(), packed.scales.tolist(), []
    for expert, row, column in itertools.product(*map(range, packed.shape)):
        if name == "fp8":
            code, signs, mantissas, bias = codes[expert][row][column], 128, 8, 7
        else:
            code = divmod(codes[expert][row][column // 2], 16)[(column + (name != "nf4")) % 2]
            signs, mantissas, bias = 8, 2, 1
        exponent, mantissa = divmod(code % signs, mantissas)
        value = (bool(exponent) + mantissa / mantissas) * 2.0 ** (max(exponent, 1) - bias)
        value = {"int4": code - 8, "nf4": _normal_floats()[code % 16]}.get(
            name, -value if code >= signs else value
        )
        scale = scales[expert][row // height][column // width]
        values.append(value * (2.0 ** (scale - 127) if isinstance(scale, int) else scale))
    return torch.tensor(values).view(packed.shape).to(packed.dtype)


def packed_case(case, kind, which=None, turned=False, seed=0):
    """A `MoeCase` with its weights, or those that `which` counts, quantised and frozen. If
    `turned`, their codes run down the columns."""
    experts, count = [*case.experts], len(case.experts) - len(case.added)
    which = range(count) if which is None else which
    for index in which:
        like = experts[index].mT if turned else experts[index]
        packed = random_packed(like.shape, kind, like.dtype, seed + index).to(like.device)
        experts[index] = packed.mT if turned else packed
    return replace(case, experts=(*experts,), frozen=(*(case.names[2 + i] for i in which),))
