"""Runs expert parallelism for many steps with random counts, skew, delays and transports.

It fails on a wrong value, a wait that runs out, or memory that keeps growing:

    python tools/soak.py --steps 2000 --ranks 3
"""

import argparse
import random
import sys
import time
from functools import partial

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

import tileweave
from tileweave.transports import unavailable
from tileweave_kernels.reference.accuracy import TOLERANCE
from tileweave_kernels.reference.moe import moe_reference
from tileweave_recipes.machine.launch import RankError, launch

HIDDEN, WIDTH, LOCAL_EXPERTS, TOP_K, MOST_TOKENS = 64, 32, 3, 2, 400
TIMEOUT_SECONDS = 120
ALLOWED_GROWTH = 8 * 2**20
"""Bytes, between the middle of the run and its end. Caches of plans fill in the first half."""


class Step:
    """One layer's problem for the whole group. Every rank draws the same."""

    def __init__(self, draw: random.Random, device: torch.device, worst_case: bool) -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        choices = (0, 1, draw.randrange(30), draw.randrange(MOST_TOKENS))
        counts = [MOST_TOKENS if worst_case else draw.choice(choices) for _ in range(size)]
        self.tokens = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        self.experts = slice(rank * LOCAL_EXPERTS, (rank + 1) * LOCAL_EXPERTS)
        generator = torch.Generator().manual_seed(draw.getrandbits(60))
        normal, total = partial(torch.randn, generator=generator), sum(counts)
        # The first chance is that of a slot with no route.
        chances = (normal(size * LOCAL_EXPERTS + 1) * draw.choice((0, 1, 10))).softmax(0)
        ids = torch.multinomial(chances, total * TOP_K + 1, True, generator=generator)[1:] - 1
        self.ids = (ids * 0 if worst_case else ids).view(total, TOP_K).to(device)
        self.dy, *self.inputs = (
            tensor.to(device)
            for tensor in (
                normal(total, HIDDEN),
                normal(total, HIDDEN),
                normal(total, TOP_K),
                normal(size * LOCAL_EXPERTS, 2 * WIDTH, HIDDEN) / HIDDEN**0.5,
                normal(size * LOCAL_EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5,
            )
        )

    def share(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor[self.tokens if tensor.dim() == 2 else self.experts] for tensor in tensors]

    def forward(self, transport: str, backend: str) -> None:
        self.leaves = [tensor.requires_grad_() for tensor in self.share(self.inputs)]
        x, *others = self.leaves
        self.y = tileweave.mega_moe(
            x,
            self.ids[self.tokens],
            *others,
            ep_group=dist.group.WORLD,
            backend=backend,
            transport=transport,
            timeout=TIMEOUT_SECONDS,
        )

    def backward(self) -> float:
        """Returns the worst error of y and the four gradients against FP64."""
        results = [self.y, *torch.autograd.grad(self.y, self.leaves, self.dy[self.tokens])]
        wide = [tensor.detach().double().requires_grad_() for tensor in self.inputs]
        y = moe_reference(wide[0], self.ids, *wide[1:])
        expected = self.share([y, *torch.autograd.grad(y, wide, self.dy.double())])
        errors = torch.tensor(list(map(error_of, results, expected)))
        return float(errors.max())


def error_of(result: Tensor, expected: Tensor) -> float:
    """Relative, unless the norm is below one: a lone token's gradient may cancel to nothing."""
    return float(
        (result.detach() - expected.detach()).norm() / expected.detach().norm().clamp(min=1)
    )


def memory_in_use(device: torch.device) -> int:
    """Shared buffers count in full from the start, since their pages are touched only later."""
    process = psutil.Process()
    maps = process.memory_maps()
    shared = sum(entry.size - entry.rss for entry in maps if "tileweave-" in entry.path)
    on_device = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return process.memory_info().rss + shared + on_device


def soak(device: torch.device, num_steps: int, seed: int, backend: str) -> tuple[float, int]:
    """Returns this rank's worst error and by how many bytes its memory grew in the second half."""
    draw, own_draw = random.Random(seed), random.Random(seed + 1 + dist.get_rank())
    names = ("collective", "push", "pull")
    assert dist.group.WORLD is not None
    transports = [name for name in names if not unavailable(name, dist.group.WORLD, device)]

    def dawdle() -> None:
        if own_draw.random() < 0.05:
            time.sleep(own_draw.expovariate(100))

    worst, memory = 0.0, []
    for number in range(num_steps):
        if number == num_steps // 2:
            memory.append(memory_in_use(device))
        # Buffers grow by chance at first, and reach their limit just before memory is measured.
        worst_case = number == num_steps // 2 - 1
        chosen = transports if worst_case else draw.choices(transports, k=draw.randint(1, 2))
        layers = [Step(draw, device, worst_case) for _ in chosen]
        for layer, transport in zip(layers, chosen, strict=True):
            dawdle()
            layer.forward(transport, backend)
        for layer in draw.sample(layers, len(layers)):
            dawdle()
            if not (error := layer.backward()) < TOLERANCE[torch.float32]:
                raise RuntimeError(f"step {number} with {chosen} has a relative error of {error}")
            worst = max(worst, error)
    tileweave.check()
    return worst, memory_in_use(device) - memory[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    if min(args.steps, args.ranks) < 2:
        parser.error("--steps and --ranks must be at least 2")
    try:
        results = launch(args.ranks, args.device, soak, args.steps, args.seed, args.backend)
    except RankError as error:
        print(f"{error.details}{error}", file=sys.stderr)
        return 1
    worst, growth = map(max, zip(*results, strict=True))
    print(
        f"{args.steps} steps on {args.ranks} ranks: worst relative error {worst:.2g}, "
        f"memory grew by {growth / 2**20:.1f} MiB in the second half"
    )
    return int(growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
