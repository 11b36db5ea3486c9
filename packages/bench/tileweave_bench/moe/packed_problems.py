"""Random quantised experts with a LoRA, and the right results for them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tileweave import Lora, Packed
from tileweave_bench.moe.problems import MoeShape, make_problem, reference_dtype, seeded
from tileweave_kernels.reference.moe import moe_reference
from tileweave_plan.sizes import ceil_div

RANK = 8


class Quantisation(NamedTuple):
    format: str
    block: tuple[int, int]
    scale_dtype: torch.dtype


PUBLISHED = {
    "mxfp4": Quantisation("mxfp4", (1, 32), torch.uint8),
    "int4": Quantisation("int4", (1, 32), torch.bfloat16),
    "nf4": Quantisation("nf4", (1, 64), torch.float32),
    "fp8": Quantisation("fp8", (128, 128), torch.float32),
}
"""Each format as checkpoints have it."""
_LARGEST = {"mxfp4": 6, "int4": 8, "nf4": 1, "fp8": 448}
_E4M3_NAN, _EXPONENT_BIAS = 127, 127


def random_stack(
    shape: Sequence[int], kind: Quantisation, dtype: torch.dtype, device: torch.device, seed: int
) -> Packed:
    """With values of the usual size for its width."""
    (name, block, scale_dtype), (experts, rows, width) = kind, shape
    generator = seeded(device, seed)
    size = (experts, rows, width // (1 if name == "fp8" else 2))
    codes = torch.randint(256, size, generator=generator, dtype=torch.uint8, device=device)
    if name == "fp8":
        codes = codes.masked_fill(codes & 127 == _E4M3_NAN, 0).view(torch.float8_e4m3fn)
    blocks = (experts, *map(ceil_div, (rows, width), block))
    scales = 1 + 2 * torch.rand(blocks, generator=generator, device=device)
    scales /= _LARGEST[name] * width**0.5
    scales = scales.log2().round() + _EXPONENT_BIAS if scale_dtype == torch.uint8 else scales
    return Packed(codes, scales.to(scale_dtype), name, block=block, dtype=dtype)


class LoraProblem(NamedTuple):
    """A `MoeProblem` with frozen weights, and then the factors."""

    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    gate_up_weight: Tensor
    down_weight: Tensor
    dy: Tensor
    gate_up_b: Tensor
    gate_up_a: Tensor
    down_b: Tensor
    down_a: Tensor

    def expanded(self) -> "LoraProblem":
        gate_up, down = (stack.dequantize() for stack in self[3:5])  # type: ignore[attr-defined]
        return self._replace(gate_up_weight=gate_up, down_weight=down)

    def forward(self, moe: Callable[..., Tensor]) -> Tensor:
        """Without grad mode there is no LoRA either, as when a base model generates."""
        lora = Lora(self.gate_up_a, self.gate_up_b), Lora(self.down_a, self.down_b)
        return moe(*self[:5], lora=lora if torch.is_grad_enabled() else None)

    def step(self, moe: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        """y, and in grad mode the gradients of x, the routing weights and the factors."""
        y, leaves = self.forward(moe), (self.x, self.topk_weights, *self[6:])
        return (y.detach(), *torch.autograd.grad(y, leaves, self.dy)) if y.requires_grad else (y,)

    def expected_results(self) -> tuple[Tensor, ...]:
        """Of an expanded problem."""
        wide = reference_dtype(self.x.dtype)
        tensors = [t.detach().to(wide).requires_grad_(t.requires_grad) for t in (self.x, *self[2:])]
        return LoraProblem(tensors[0], self.topk_ids, *tensors[1:]).step(moe_reference)


def make_lora_problem(
    shape: MoeShape, routing: str, format: str, dtype: torch.dtype, device: torch.device
) -> LoraProblem:
    plain, generator = make_problem(shape, routing, dtype, device), seeded(device, 1)
    stacks = [random_stack(plain[n].shape, PUBLISHED[format], dtype, device, n) for n in (3, 4)]
    factors = [
        plain.x.new_empty(size).normal_(0, std, generator=generator).requires_grad_()
        for experts, outputs, inputs in (stack.shape for stack in stacks)
        for size, std in (((experts, outputs, RANK), 0.1), ((experts, RANK, inputs), inputs**-0.5))
    ]
    return LoraProblem(*plain[:3], stacks[0], stacks[1], plain.dy, *factors)
