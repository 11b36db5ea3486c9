"""One forward and backward of a program without autograd, for self-tests, tuning and compiling."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tileweave_kernels.common.moe import GRADS, Tensors
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe.graph import PARAMETERS, layouts


def run_step(
    run: Callable[..., Tensors],
    tensors: Mapping[str, Tensor],
    accumulate: bool = False,
    **fields: Any,
) -> Tensors:
    """`run` is like `MoeProgram.run`. `tensors` are both passes' inputs and the stacks' gradients.

    Returns all the results.
    """
    x, grads = tensors["x"], {name: t for name, t in tensors.items() if name in GRADS}
    inputs = {name: tensor for name, tensor in tensors.items() if name not in (*grads, "ids", "dy")}
    y = torch.empty_like(x)
    kept = run("forward", inputs | {"ids": tensors["ids"], "y": y}, **fields)
    results = {"dx": torch.empty_like(x), "dweights": torch.empty_like(tensors["weights"])} | grads
    run(
        "backward", inputs | kept | results | {"dy": tensors["dy"]}, accumulate=accumulate, **fields
    )
    return {"y": y} | results


def random_step(spec: MoeSpec, device: torch.device, seed: int = 0, num_ranks: int = 1) -> Tensors:
    """Tensors for `run_step`. On the meta device it draws nothing."""
    generator, dtype = torch.Generator().manual_seed(seed), getattr(torch, spec.dtype)
    source = device if device.type == "meta" else "cpu"

    def normal(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device=source)
        return (values * (shape[-1] ** -0.5 if len(shape) == 3 else 1)).to(device)

    scores = normal(spec.num_tokens, max(num_ranks * spec.num_experts, spec.top_k))
    weights, ids = scores.topk(spec.top_k)
    tensors = {name: normal(spec.num_tokens, spec.hidden_size).to(dtype) for name in ("x", "dy")}
    for name, (_, halves, height, width, _) in layouts(spec).items():
        if name in PARAMETERS and height * width:
            tensors[name] = normal(spec.num_experts, halves * height, width).to(dtype)
            tensors[f"d{name}"] = torch.empty_like(tensors[name])
    return tensors | {"ids": ids, "weights": weights}
