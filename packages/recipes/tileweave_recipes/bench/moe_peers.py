"""What MegaMoe is timed against. Each peer is a function of `mega_moe`'s five arguments."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileweave_recipes.bench.moe_problems import MoeProblem
from tileweave_recipes.bench.timing import Work

Moe = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class _Spread(torch.autograd.Function):
    """Tokens to sorted rows. Its backward is a gather and a sum, not an `index_add`."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, row_token: Tensor, route_row: Tensor) -> Tensor:
        ctx.save_for_backward(route_row)
        return tokens.index_select(0, row_token)

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(rows, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    """Sorted rows to tokens: the transpose of `_Spread`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_token: Tensor, route_row: Tensor) -> Tensor:
        ctx.save_for_backward(row_token)
        return _sum_rows(rows, route_row)

    @staticmethod
    def backward(ctx: Any, tokens: Tensor) -> tuple[Tensor, None, None]:
        return tokens.index_select(0, *ctx.saved_tensors), None, None


def _sum_rows(rows: Tensor, route_row: Tensor) -> Tensor:
    return rows.index_select(0, route_row.flatten()).view(*route_row.shape, -1).sum(1)


def grouped_mm_moe(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """Reads nothing back, and weights the activation, which is narrower than the output."""
    row_expert, row_route = ids.flatten().int().sort(stable=True)
    experts = torch.arange(len(down), device=x.device, dtype=torch.int32)
    ends = torch.searchsorted(row_expert, experts, right=True, out_int32=True)
    rows = torch.arange(len(row_route), device=x.device)
    route_row = torch.empty_like(rows).scatter_(0, row_route, rows).view(ids.shape)
    row_token = row_route // ids.shape[1]
    z = F.grouped_mm(_Spread.apply(x, row_token, route_row), gate_up.mT, offs=ends)
    gate, up = z.chunk(2, dim=1)
    row_weights = _Spread.apply(weights.view(-1, 1), row_route, route_row.view(-1, 1))
    y_rows = F.grouped_mm(F.silu(gate) * up * row_weights.to(x.dtype), down.mT, offs=ends)
    return _Collect.apply(y_rows, row_token, route_row)


def _compiled() -> Moe:
    torch.compiler.reset()
    return torch.compile(grouped_mm_moe, fullgraph=True, dynamic=False)


def _liger() -> Moe:
    from liger_kernel.ops import fused_moe_kernels
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
    from triton.runtime import Autotuner

    # Its tuning ignores the token count, so it would otherwise reuse an earlier shape's choice.
    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, Autotuner):
            kernel.cache.clear()

    def liger(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return LigerFusedMoEFunction.apply(x, gate_up, down, ids.int(), weights)

    return liger


def _sonic() -> Moe:
    functional, enums = import_module("sonicmoe.functional"), import_module("sonicmoe.enums")

    def sonic(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        tokens = torch.arange(ids.numel(), device=x.device, dtype=torch.int32) // ids.shape[1]
        return functional.moe_general_routing_inputs(
            x,
            weights.flatten(),
            tokens,
            ids.flatten().int(),
            gate_up.permute(1, 2, 0),
            None,
            down.permute(1, 2, 0),
            None,
            len(down),
            torch.cuda.current_stream().cuda_stream,
            activation_type=enums.ActivationType.SWIGLU,
            is_inference_mode_enabled=not torch.is_grad_enabled(),
            concat_layout=True,
        )[0]

    return sonic


def _transformer_engine() -> Moe:
    engine = import_module("transformer_engine.pytorch")
    layers: dict[int, torch.nn.Module] = {}

    def linear(rows: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
        if id(weight) not in layers:
            sizes = (len(weight), weight.shape[2], weight.shape[1])
            layers[id(weight)] = engine.GroupedLinear(*sizes, bias=False, params_dtype=weight.dtype)
        matrices = {f"weight{expert}": matrix for expert, matrix in enumerate(weight.unbind())}
        return torch.func.functional_call(layers[id(weight)], matrices, (rows, counts))

    def moe(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        counts = ids.flatten().bincount(minlength=len(down)).tolist()
        rows, row_map = engine.moe_permute(x, ids.int(), ids.numel(), map_type="index")
        a = engine.ops.SwiGLU()(linear(rows, gate_up, counts))
        return engine.moe_unpermute(linear(a, down, counts), row_map, weights, map_type="index")

    return moe


PEERS: dict[str, tuple[Callable[[], Moe], str | None]] = {
    "grouped_mm": (lambda: grouped_mm_moe, None),
    "compiled": (_compiled, None),
    "liger": (_liger, "liger_kernel"),
    "sonicmoe": (_sonic, "sonicmoe"),
    "transformer_engine": (_transformer_engine, "transformer_engine"),
}
"""How to build each peer for one shape, and the CUDA-only package that it needs."""


def obstacle(peer: str, device: torch.device) -> str | None:
    package = PEERS[peer][1]
    if package is None:
        return None
    if device.type != "cuda":
        return "needs a CUDA device"
    return None if find_spec(package) else f"{package} is not installed"


def matmul_floor(problem: MoeProblem) -> tuple[Work, Work]:
    """The forward's two matmuls alone, and all six, as `torch.bmm` on evenly filled experts."""
    w1, w2 = problem.gate_up_weight.detach(), problem.down_weight.detach()
    rows = -(-problem.topk_ids.numel() // len(w1))
    x, z, a = (w1.new_empty(len(w1), rows, n).normal_() for n in (*w1.mT.shape[1:], w2.shape[2]))

    def forward() -> None:
        torch.bmm(x, w1.mT)
        torch.bmm(a, w2.mT)

    def step() -> None:
        forward()
        for left, right in ((x, w2), (x.mT, a), (z, w1), (z.mT, x)):
            torch.bmm(left, right)

    return forward, step
