"""`tileweave bench npu`: the single-launch Ascend kernels beside the torch_npu calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import tileweave
from tileweave_bench.harness.cases import Case, run_cases
from tileweave_bench.harness.comparison import PEER_SLACK, Comparison
from tileweave_bench.harness.options import make_parser
from tileweave_bench.harness.results import OURS
from tileweave_bench.harness.timing import median_ms
from tileweave_bench.mhc import problems as mhc
from tileweave_bench.moe import problems as moe
from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error
from tileweave_recipes.commands.arguments import count
from tileweave_recipes.machine import devices, launch

LAUNCHES = {f"{OURS} megakernel": "megakernel", "torch_npu": "auto"}
_BF16, _CPU = torch.bfloat16, torch.device("cpu")

type Step = Callable[[str], Sequence[Tensor]]
"""Forward and backward, given the launch mode."""
type Timed = tuple[float, dict[str, float]]
"""How far the two are apart, and each one's ms a step."""


def main(argv: list[str]) -> int:
    parser = make_parser("npu", __doc__, "--rounds")
    add, shapes = parser.add_argument, [moe.SHAPES["dsv3-ep32"], moe.SHAPES["qwen3-30b"]]
    add("--shapes", nargs="*", type=moe.parse_shape, default=shapes, help="names, or T,H,I,E,K")
    add("--mhc", nargs="*", type=mhc.parse_shape, default=[(4096, 7168)], metavar="TxH")
    add("--ep", type=count, default=1, help="ranks, each with a shape's tokens and experts")
    args = parser.parse_args(argv)
    if (found := devices.count_devices("npu")) < args.ep:
        parser.error(f"this needs {args.ep} Ascend device(s), and the machine has {found}")
    cases = make_cases(args.shapes, args.mhc * (args.ep == 1), args.ep, args.rounds)
    device = devices.claim_device("npu", 0)
    return run_cases("npu", cases, device, _BF16, args.output_dir, ["torch-npu"])


def make_cases(
    moe_shapes: Sequence[moe.MoeShape], mhc_shapes: Sequence[tuple[int, int]], ep: int, rounds: int
) -> list[Case]:
    timers: dict[str, Callable[[torch.device], Timed]] = {
        f"{shape.name} ep={ep}": partial(time_moe, shape=shape, rounds=rounds)
        for shape in moe_shapes
    }
    for tokens, hidden in mhc_shapes:
        for form in mhc.FORMS:
            sizes, shifted = (tokens, 4, hidden), form == "shifted"
            timers[f"mhc {tokens}x{hidden} {form}"] = partial(_time_mhc, sizes, shifted, rounds)
    return [Case(name, partial(_measure, timer, ep), ()) for name, timer in timers.items()]


def _measure(timer: Callable[[torch.device], Timed], ep: int, comparison: Comparison) -> None:
    device = comparison.device
    ranks = launch.launch(ep, device.type, timer) if ep > 1 else [timer(device)]
    error = max(error for error, _ in ranks)
    comparison.check(next(iter(LAUNCHES)), error, PEER_SLACK * TOLERANCE[_BF16])
    comparison.record("step_ms", ranks[0][1])


def time_moe(device: torch.device, shape: moe.MoeShape, rounds: int) -> Timed:
    group = dist.group.WORLD if dist.is_initialized() else None
    rank, ep = (group.rank(), group.size()) if group else (0, 1)
    whole = shape._replace(num_experts=ep * shape.num_experts)
    ids = moe.make_routes(whole, "even", moe.seeded(_CPU, rank), _CPU)
    made = moe.make_problem(shape, "even", _BF16, _CPU, rank)._replace(topk_ids=ids)
    problem = moe.MoeProblem(*(tensor.to(device) for tensor in made)).to(_BF16)

    def step(mode: str) -> Sequence[Tensor]:
        transport = "push" if group and mode == "megakernel" else "auto"
        how: dict[str, Any] = {"backend": "npu", "launch": mode, "transport": transport}
        return problem.step(partial(tileweave.mega_moe, ep_group=group, **how))

    def slowest(ms: float) -> float:
        dist.all_reduce(most := torch.tensor(ms, device=device), dist.ReduceOp.MAX)
        return most.item()

    return _time(step, device, rounds, slowest if group else float)


def _time_mhc(
    sizes: tuple[int, int, int], shifted: bool, rounds: int, device: torch.device
) -> Timed:
    problem = mhc.make_problem(sizes, shifted, _BF16, _CPU)
    inputs: list[Any] = [t if t is None else t.to(device).requires_grad_() for t in problem]
    leaves = [tensor for tensor in inputs if tensor is not None]
    upstream = [torch.randn_like(y) for y in tileweave.mega_mhc(*inputs, backend="npu")]

    def step(mode: str) -> Sequence[Tensor]:
        outputs = tileweave.mega_mhc(*inputs, backend="npu", launch=mode)
        return *outputs, *mhc.join_scalars(torch.autograd.grad(outputs, leaves, upstream))

    return _time(step, device, rounds, float)


def _time(step: Step, device: torch.device, rounds: int, agree: Callable[[float], float]) -> Timed:
    """The errors are taken on the host, since the device has no FP64."""
    pairs = zip(*map(step, LAUNCHES.values()), strict=True)
    error = max(relative_error(ours.cpu(), theirs.cpu()) for ours, theirs in pairs)
    steps = {name: partial(step, mode) for name, mode in LAUNCHES.items()}
    times = median_ms(steps, device, rounds, agree=agree)
    tileweave.check()
    return error, times
