"""What MegaMoe is timed against. Each peer is a function of `mega_moe`'s five arguments."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tileweave_bench.harness.comparison import Unavailable
from tileweave_bench.harness.compilers import require_compiler, require_cuda
from tileweave_bench.harness.timing import Work
from tileweave_bench.moe.problems import MoeProblem
from tileweave_recipes.machine.widening import is_emulated

Moe = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class _Permute(torch.autograd.Function):
    """Tokens to sorted rows. Its backward is a gather and a sum, not an `index_add`."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, row_token: Tensor, route_row: Tensor) -> Tensor:
        ctx.save_for_backward(route_row)
        return tokens.index_select(0, row_token)

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(rows, *ctx.saved_tensors), None, None


class _Unpermute(torch.autograd.Function):
    """Sorted rows to tokens: the transpose of `_Permute`."""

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
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    matmul: Callable[..., Tensor] = F.grouped_mm,
) -> Tensor:
    """Reads nothing back, and weights the activation, which is narrower than the output."""
    row_expert, row_route = ids.flatten().int().sort(stable=True)
    experts = torch.arange(len(down), device=x.device, dtype=torch.int32)
    ends = torch.searchsorted(row_expert, experts, right=True, out_int32=True)
    rows = torch.arange(len(row_route), device=x.device)
    route_row = torch.empty_like(rows).scatter_(0, row_route, rows).view(ids.shape)
    row_token = row_route // ids.shape[1]
    z = matmul(_Permute.apply(x, row_token, route_row), gate_up.mT, offs=ends)
    gate, up = z.chunk(2, dim=1)
    row_weights = _Permute.apply(weights.view(-1, 1), row_route, route_row.view(-1, 1))
    y_rows = matmul(F.silu(gate) * up * row_weights.to(x.dtype), down.mT, offs=ends)
    return _Unpermute.apply(y_rows, row_token, route_row)


def _compiled() -> Moe:
    """The compiler traces `grouped_mm` in BF16 only. In other dtypes it compiles all around it."""
    require_compiler()
    torch.compiler.reset()
    whole = torch.compile(grouped_mm_moe, fullgraph=True, dynamic=False)
    around = partial(
        torch.compile(grouped_mm_moe, dynamic=False), matmul=torch.compiler.disable(F.grouped_mm)
    )
    return lambda x, *others: (whole if x.dtype == torch.bfloat16 else around)(x, *others)


def _liger() -> Moe:
    from liger_kernel.ops import fused_moe_kernels
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
    from triton.runtime import Autotuner

    tuners = [k for k in vars(fused_moe_kernels).values() if isinstance(k, Autotuner)]
    if all(len(tuner.configs) == 1 for tuner in tuners):
        raise Unavailable("its autotuning is off; unset LIGER_FUSED_MOE_AUTOTUNE")
    # Its tuning ignores the token count, so it would otherwise reuse an earlier shape's choice.
    for tuner in tuners:
        tuner.cache.clear()

    def liger(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return LigerFusedMoEFunction.apply(x, gate_up, down, ids.int(), weights)

    return liger


def _sonic() -> Moe:
    functional, enums = import_module("sonicmoe.functional"), import_module("sonicmoe.enums")

    @cache
    def route_tokens(size: torch.Size, device: torch.device) -> Tensor:
        return torch.arange(size.numel(), device=device, dtype=torch.int32) // size[1]

    def sonic(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return functional.moe_general_routing_inputs(
            x,
            weights.flatten(),
            route_tokens(ids.shape, ids.device),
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


class _TransformerEngine:
    """Its layers own a parameter for each expert, over the memory of the stacked weights.

    Gradients go to those: stacking them would be a copy that its users do not make.
    """

    def __init__(self) -> None:
        self._engine = import_module("transformer_engine.pytorch")
        self._swiglu = self._engine.ops.Sequential(self._engine.ops.SwiGLU())
        self._layers = WeakIdKeyDictionary()

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
    ) -> Tensor:
        # Unlike `bincount`, `histc` reads nothing back to size its result.
        counts = ids.float().histc(len(down), -0.5, len(down) - 0.5)
        rows, row_map = self._engine.moe_permute(x, ids.int(), ids.numel(), map_type="index")
        splits = [*map(int, counts.tolist())]
        y_rows = self._experts(rows, splits, gate_up, down)
        return self._engine.moe_unpermute(y_rows, row_map, weights, map_type="index")

    def _experts(self, rows: Tensor, splits: list[int], gate_up: Tensor, down: Tensor) -> Tensor:
        return self._layer(down)(self._swiglu(self._layer(gate_up)(rows, splits)), splits)

    def matrices(self, stack: Tensor) -> list[Tensor]:
        return [getattr(self._layer(stack), f"weight{expert}") for expert in range(len(stack))]

    def _layer(self, stack: Tensor) -> torch.nn.Module:
        if stack not in self._layers:
            num_experts, outputs, inputs = stack.shape
            self._layers[stack] = self._engine.GroupedLinear(
                num_experts, inputs, outputs, bias=False, params_dtype=stack.dtype
            )
            for matrix, values in zip(self.matrices(stack), stack.detach(), strict=True):
                matrix.data = values
        return self._layers[stack]


class TransformerEngineFp8(_TransformerEngine):
    """In its blockwise recipe, with each expert's rows padded as Megatron has it do."""

    def __init__(self) -> None:
        super().__init__()
        recipes = import_module("transformer_engine.common.recipe")
        self._recipe = recipes.Float8BlockScaling(fp8_format=recipes.Format.E4M3)
        self._pad, self._unpad = cache(self._engine.Fp8Padding), cache(self._engine.Fp8Unpadding)

    def _experts(self, rows: Tensor, splits: list[int], gate_up: Tensor, down: Tensor) -> Tensor:
        with self._engine.fp8_autocast(enabled=True, fp8_recipe=self._recipe):
            rows, padded = self._pad(len(splits))(rows, splits)
            y_rows = super()._experts(rows, padded, gate_up, down)
            return self._unpad(len(splits))(y_rows, splits)


def step_of(moe: Moe, problem: MoeProblem) -> Callable[[], tuple[Tensor, ...]]:
    """`problem.step(moe)`, with the gradients of the expert weights in the peer's own form."""
    if not isinstance(moe, _TransformerEngine):
        return partial(problem.step, moe)
    matrices = [matrix for stack in problem[3:5] for matrix in moe.matrices(stack)]
    return partial(problem.step, moe, [*problem.leaves[:2], *matrices])


PEERS: dict[str, tuple[Callable[[], Moe], str | None]] = {
    "grouped_mm": (lambda: grouped_mm_moe, None),
    "compiled": (_compiled, None),
    "liger": (_liger, "liger_kernel"),
    "sonicmoe": (_sonic, "sonicmoe"),
    "transformer_engine": (_TransformerEngine, "transformer_engine"),
}
"""How to build each peer for one shape, and the CUDA-only package that it needs."""
TORCH_PEERS = [name for name, (_, package) in PEERS.items() if not package]


def build_peer(build: Callable[[], Moe], package: str | None, device: torch.device) -> Moe:
    if package:
        require_cuda(device, package)
    return build()


class Floor(NamedTuple):
    forward: Work
    step: Work
    note: str


def matmul_floor(problem: MoeProblem) -> Floor:
    """The forward's two matmuls alone, and all six, as `torch.bmm` on evenly filled experts."""
    num_routes, emulated = problem.topk_ids.numel(), is_emulated(problem.x.dtype, problem.x.device)
    dtype = torch.float32 if emulated else problem.x.dtype
    w1, w2 = (stack.detach()[:num_routes].to(dtype) for stack in problem[3:5])
    rows = -(-num_routes // len(w1))
    x, z, a = (w1.new_empty(len(w1), rows, n).normal_() for n in (*w1.mT.shape[1:], w2.shape[2]))

    def forward() -> None:
        torch.bmm(x, w1.mT)
        torch.bmm(a, w2.mT)

    def step() -> None:
        forward()
        for left, right in ((x, w2), (x.mT, a), (z, w1), (z.mT, x)):
            torch.bmm(left, right)

    note = "in FP32, which this processor multiplies faster" if emulated else ""
    return Floor(forward, step if torch.is_grad_enabled() else forward, note)
