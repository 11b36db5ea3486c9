"""`tileweave bench mhc`: one boundary, forward and backward, beside its peers and its floor."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tileweave_kernels.mhc_interface import MhcInputs
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.reference.mhc import mhc_reference
from tileweave_recipes.bench import mhc_peers
from tileweave_recipes.bench.arguments import count
from tileweave_recipes.bench.mhc_peers import PEERS, Boundary
from tileweave_recipes.bench.report import Result, write_report
from tileweave_recipes.bench.timing import Work, median_ms, saved_bytes

_SHAPES = {"cuda": [(8192, 4096), (4096, 7168)], "cpu": [(1024, 512)]}
_FORMS = ("classic", "shifted")
_COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 27}
_CHECKED_TOKENS = 64


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a CUDA GPU; pass --device cpu")
    device, dtype = torch.device(options.device), getattr(torch, options.dtype)
    builders = {"tileweave": mhc_peers.tileweave} | {name: PEERS[name] for name in options.peers}
    # The peers may use tensor cores for the projection, as Tileweave does.
    torch.backends.cuda.matmul.allow_tf32 = dtype != torch.float32
    results = []
    for num_tokens, hidden_size in options.shape or _SHAPES[device.type]:
        # Keeps the peers' compiled code specialised to one shape, as it is in training.
        torch.compiler.reset()
        for form in options.forms:
            shape = (num_tokens, options.streams, hidden_size)
            inputs = random_inputs(shape, form == "shifted", dtype, device)
            case = f"{num_tokens}x{hidden_size} {form}"
            results += measure(case, inputs, builders, options.rounds)
            if options.profile:
                print(f"{case}\n{_profile(mhc_peers.tileweave(inputs), inputs)}")
    write_report("mhc", results, "step_ms", device, options.out)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tileweave bench mhc", description=__doc__)
    add = parser.add_argument
    add("--shape", type=_shape, action="append", metavar="TxH", help="tokens and hidden size")
    add("--streams", type=count, default=4)
    add("--forms", nargs="+", choices=_FORMS, default=_FORMS)
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--device", choices=_SHAPES, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all of them")
    add("--rounds", type=count, default=9, help="samples for each median")
    add("--profile", action="store_true", help="also print the time in each of our kernels")
    add("--out", type=Path, default=Path("outputs/bench"), help="folder for the report")
    return parser


def _shape(text: str) -> tuple[int, int]:
    if text.count("x") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 8192x4096")
    num_tokens, hidden_size = map(count, text.split("x"))
    return num_tokens, hidden_size


def random_inputs(
    shape: tuple[int, int, int], shifted: bool, dtype: torch.dtype, device: torch.device
) -> MhcInputs:
    num_tokens, n, hidden_size = shape
    normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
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


def measure(
    case: str, inputs: MhcInputs, builders: dict[str, Callable[..., Boundary]], rounds: int
) -> list[Result]:
    """Times every contender that runs, and a plain copy, in turn."""
    device = inputs.residual.device
    source = torch.randn(_COPY_BYTES[device.type] // 4, device=device)
    work: dict[str, Work] = {"copy": partial(torch.empty_like(source).copy_, source)}
    checks, failures = {}, []
    for name, build in builders.items():
        try:
            boundary = build(inputs)
            step = _step(boundary, inputs)
            step()
        except Exception as error:
            if name == "tileweave":
                raise
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            failures.append(Result(case, name, note=f"did not run: {reason}"))
        else:
            work |= {name: step, f"{name} forward": boundary.forward}
            checks[name] = _check(boundary, inputs)
    times = median_ms(work, device, rounds)

    # The forward reads and writes n + 1 values a column. The backward reads twice as many.
    num_tokens, n, hidden_size = inputs.residual.shape
    unit_bytes = (n + 1) * num_tokens * hidden_size * inputs.residual.element_size()
    bytes_per_ms = 2 * source.nbytes / times["copy"]
    floor = {"forward_ms": 2 * unit_bytes / bytes_per_ms, "step_ms": 5 * unit_bytes / bytes_per_ms}
    results = [Result(case, "floor", floor, f"copy at {bytes_per_ms / 1e6:.0f} GB/s")]
    for name, check in checks.items():
        figures = {
            "forward_ms": times[f"{name} forward"],
            "step_ms": times[name],
            "times_floor": times[name] / floor["step_ms"],
            "times_tileweave": times[name] / times["tileweave"],
        }
        results.append(Result(case, name, figures | check))
    return results + failures


def _step(boundary: Boundary, inputs: MhcInputs) -> Work:
    """Forward and backward. As in a model, only a shifted chain sends `pre_mix` a gradient."""

    def used() -> tuple[Tensor, ...]:
        outputs = boundary.forward()
        return outputs if inputs.previous_pre_mix is not None else (outputs[0], *outputs[2:])

    grads = [torch.randn_like(output) for output in used()]
    return lambda: torch.autograd.grad(used(), boundary.leaves, grads)


def _check(boundary: Boundary, inputs: MhcInputs) -> dict[str, float]:
    """The largest error of a result against FP64, and what is kept beyond inputs and results."""
    outputs: list[Tensor] = []
    own = [*boundary.leaves]

    def forward() -> None:
        outputs.extend(boundary.forward())
        own.extend(outputs)

    kept = saved_bytes(forward, own) / len(inputs.residual)
    first = [None if x is None else x[:_CHECKED_TOKENS] for x in inputs[:5]]
    wide: list[Any] = [None if x is None else x.double() for x in (*first, *inputs[5:])]
    expected = mhc_reference(*wide)
    errors = [
        relative_error(actual[:_CHECKED_TOKENS].reshape(wanted.shape), wanted)
        for actual, wanted in zip(outputs, expected, strict=True)
    ]
    return {"kept_bytes_a_token": kept, "error": max(errors)}


def _profile(boundary: Boundary, inputs: MhcInputs, num_steps: int = 10) -> str:
    step = _step(boundary, inputs)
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
