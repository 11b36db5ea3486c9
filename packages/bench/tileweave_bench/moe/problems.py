"""The shapes that `tileweave bench moe` times, random data for them, and the right results."""

import argparse
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.reference.moe import moe_reference
from tileweave_recipes.commands.arguments import count

ROUTINGS = ("even", "skewed")
LAUNCHES = ("staged", "megakernel")
TRANSPORTS = ("collective", "push", "pull")


class MoeShape(NamedTuple):
    name: str
    num_tokens: int
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int

    @property
    def forward_operations(self) -> int:
        return 6 * self.num_tokens * self.top_k * self.hidden_size * self.intermediate_size

    @property
    def operations(self) -> int:
        """Of a step."""
        return self.forward_operations * (3 if self.has_backward else 1)

    @property
    def has_backward(self) -> bool:
        return self not in DECODE_SHAPES


GPU_SHAPES = (
    MoeShape("dsv3-ep32", 4096, 7168, 2048, 8, 8),
    MoeShape("dsv3-ep8", 8192, 7168, 2048, 32, 8),
    MoeShape("qwen3-30b", 8192, 2048, 768, 128, 8),
    MoeShape("fine-7b", 24576, 1536, 256, 128, 8),
    MoeShape("small-batch", 512, 2048, 768, 128, 8),
)
WIDE_SHAPES = GPU_SHAPES[:2]
"""Their experts are wide enough for the matmuls' inner loops to decide the time."""
CPU_SHAPES = (
    MoeShape("cpu", 1024, 512, 256, 32, 4),
    MoeShape("granite-1b", 256, 1024, 512, 32, 8),
    MoeShape("granite-1b-2048", 2048, 1024, 512, 32, 8),
    MoeShape("few-wide", 640, 1024, 384, 12, 4),
    MoeShape("decode-1", 1, 1024, 512, 32, 8),
    MoeShape("decode-8", 8, 1024, 512, 32, 8),
)
DECODE_SHAPES = CPU_SHAPES[-2:]
"""Granite 1B's experts while it generates. Their step is a forward alone."""
SHAPES = {shape.name: shape for shape in (*GPU_SHAPES, *CPU_SHAPES)}
SHAPE_OF_KIND = {
    "wide": "dsv3-ep32",
    "narrow": "qwen3-30b",
    "fine": "fine-7b",
    "small": "small-batch",
    "fp8": "dsv3-ep32",
}
"""Where the tile sweep times each kind of tile."""


def parse_shape(text: str) -> MoeShape:
    if text in SHAPES:
        return SHAPES[text]
    if text.count(",") != 4:
        raise argparse.ArgumentTypeError(f"{text!r} is neither T,H,I,E,K nor one of {[*SHAPES]}")
    return MoeShape(text, *map(count, text.split(",")))


class MoeProblem(NamedTuple):
    """The five arguments of `mega_moe`, then the gradient of its result."""

    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    gate_up_weight: Tensor
    down_weight: Tensor
    dy: Tensor

    @property
    def leaves(self) -> tuple[Tensor, ...]:
        return self.x, self.topk_weights, self.gate_up_weight, self.down_weight

    def to(self, dtype: torch.dtype) -> "MoeProblem":
        """The same values on new leaves. The routing weights stay in FP32, or become FP64."""
        x, gate_up, down = (t.detach().to(dtype).requires_grad_() for t in (self.x, *self[3:5]))
        weights = self.topk_weights.detach().to(torch.promote_types(dtype, torch.float32))
        return MoeProblem(
            x, self.topk_ids, weights.requires_grad_(), gate_up, down, self.dy.to(dtype)
        )

    def step(self, moe: Callable[..., Tensor], leaves: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        """y, and in grad mode the gradients of `leaves`: the problem's own, unless given."""
        y = moe(*self[:5])
        if not torch.is_grad_enabled():
            return (y,)
        return y.detach(), *torch.autograd.grad(y, leaves or self.leaves, self.dy)


def seeded(device: torch.device, seed: int) -> torch.Generator:
    """Meta tensors have no generator of their own, and take the CPU's."""
    return torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed)


def make_routes(
    shape: MoeShape, routing: str, generator: torch.Generator, device: torch.device
) -> Tensor:
    """With "even" routing each token picks K different experts at random. With "skewed" routing
    each slot picks expert e with a chance in proportion to 1 / (e + 1), so a token may repeat one.
    """
    chances = torch.ones(shape.num_experts, device=device)
    if routing == "skewed":
        chances /= chances.cumsum(0)
    repeats = routing == "skewed" or shape.top_k > shape.num_experts
    chances = chances.expand(shape.num_tokens, -1)
    return torch.multinomial(chances, shape.top_k, repeats, generator=generator)


def make_problem(
    shape: MoeShape, routing: str, dtype: torch.dtype, device: torch.device, seed: int = 0
) -> MoeProblem:
    _, tokens, hidden, width, experts, top_k = shape
    generator = seeded(device, seed)

    def normal(*size: int, std: float = 1.0) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device).normal_(0, std, generator=generator)

    ids = make_routes(shape, routing, generator, device)
    problem = MoeProblem(
        normal(tokens, hidden),
        ids,
        normal(tokens, top_k).float().softmax(-1),
        normal(experts, 2 * width, hidden, std=hidden**-0.5),
        normal(experts, hidden, width, std=width**-0.5),
        normal(tokens, hidden),
    )
    for leaf in problem.leaves:
        leaf.requires_grad_()
    return problem


def reference_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float32 else torch.float32


@torch.enable_grad()
def expected_results(problem: MoeProblem, num_pieces: int = 1) -> list[Tensor]:
    """What `MoeProblem.step` should return in grad mode. More pieces take less memory."""
    wide = reference_dtype(problem.x.dtype)
    gate_up, down = (stack.detach().to(wide) for stack in problem[3:5])
    pieces = (tensor.chunk(num_pieces) for tensor in (*problem[:3], problem.dy))
    by_token, by_expert = [], [torch.zeros_like(gate_up), torch.zeros_like(down)]
    for x, ids, weights, dy in zip(*pieces, strict=True):
        piece = MoeProblem(x, ids, weights, gate_up, down, dy).to(wide)
        *results, gate_up_grad, down_grad = piece.step(moe_reference)
        by_token.append(results)
        by_expert[0] += gate_up_grad
        by_expert[1] += down_grad
    return [*map(torch.cat, zip(*by_token, strict=True)), *by_expert]


def largest_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Of y alone, or with the gradients. The weights' may come as a matrix for each expert."""
    if len(results) == 1:
        expected = expected[:1]
    elif results[-1].dim() == 2:
        middle = 3 + len(expected[-1])
        results = [
            *results[:3],
            *(torch.stack([*m]) for m in (results[3:middle], results[middle:])),
        ]
    return max(relative_error(*pair) for pair in zip(results, expected, strict=True))
