"""`tileweave bench moe --ep N`: one MoE layer over N ranks, beside the frameworks' stock layers.

Every contender is a whole layer, router included, with the same weights. A step takes
as long as its slowest rank.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from tileweave.transports import unavailable
from tileweave.transports.session import session_for
from tileweave_bench.harness.comparison import Comparison, WrongResult
from tileweave_bench.harness.precision import peer_dtypes
from tileweave_bench.harness.results import FLOOR, OURS
from tileweave_bench.harness.timing import Work, median_ms
from tileweave_bench.moe.ep_layers import STOCK, Layer, Weights, tileweave_layer
from tileweave_bench.moe.peers import matmul_floor
from tileweave_bench.moe.problems import TRANSPORTS, MoeShape, make_problem
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_recipes.machine.launch import RankError, launch
from tileweave_recipes.machine.versions import missing_extra

_COLLECTIVE = f"{OURS} collective"
_TIMEOUT_SECONDS = 300


def check_layout(shape: MoeShape, ep: int, device_type: str) -> None:
    if not shape.has_backward:
        raise ValueError(f"--ep {ep} times a forward and a backward, and {shape.name} has none")
    if shape.num_experts % ep or shape.top_k > shape.num_experts:
        raise ValueError(
            f"shape {shape.name} has {shape.num_experts} experts; --ep {ep} must divide that, and "
            f"K = {shape.top_k} must not exceed it"
        )
    if device_type == "cuda" and torch.cuda.device_count() < ep:
        raise ValueError(f"--ep {ep} needs {ep} GPUs, and there are {torch.cuda.device_count()}")


def measure(shape: MoeShape, ep: int, dtype: torch.dtype, rounds: int, result: Comparison) -> None:
    """`shape` has the tokens of one rank and the experts of all.

    A contender that raises, crashes or hangs on one rank leaves the others waiting. So it ends all
    ranks, and new ones start without it.
    """
    os.environ["DS_ACCELERATOR"] = device_type = result.device.type
    with tempfile.NamedTemporaryFile() as file:
        turns = Path(file.name)
        job = partial(_measure_on_rank, shape, dtype, rounds, turns)
        while True:
            turns.write_text("\n")
            try:
                first, *_ = launch(ep, device_type, job, result, timeout_seconds=_TIMEOUT_SECONDS)
                return vars(result).update(vars(first))
            except RankError as error:
                if not (culprit := turns.read_text().splitlines()[-1]):
                    raise
                result.drop(culprit, error)


def _measure_on_rank(
    shape: MoeShape,
    dtype: torch.dtype,
    rounds: int,
    turns: Path,
    device: torch.device,
    comparison: Comparison,
) -> Comparison:
    """Each rank adds a line to `turns` as it starts on a contender."""
    rank, ep = dist.get_rank(), dist.get_world_size()
    own_shape = shape._replace(num_experts=shape.num_experts // ep)
    problem = make_problem(own_shape, "even", dtype, device, seed=rank)
    router = torch.randn(shape.num_experts, shape.hidden_size, generator=torch.manual_seed(0))
    router = (router * shape.hidden_size**-0.5).to(device, dtype)
    copies = {each: problem.to(each) for each in peer_dtypes(dtype, device).values()}
    weights = {d: Weights(router.to(d), *p[3:5], shape.top_k) for d, p in copies.items()}
    floor = matmul_floor(problem)

    def slowest(value: float) -> float:
        tensor = torch.tensor(value, device=device).nan_to_num(torch.inf)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.item()

    def begin(name: str) -> None:
        with turns.open("a") as file:
            print(name, file=file)
        dist.barrier()

    def prepare(name: str) -> None:
        # New tokens, as in training: a BLAS is faster on row counts that it has seen.
        for each in copies.values():
            each.x.detach().normal_()
        begin(name)

    steps: dict[str, Work] = {FLOOR: floor.step}
    expected = None
    for name, (build, each) in _builders(comparison, dtype, device).items():
        if name not in comparison.dropped:
            begin(name)
            steps[name] = step = partial(
                _step, build(weights[each]), copies[each].x, copies[each].dy
            )
            results = step()
            expected = expected or results
            try:
                comparison.check(name, slowest(max(map(relative_error, results, expected))), dtype)
            except WrongResult as error:
                comparison.drop(name, error)
    steps = {name: step for name, step in steps.items() if name not in comparison.dropped}
    torch.manual_seed(rank)
    comparison.record("step_ms", median_ms(steps, device, rounds, prepare, slowest, warm=False))
    comparison.notes[FLOOR] = floor.note
    if _COLLECTIVE in steps:
        begin(_COLLECTIVE)
        comparison.figures[_COLLECTIVE] |= _traffic(
            steps[_COLLECTIVE], copies[dtype].x, weights[dtype]
        )
    begin("")
    return comparison


def _traffic(step: Work, x: Tensor, weights: Weights) -> dict[str, float]:
    """Counts what a rank sends in a step, and sets it beside x, y, dy and dx for each route."""
    assert dist.group.WORLD is not None
    wire = session_for(dist.group.WORLD, x.device, _TIMEOUT_SECONDS).over_group
    before = wire.num_bytes_sent
    step()
    ids = (x.float() @ weights.router.float().T).topk(weights.top_k).indices
    num_routes = int((ids // len(weights.down) != dist.get_rank()).sum())
    totals = torch.tensor([wire.num_bytes_sent - before, num_routes], device=x.device)
    dist.all_reduce(totals)
    sent, by_route = totals[0].item(), max(totals[1].item(), 1) * 4 * x[0].nbytes
    return {"sent_mib": sent / dist.get_world_size() / 2**20, "of_bytes_by_route": sent / by_route}


def _builders(
    comparison: Comparison, dtype: torch.dtype, device: torch.device
) -> dict[str, tuple[Callable[[Weights], Layer], torch.dtype]]:
    """The layers that can run here. The first one's y and dx are what the others must give."""
    assert dist.group.WORLD is not None
    ours = {OURS: partial(tileweave_layer, transport="auto")}
    for transport in TRANSPORTS:
        if reason := unavailable(transport, dist.group.WORLD, device):
            comparison.dropped[f"{transport} transport"] = f"not run: {reason}"
        else:
            ours[f"{OURS} {transport}"] = partial(tileweave_layer, transport=transport)
    if device.type == "cuda" and f"{OURS} push" in ours:
        ours[f"{OURS} push staged"] = partial(tileweave_layer, transport="push", launch="staged")
    builders: dict[str, tuple[Callable[[Weights], Layer], torch.dtype]]
    builders = {name: (build, dtype) for name, build in ours.items()}
    for name, (package, build) in STOCK.items():
        if reason := missing_extra(package, name):
            comparison.dropped[name] = f"not run: {reason}"
        else:
            builders |= {name + s: (build, each) for s, each in peer_dtypes(dtype, device).items()}
    return builders


def _step(layer: Layer, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    y = layer.forward(x)
    return y.detach(), torch.autograd.grad(y, [x, *layer.parameters], dy)[0]
