"""Linear layers and the SwiGLU FFN, split over a tensor-parallel group."""

import zlib

import torch
from torch import Tensor, nn
from torch.nn import functional

from tileweave_deepspeed import tensor_parallel


def seeded_weight(name: str, seed: int, std: float, *shape: int) -> Tensor:
    """The whole of a weight. It depends on its name, and not on the layout or the kernels."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(shape).normal_(std=std, generator=generator)


def enter_shards(x: Tensor, tp: int) -> Tensor:
    """Marks a replicated tensor that each rank uses for its own part of a sum."""
    return tensor_parallel.sum_backward(x) if tp > 1 else x


def leave_shards(x: Tensor, tp: int) -> Tensor:
    return tensor_parallel.sum_forward(x) if tp > 1 else x


class Linear(nn.Module):
    """Holds 1/tp of axis `dim` of a weight [outputs, inputs], or 1/tp of each of its `parts`."""

    def __init__(
        self, inputs: int, outputs: int, tp: int = 1, dim: int = 0, parts: int = 1
    ) -> None:
        super().__init__()
        self.whole_shape, self.tp, self.dim, self.parts = (outputs, inputs), tp, dim, parts
        shape = [outputs, inputs]
        shape[dim] //= tp
        self.weight = nn.Parameter(torch.empty(shape))

    def load_shard(self, whole: Tensor, tp_rank: int) -> None:
        shards = whole.unflatten(self.dim, (self.parts, self.tp, -1))
        shard = shards.select(self.dim + 1, tp_rank % self.tp)
        self.weight.data.copy_(shard.reshape(self.weight.shape))
        # DeepSpeed's gradient norm counts a weight without this tag on one rank only.
        self.weight.tensor_model_parallel = self.tp > 1  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


class SwiGlu(nn.Module):
    def __init__(self, hidden_size: int, width: int, limit: float | None, tp: int) -> None:
        super().__init__()
        self.swiglu_limit, self.tp = limit, tp
        self.gate_up_proj = Linear(hidden_size, 2 * width, tp, parts=2)
        self.down_proj = Linear(width, hidden_size, tp, dim=1)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(enter_shards(x, self.tp)).chunk(2, dim=-1)
        if (limit := self.swiglu_limit) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return leave_shards(self.down_proj(functional.silu(gate) * up), self.tp)
