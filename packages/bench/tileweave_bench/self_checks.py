"""Runs each block once, forward and backward, and measures it against the FP64 reference."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import tileweave
from tileweave import transports
from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error
from tileweave_kernels.reference.mhc import mhc_reference
from tileweave_kernels.reference.moe import moe_reference

# No size but the streams' is a multiple of a tile, so that the masks are used too.
_NUM_TOKENS, _HIDDEN_SIZE, _INTERMEDIATE_SIZE = 19, 80, 48
_NUM_LOCAL_EXPERTS, _TOP_K, _NUM_STREAMS = 3, 2, 4


class Finding(NamedTuple):
    status: Literal["ok", "FAILED", "unavailable", "note"]
    detail: str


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
    backend: str,
    transport: str = "auto",
    ep_group: dist.ProcessGroup | None = None,
) -> float:
    """The largest error of this rank's result and four gradients. Every rank draws all tokens."""
    ep_size, ep_rank = (ep_group.size(), ep_group.rank()) if ep_group else (1, 0)
    num_tokens, num_experts = _NUM_TOKENS * ep_size, _NUM_LOCAL_EXPERTS * ep_size
    draw = _Draws(device, dtype)
    inputs = (
        draw.normal(num_tokens, _HIDDEN_SIZE),
        draw.integers(-1, num_experts, num_tokens, _TOP_K),
        draw.normal(num_tokens, _TOP_K, dtype=torch.float32),
        draw.matrices(num_experts, 2 * _INTERMEDIATE_SIZE, _HIDDEN_SIZE),
        draw.matrices(num_experts, _HIDDEN_SIZE, _INTERMEDIATE_SIZE),
    )
    upstream = [draw.normal(num_tokens, _HIDDEN_SIZE)]

    def own(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.chunk(ep_size)[ep_rank] for tensor in tensors]

    block = partial(tileweave.mega_moe, backend=backend, transport=transport, ep_group=ep_group)
    actual = _differentiate(block, own(inputs), own(upstream))
    expected = _differentiate(moe_reference, _widen(inputs), _widen(upstream))
    return max(map(relative_error, actual, own(expected)))


def mhc_error(device: torch.device, dtype: torch.dtype, backend: str, shifted: bool) -> float:
    """The largest error of the five results and every gradient."""
    draw, n, wide = _Draws(device, dtype), _NUM_STREAMS, torch.float32
    mixes = [draw.normal(_NUM_TOKENS, *shape, dtype=wide) for shape in ((n,), (n,), (n, n))]
    inputs = (
        draw.normal(_NUM_TOKENS, _HIDDEN_SIZE),
        draw.normal(_NUM_TOKENS, n, _HIDDEN_SIZE),
        mixes[0].sigmoid() if shifted else None,
        mixes[1].sigmoid(),
        mixes[2].softmax(-1),
        draw.matrices(n * (n + 2), n * _HIDDEN_SIZE, dtype=wide),
        draw.normal(3, dtype=wide).sigmoid(),
        draw.normal(n * (n + 2), dtype=wide),
        draw.normal(_HIDDEN_SIZE),
    )
    upstream = [draw.normal(*like.shape, dtype=like.dtype) for like in mhc_reference(*inputs)]
    actual = _differentiate(partial(tileweave.mega_mhc, backend=backend), inputs, upstream)
    expected = _differentiate(mhc_reference, _widen(inputs), _widen(upstream))
    return max(map(relative_error, actual, expected))


def check_transport(device: torch.device, dtype: torch.dtype, transport: str) -> Finding:
    """Called on every rank of the default process group."""
    group = dist.group.WORLD
    assert group is not None
    if obstacle := transports.unavailable(transport, group, device):
        return Finding("unavailable", obstacle)
    return judge(partial(moe_error, device, dtype, "auto", transport, group), dtype)


class _Draws:
    """The same random tensors on every rank and device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, dtype or self._dtype)

    def matrices(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.normal(*shape, dtype=dtype) * shape[-1] ** -0.5

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator).to(self._device)


def _is_real(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point()


def _widen(tensors: Sequence[Any]) -> list[Any]:
    """On the CPU, since not every accelerator has FP64."""
    on_host = [None if tensor is None else tensor.cpu() for tensor in tensors]
    return [x.double() if x is not None and x.is_floating_point() else x for x in on_host]


def _differentiate(
    block: Callable[..., Any], inputs: Sequence[Any], upstream: Sequence[Tensor]
) -> list[Tensor]:
    """The block's results, then the gradients of its floating-point inputs."""
    leaves = [x.detach().requires_grad_() if _is_real(x) else x for x in inputs]
    results = block(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    grads = torch.autograd.grad(results, list(filter(_is_real, leaves)), upstream)
    return [tensor.detach().cpu() for tensor in (*results, *grads)]
