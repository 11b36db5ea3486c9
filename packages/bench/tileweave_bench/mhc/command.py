"""`tileweave bench mhc`: one boundary, forward and backward, beside its peers and its floor."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import product

import torch
from torch import Tensor

from tileweave_bench.harness.cases import Case, run_cases
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.harness.compilers import peer_compilers
from tileweave_bench.harness.options import make_parser, parse
from tileweave_bench.harness.precision import coarser, peer_dtypes, training_dtype
from tileweave_bench.harness.results import FLOOR, OURS, is_ours
from tileweave_bench.harness.timing import saved_bytes
from tileweave_bench.mhc import peers, problems
from tileweave_bench.mhc.peers import PEERS
from tileweave_bench.mhc.problems import FORMS, SHAPES, Boundary, MhcCheck, MhcProblem
from tileweave_recipes.commands.arguments import count

_COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 27}
_PACKAGES = ("megatron-core", "liger-kernel", "transformer-engine")


def main(argv: list[str]) -> int:
    parser = make_parser("mhc", __doc__)
    add = parser.add_argument
    add("--shape", type=problems.parse_shape, action="append", metavar="TxH", help="tokens x width")
    add("--streams", type=count, default=4)
    add("--forms", nargs="+", choices=FORMS, default=FORMS)
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all of them")
    add("--profile", action="store_true", help="also print the time in each of our kernels")
    args = parse(parser, argv)
    device, dtype = args.device, args.dtype
    builders = {OURS: peers.tileweave} | {name: PEERS[name] for name in args.peers}
    cases, makers = [], {}
    for size, form in product(args.shape or SHAPES[device.type], args.forms):
        name, shape = f"{size[0]}x{size[1]} {form}", (size[0], args.streams, size[1])
        makers[name] = make = partial(
            problems.make_problem, shape, form == "shifted", dtype, device
        )
        is_standard = size in SHAPES[device.type] and args.streams == 4
        targets = None if is_standard and dtype == training_dtype(device) else ()
        cases.append(Case(name, partial(measure, make, builders, args.rounds), targets))
    with peer_compilers(device):
        status = run_cases("mhc", cases, device, dtype, args.output_dir, _PACKAGES)
    # Last, since the profiler may leave later launches slower.
    if args.profile and status == 0:
        for name, make in makers.items():
            print(f"{name}, ten steps\n{_profile(make())}")
    return status


def measure(
    make: Callable[[], MhcProblem],
    builders: Mapping[str, Callable[[MhcProblem], Boundary]],
    rounds: int,
    comparison: Comparison,
) -> None:
    """Times every contender whose results and gradients are right, and a plain copy, in turn."""
    torch.compiler.reset()  # Keeps compiled code specialised to one shape, as it is in training.
    problem, device = make(), comparison.device
    residual, check = problem.residual, MhcCheck(problem)
    if residual.is_cuda:  # The peers may use tensor cores for the projection, as Tileweave does.
        torch.backends.cuda.matmul.allow_tf32 = residual.dtype != torch.float32
    forwards, steps = {}, {}
    dtypes = peer_dtypes(residual.dtype, device, memory_bound=True)
    for (suffix, dtype), (name, build) in product(dtypes.items(), builders.items()):
        if suffix and is_ours(name):
            continue
        with comparison.attempt(name := name + suffix):
            boundary = build(problem.to(dtype))
            comparison.check(name, check.error(boundary), coarser(dtype, residual.dtype))
            comparison.figures[name]["kept_bytes_a_token"] = _kept_bytes(boundary) / len(residual)
            comparison.notes[name] = boundary.note
            forwards[name], steps[name] = boundary.forward, check.step(boundary)
    source = torch.randn(_COPY_BYTES[device.type] // 4, device=device)
    steps[FLOOR] = partial(torch.empty_like(source).copy_, source)
    comparison.time("forward_ms", forwards, rounds)
    comparison.time("step_ms", steps, rounds)

    # The forward reads and writes n + 1 values a column. The backward reads twice as many.
    bytes_per_ms = 2 * source.nbytes / comparison.figures[FLOOR]["step_ms"]
    unit_ms = (residual.nbytes + problem.previous_output.nbytes) / bytes_per_ms
    comparison.figures[FLOOR] = {"forward_ms": 2 * unit_ms, "step_ms": 5 * unit_ms}
    comparison.notes[FLOOR] = f"copy at {bytes_per_ms / 1e6:.0f} GB/s"


def _kept_bytes(boundary: Boundary) -> int:
    """What the backward needs beyond the inputs and the results."""
    own: list[Tensor] = [*boundary.leaves]
    return saved_bytes(lambda: own.extend(boundary.forward()), own)


def _profile(problem: MhcProblem) -> str:
    step = MhcCheck(problem).step(peers.tileweave(problem))
    with torch.profiler.profile() as profile:
        for _ in range(10):
            step()
    order = "self_device_time_total" if problem.residual.is_cuda else "self_cpu_time_total"
    return profile.key_averages().table(sort_by=order, row_limit=16)
