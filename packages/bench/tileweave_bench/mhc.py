"""`tileweave bench mhc`: one boundary, forward and backward, beside its peers and its floor."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from tileweave_bench import mhc_peers
from tileweave_bench.arguments import use_tile_table
from tileweave_bench.cases import Case, run_cases
from tileweave_bench.compilers import peer_compilers
from tileweave_bench.mhc_check import MhcCheck
from tileweave_bench.mhc_peers import PEERS, Boundary
from tileweave_bench.moe_problems import seeded
from tileweave_bench.report import Result
from tileweave_bench.roster import FLOOR, OURS, Roster
from tileweave_bench.targets import mhc_targets
from tileweave_bench.timing import saved_bytes
from tileweave_kernels.mhc_interface import MhcInputs
from tileweave_recipes.commands.arguments import count

SHAPES = {"cuda": [(8192, 4096), (4096, 7168)], "cpu": [(1024, 512)]}
FORMS = ("classic", "shifted")
_COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 27}
_PACKAGES = ("megatron-core", "liger-kernel", "transformer-engine")


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a CUDA GPU; pass --device cpu")
    use_tile_table(parser, options.tile_table)
    device, dtype = torch.device(options.device), getattr(torch, options.dtype)
    builders = {OURS: mhc_peers.tileweave} | {name: PEERS[name] for name in options.peers}
    cases, problems, needed = [], {}, mhc_peers.needed_peers(device)
    for size, form in product(options.shape or SHAPES[device.type], options.forms):
        (num_tokens, hidden_size), shifted = size, form == "shifted"
        name = f"{num_tokens}x{hidden_size} {form}"
        shape = (num_tokens, options.streams, hidden_size)
        problems[name] = partial(random_inputs, shape, shifted, dtype, device)
        has_targets = size in SHAPES[device.type] and options.streams == 4
        targets = mhc_targets(hidden_size, shifted, device, needed) if has_targets else []
        run = partial(_measure_afresh, name, problems[name], builders, options.rounds)
        cases.append(Case(name, run, targets))
    # The peers may use tensor cores for the projection, as Tileweave does. On a CPU, the same
    # switch makes them slower.
    with _allow_tf32(device.type == "cuda" and dtype != torch.float32), peer_compilers(device):
        status = run_cases("mhc", cases, device, dtype, options.out, _PACKAGES)
        # Last, since the profiler may leave later launches slower.
        if options.profile and status == 0:
            for name, make in problems.items():
                print(f"{name}\n{_profile(make())}")
    return status


@contextmanager
def _allow_tf32(allowed: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, allowed
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tileweave bench mhc", description=__doc__)
    add = parser.add_argument
    add("--shape", type=parse_shape, action="append", metavar="TxH", help="tokens and hidden size")
    add("--streams", type=count, default=4)
    add("--forms", nargs="+", choices=FORMS, default=FORMS)
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--device", choices=SHAPES, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all of them")
    add("--rounds", type=count, default=9, help="samples for each median")
    add("--tile-table", type=Path)
    add("--profile", action="store_true", help="also print the time in each of our kernels")
    add("--out", type=Path, default=Path("outputs/bench"), help="folder for the report")
    return parser


def parse_shape(text: str) -> tuple[int, int]:
    if text.count("x") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 8192x4096")
    num_tokens, hidden_size = map(count, text.split("x"))
    return num_tokens, hidden_size


def random_inputs(
    shape: tuple[int, int, int], shifted: bool, dtype: torch.dtype, device: torch.device
) -> MhcInputs:
    num_tokens, n, hidden_size = shape
    normal = partial(torch.randn, generator=seeded(device, 0), device=device)
    return MhcInputs(
        normal(num_tokens, hidden_size, dtype=dtype),
        normal(shape, dtype=dtype),
        normal(num_tokens, n).sigmoid() if shifted else None,
        2 * normal(num_tokens, n).sigmoid(),
        normal(num_tokens, n, n).softmax(-1),
        normal(n * (n + 2), n * hidden_size) / (n * hidden_size) ** 0.5,
        torch.ones(3, device=device),
        normal(n * (n + 2)) / 2,
        1 + normal(hidden_size, dtype=dtype) / 4,
    )


def _measure_afresh(
    case: str,
    make: Callable[[], MhcInputs],
    builders: Mapping[str, Callable[..., Boundary]],
    rounds: int,
) -> list[Result]:
    # Keeps the peers' compiled code specialised to one shape, as it is in training.
    torch.compiler.reset()
    return measure(case, make(), builders, rounds)


def measure(
    case: str, inputs: MhcInputs, builders: Mapping[str, Callable[..., Boundary]], rounds: int
) -> list[Result]:
    """Times every contender whose results and gradients are right, and a plain copy, in turn."""
    num_tokens, n, hidden_size = inputs.residual.shape
    device = inputs.residual.device
    roster, check = Roster(case, device, failed="did not run"), MhcCheck(inputs)
    boundaries, checks, steps = {}, {}, {}
    for name, build in builders.items():
        roster.announce(name)
        with roster.attempt(name):
            boundaries[name] = boundary = build(inputs)
            errors = check.errors(boundary)
            roster.judge_error(name, max(errors.values()), inputs.residual.dtype)
            checks[name] = {"kept_bytes_a_token": _kept_bytes(boundary) / num_tokens} | errors
            steps[name] = check.step(boundary)
    source = torch.randn(_COPY_BYTES[device.type] // 4, device=device)
    copy = partial(torch.empty_like(source).copy_, source)
    forward_ms = roster.median_ms({name: b.forward for name, b in boundaries.items()}, rounds)
    step_ms = roster.median_ms({FLOOR: copy, **steps}, rounds)

    # The forward reads and writes n + 1 values a column. The backward reads twice as many.
    unit_bytes = (n + 1) * num_tokens * hidden_size * inputs.residual.element_size()
    bytes_per_ms = 2 * source.nbytes / step_ms.pop(FLOOR)
    floor = {"forward_ms": 2 * unit_bytes / bytes_per_ms, "step_ms": 5 * unit_bytes / bytes_per_ms}
    results = [Result(case, FLOOR, floor, f"copy at {bytes_per_ms / 1e6:.0f} GB/s")]
    best_peer = min((ms for name, ms in step_ms.items() if name != OURS), default=None)
    for name, ms in step_ms.items():
        figures = {"forward_ms": forward_ms[name], "step_ms": ms}
        figures["times_floor"] = ms / floor["step_ms"]
        figures |= {"times_tileweave": ms / step_ms[OURS]} if OURS in step_ms else {}
        figures |= {"vs_best_peer": best_peer / ms} if best_peer else {}
        results.append(Result(case, name, figures | checks[name], boundaries[name].note))
    return results + roster.absentees()


def _kept_bytes(boundary: Boundary) -> int:
    """What the backward needs beyond the inputs and the results."""
    own: list[Tensor] = [*boundary.leaves]
    return saved_bytes(lambda: own.extend(boundary.forward()), own)


def _profile(inputs: MhcInputs, num_steps: int = 10) -> str:
    step = MhcCheck(inputs).step(mhc_peers.tileweave(inputs))
    with torch.profiler.profile() as profile:
        for _ in range(num_steps):
            step()
    on_gpu = inputs.residual.is_cuda
    times = {
        event.key: event.self_device_time_total if on_gpu else event.self_cpu_time_total
        for event in profile.key_averages()
        if (event.device_type == torch.autograd.DeviceType.CUDA) == on_gpu
    }
    slowest = sorted(times, key=times.__getitem__, reverse=True)[:12]
    return "\n".join(f"{times[name] / num_steps:10.1f} us  {name}" for name in slowest)
