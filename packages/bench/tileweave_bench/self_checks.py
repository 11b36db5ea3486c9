"""Runs each block once, forward and backward, and measures it against the FP64 reference.

Problems and references stay on the CPU, since not every accelerator has FP64.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import tileweave
from tileweave import transports
from tileweave_bench.mhc import problems as mhc
from tileweave_bench.moe import problems as moe
from tileweave_kernels.reference.accuracy import TOLERANCE
from tileweave_kernels.reference.moe import moe_reference

# No size but the streams' is a multiple of a tile, so that the masks are used too.
_SIZES = (19, 80, 48)
"""A rank's tokens, the hidden size and an expert's width."""
_NUM_LOCAL_EXPERTS, _TOP_K, _NUM_STREAMS = 3, 2, 4
_CPU = torch.device("cpu")


class Finding(NamedTuple):
    status: Literal["ok", "FAILED", "unavailable", "note"]
    detail: str

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}"


def judge(measure: Callable[[], float], dtype: torch.dtype) -> Finding:
    try:
        error = measure()
        tileweave.check()
    except Exception as failure:
        return Finding("FAILED", f"{type(failure).__name__}: {failure}")
    status: Literal["ok", "FAILED"] = "ok" if error < TOLERANCE[dtype] else "FAILED"
    return Finding(status, f"relative error {error:.1e}, limit {TOLERANCE[dtype]:.0e}")


def moe_error(
    device: torch.device,
    dtype: torch.dtype,
    ep_group: dist.ProcessGroup | None = None,
    sizes: Sequence[int] = _SIZES,
    **how: Any,
) -> float:
    """The largest error of this rank's result and four gradients. Every rank draws all tokens."""
    ep_size, ep_rank = (ep_group.size(), ep_group.rank()) if ep_group else (1, 0)
    tokens, hidden, width = sizes
    shape = moe.MoeShape("", tokens * ep_size, hidden, width, _NUM_LOCAL_EXPERTS * ep_size, _TOP_K)
    problem = moe.make_problem(shape, "skewed", dtype, _CPU)
    problem.topk_ids.view(-1)[::5] = -1
    own = moe.MoeProblem(*(tensor.chunk(ep_size)[ep_rank].to(device) for tensor in problem))
    actual = own.step(partial(tileweave.mega_moe, ep_group=ep_group, **how))
    expected = problem.to(torch.float64).step(moe_reference)
    own_expected = [tensor.chunk(ep_size)[ep_rank] for tensor in expected]
    return moe.largest_error([tensor.cpu() for tensor in actual], own_expected)


def mhc_error(
    device: torch.device,
    dtype: torch.dtype,
    shifted: bool,
    sizes: Sequence[int] = _SIZES,
    **how: Any,
) -> float:
    """The largest error of the five results and every gradient."""
    problem = mhc.make_problem((sizes[0], _NUM_STREAMS, sizes[1]), shifted, dtype, _CPU)
    leaves = [tensor.requires_grad_() for tensor in problem if tensor is not None]

    def forward() -> tuple[Tensor, ...]:
        moved: list[Any] = [tensor if tensor is None else tensor.to(device) for tensor in problem]
        return tuple(result.cpu() for result in tileweave.mega_mhc(*moved, **how))

    return mhc.MhcCheck(problem).error(mhc.Boundary(forward, leaves))


def check_transport(device: torch.device, dtype: torch.dtype, transport: str) -> Finding:
    """Called on every rank of the default process group."""
    group = dist.group.WORLD
    assert group is not None
    if reason := transports.unavailable(transport, group, device):
        return Finding("unavailable", reason)
    return judge(partial(moe_error, device, dtype, group, transport=transport), dtype)
