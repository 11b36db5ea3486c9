"""Compares a contender's y and four gradients with the reference, in the next wider dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tileweave_bench.moe_problems import MoeProblem
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.reference.moe import moe_reference


@torch.enable_grad()
def expected_results(problem: MoeProblem, num_pieces: int = 1) -> list[Tensor]:
    """What `MoeProblem.step` should return in grad mode. More pieces take less memory."""
    wide = torch.float64 if problem.x.dtype == torch.float32 else torch.float32

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().to(wide).requires_grad_()

    gate_up, down = leaf(problem.gate_up_weight), leaf(problem.down_weight)
    pieces = (tensor.chunk(num_pieces) for tensor in (*problem[:3], problem.dy))
    by_token, by_expert = [], [torch.zeros_like(gate_up), torch.zeros_like(down)]
    for x, ids, weights, dy in zip(*pieces, strict=True):
        piece = MoeProblem(leaf(x), ids, leaf(weights), gate_up, down, dy.to(wide))
        *results, gate_up_grad, down_grad = piece.step(moe_reference)
        by_token.append(results)
        by_expert[0] += gate_up_grad
        by_expert[1] += down_grad
    return [*map(torch.cat, zip(*by_token, strict=True)), *by_expert]


def largest_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The weights' gradients may come as one matrix for each expert, gate and up first."""
    if not torch.is_grad_enabled():
        expected = expected[:1]
    elif results[-1].dim() == 2:
        middle = 3 + len(expected[-1])
        results = [
            *results[:3],
            *(torch.stack([*m]) for m in (results[3:middle], results[middle:])),
        ]
    return max(relative_error(*pair) for pair in zip(results, expected, strict=True))
