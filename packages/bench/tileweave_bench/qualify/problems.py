"""A problem named in one word: `moe/SHAPE/DTYPE` or `mhc/TxH/DTYPE/FORM`."""

import torch

from tileweave_bench import mhc, moe
from tileweave_bench.moe_problems import MoeProblem, make_problem
from tileweave_kernels.mhc_interface import MhcInputs


def make(name: str, device: torch.device, most_tokens: int = 2**31) -> MoeProblem | MhcInputs:
    block, size, dtype_name, *form = name.split("/")
    dtype = getattr(torch, dtype_name)
    if block == "moe":
        shape = moe.parse_shape(size)
        shape = shape._replace(num_tokens=min(shape.num_tokens, most_tokens))
        return make_problem(shape, "skewed", dtype, device)
    num_tokens, hidden_size = mhc.parse_shape(size)
    sizes = (min(num_tokens, most_tokens), 4, hidden_size)
    return mhc.random_inputs(sizes, form == ["shifted"], dtype, device)
