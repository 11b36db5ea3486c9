"""A problem named in one word: `moe/SHAPE/DTYPE` or `mhc/TxH/DTYPE/FORM`."""

import torch

from tileweave_bench.mhc import problems as mhc
from tileweave_bench.moe import problems as moe


def make(
    name: str, device: torch.device, most_tokens: int = 2**31
) -> moe.MoeProblem | mhc.MhcProblem:
    block, size, dtype_name, *form = name.split("/")
    dtype = getattr(torch, dtype_name)
    if block == "moe":
        shape = moe.parse_shape(size)
        shape = shape._replace(num_tokens=min(shape.num_tokens, most_tokens))
        return moe.make_problem(shape, "skewed", dtype, device)
    num_tokens, hidden_size = mhc.parse_shape(size)
    sizes = (min(num_tokens, most_tokens), 4, hidden_size)
    return mhc.make_problem(sizes, form == ["shifted"], dtype, device)
