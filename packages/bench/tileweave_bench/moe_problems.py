"""The shapes that `tileweave bench moe` times, and random data for them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ROUTINGS = ("even", "skewed")


class MoeShape(NamedTuple):
    name: str
    num_tokens: int
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int

    @property
    def operations(self) -> int:
        """Of a step."""
        forward = 6 * self.num_tokens * self.top_k * self.hidden_size * self.intermediate_size
        return 3 * forward if self.has_backward else forward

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
    MoeShape("decode-1", 1, 1024, 512, 32, 8),
    MoeShape("decode-8", 8, 1024, 512, 32, 8),
)
DECODE_SHAPES = CPU_SHAPES[2:]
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
