"""`tileweave bench moe --ep N`: one MoE layer over N ranks, beside the frameworks' stock layers.

Every contender is a whole layer, router included, with the same weights. A step takes
as long as its slowest rank.
"""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from tileweave.transports import unavailable
from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error
from tileweave_recipes.bench.ep_layers import STOCK, Layer, Weights, tileweave_layer
from tileweave_recipes.bench.moe_peers import matmul_floor
from tileweave_recipes.bench.moe_problems import MoeShape, make_problem
from tileweave_recipes.bench.report import Result
from tileweave_recipes.bench.roster import OURS, PEER_SLACK
from tileweave_recipes.machine.launch import launch
from tileweave_recipes.machine.versions import missing_extra

_TRANSPORTS = ("collective", "push", "pull")
_WARM_UP_STEPS = 2


def check_layout(shape: MoeShape, ep: int, device_type: str) -> None:
    if shape.num_experts % ep or shape.top_k > shape.num_experts:
        raise ValueError(
            f"shape {shape.name} has {shape.num_experts} experts; --ep {ep} must divide that, and "
            f"K = {shape.top_k} must not exceed it"
        )
    if device_type == "cuda" and torch.cuda.device_count() < ep:
        raise ValueError(f"--ep {ep} needs {ep} GPUs, and there are {torch.cuda.device_count()}")


def measure(
    shape: MoeShape, ep: int, device_type: str, dtype: torch.dtype, rounds: int
) -> list[Result]:
    """`shape` has the tokens of one rank and the experts of all."""
    check_layout(shape, ep, device_type)
    os.environ["DS_ACCELERATOR"] = device_type
    if device_type == "cpu":  # Megatron would compile its small functions for a minute.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    return launch(ep, device_type, _measure_on_rank, shape, dtype, rounds)[0]


def _measure_on_rank(
    device: torch.device, shape: MoeShape, dtype: torch.dtype, rounds: int
) -> list[Result]:
    rank, ep = dist.get_rank(), dist.get_world_size()
    own_shape = shape._replace(num_experts=shape.num_experts // ep)
    problem = make_problem(own_shape, "even", dtype, device, seed=rank)
    router = torch.randn(shape.num_experts, shape.hidden_size, generator=torch.manual_seed(0))
    router = (router * shape.hidden_size**-0.5).to(device, dtype)
    weights = Weights(router, problem.gate_up_weight, problem.down_weight, shape.top_k)

    layers, notes = _build_layers(weights, device)
    steps = {name: partial(_step, layer, problem.x, problem.dy) for name, layer in layers.items()}
    notes |= _find_faults(steps, dtype, device)
    works: dict[str, Callable[[], object]] = {n: s for n, s in steps.items() if n not in notes}
    works["floor"] = matmul_floor(problem)[1]
    torch.manual_seed(rank)
    step_ms = _median_ms(works, problem.x, rounds)

    case, results = f"{shape.name} ep={ep}", []
    for name, ms in step_ms.items():
        figures = {"step_ms": ms, "of_floor": step_ms["floor"] / ms}
        if name.startswith(OURS):
            figures |= {f"vs_{peer}": step_ms[peer] / ms for peer in STOCK if peer in step_ms}
        results.append(Result(case, name, figures))
    return results + [Result(case, name, note=note) for name, note in notes.items()]


def _build_layers(
    weights: Weights, device: torch.device
) -> tuple[dict[str, Layer], dict[str, str]]:
    """The layers that can run here, and why the others cannot."""
    layers, notes = {OURS: tileweave_layer(weights, "auto")}, {}
    assert dist.group.WORLD is not None
    for transport in _TRANSPORTS:
        if obstacle := unavailable(transport, dist.group.WORLD, device):
            notes[f"{transport} transport"] = obstacle
        else:
            layers[f"{OURS} {transport}"] = tileweave_layer(weights, transport)
    for name, (package, build) in STOCK.items():
        if obstacle := missing_extra(package, name):
            notes[name] = obstacle
        else:
            layers[name] = build(weights)
    return layers, notes


def _step(layer: Layer, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    y = layer.forward(x)
    return y.detach(), torch.autograd.grad(y, [x, *layer.parameters], dy)[0]


def _find_faults(
    steps: Mapping[str, Callable[[], tuple[Tensor, Tensor]]],
    dtype: torch.dtype,
    device: torch.device,
) -> dict[str, str]:
    """Layers whose y or dx is not ours, so that only the same work is compared."""
    expected = steps[OURS]()
    errors = [max(map(relative_error, step(), expected)) for step in steps.values()]
    worst = _largest_over_ranks(torch.tensor(errors).nan_to_num(1.0).tolist(), device)
    return {
        name: f"differs from {OURS}: relative error {error:.2g}"
        for name, error in zip(steps, worst, strict=True)
        if error > PEER_SLACK * TOLERANCE[dtype]
    }


def _median_ms(
    works: Mapping[str, Callable[[], object]], x: Tensor, rounds: int
) -> dict[str, float]:
    """The contenders take turns, and all ranks make the same calls.

    Each sample has new tokens, as in training: a BLAS is faster on row counts that it has seen.
    """
    device = x.device
    synchronize = torch.get_device_module(device).synchronize
    calls = 1 if device.type == "cpu" else 10
    samples: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(_WARM_UP_STEPS + rounds):
        for name, work in works.items():
            x.detach().normal_()
            dist.barrier()
            synchronize()
            began = time.perf_counter()
            for _ in range(calls):
                work()
            synchronize()
            samples[name].append((time.perf_counter() - began) * 1e3 / calls)
    return {
        name: statistics.median(_largest_over_ranks(times[_WARM_UP_STEPS:], device))
        for name, times in samples.items()
    }


def _largest_over_ranks(values: list[float], device: torch.device) -> list[float]:
    tensor = torch.tensor(values, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()
