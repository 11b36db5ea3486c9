"""`tileweave doctor`: what is installed and present, and whether it computes the right results."""

import argparse
import platform
from collections.abc import Iterator
from functools import partial

import torch

from tileweave import backends
from tileweave_bench import self_checks
from tileweave_bench.harness.precision import use_ieee_fp32
from tileweave_bench.mhc.problems import FORMS
from tileweave_bench.moe.problems import TRANSPORTS
from tileweave_bench.qualify.runner import qualification_status
from tileweave_bench.self_checks import Finding, judge, mhc_error, moe_error
from tileweave_recipes.machine import devices, launch
from tileweave_recipes.machine.versions import installed_version
from tileweave_recipes.planning.estimate import format_bytes
from tileweave_recipes.trainers import framework_names, load_framework

_DISTRIBUTIONS = ("tileweave", "torch", "triton", "numpy", "hydra-core")
_OPTIONAL = ("megatron-core", "deepspeed", "transformers", "transformer-engine", "torch-npu")
_NUM_RANKS = 2
_TIMEOUT_SECONDS = 300


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="tileweave doctor",
        description="List versions, devices and frameworks, then check every backend and transport "
        "against an FP64 reference. The exit status is 1 if a check fails.",
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda", "npu"), help="default: an accelerator, if there is one"
    )
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="to check in"
    )
    parser.add_argument("--no-transports", action="store_true", help="start no other process")
    arguments = parser.parse_args(argv)

    use_ieee_fp32()
    device_type = arguments.device or devices.default_device_type()
    if device_type != "cpu" and not devices.count_devices(device_type):
        parser.error(f"--device {device_type}: this machine has no such device")
    dtype = getattr(torch, arguments.dtype)
    _list("Versions", _versions())
    _list("Devices", _devices())
    _list("Frameworks", _frameworks())
    device = devices.claim_device(device_type, 0)
    _list("Qualification", _qualification(device_type))
    num_failed = _list(f"Backends on {device}, {arguments.dtype}", _backends(device, dtype))
    if not arguments.no_transports:
        enough = devices.count_devices(device_type) >= _NUM_RANKS
        ranks_on = device_type if enough else "cpu"
        title = f"Transports between {_NUM_RANKS} {ranks_on} ranks, {arguments.dtype}"
        num_failed += _list(title, _transports(ranks_on, dtype))
    print(f"{num_failed} check(s) failed." if num_failed else "No check failed.")
    return int(num_failed > 0)


def _list(title: str, rows: Iterator[tuple[str, object]]) -> int:
    """Prints each row as it comes, and returns how many are of checks that failed."""
    print(title, flush=True)
    num_failed = 0
    for name, text in rows:
        print(f"  {name:<29} {text}", flush=True)
        num_failed += getattr(text, "status", None) == "FAILED"
    print()
    return num_failed


def _versions() -> Iterator[tuple[str, str]]:
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for name in (*_DISTRIBUTIONS, *_OPTIONAL):
        yield name, installed_version(name) or "not installed"


def _devices() -> Iterator[tuple[str, str]]:
    vectors = torch.backends.cpu.get_cpu_capability()
    memory = format_bytes(devices.total_memory("cpu"))
    yield "cpu", f"{torch.get_num_threads()} thread(s), {vectors}, {memory}"
    for kind in ("cuda", "npu"):
        for index in range(devices.count_devices(kind)):
            card = torch.get_device_module(kind).get_device_properties(index)
            arch = [f"sm_{card.major}{card.minor}"] if kind == "cuda" else []
            yield f"{kind}:{index}", ", ".join([card.name, *arch, format_bytes(card.total_memory)])


def _frameworks() -> Iterator[tuple[str, str]]:
    for name in framework_names():
        try:
            reason = load_framework(name).unavailable()
        except ImportError as error:
            reason = str(error)
        yield name, f"unavailable: {reason}" if reason else "installed"


def _qualification(device_type: str) -> Iterator[tuple[str, str]]:
    yield "device", devices.device_name(device_type)
    try:
        yield "kernels", qualification_status(device_type)
    except Exception as error:  # The checks below say more about kernels that do not compile.
        yield "kernels", f"unknown: {error}"


def _backends(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Finding]]:
    for name in backends.backend_names():
        try:
            backend = backends.load_backend(name)
            reason = backend.unavailable(device)
        except Exception as error:
            yield name, Finding("FAILED", f"it does not load: {error!r}")
            continue
        if caveat := getattr(backend, "caveat", None):
            yield name, Finding("note", caveat)
        if reason:
            yield name, Finding("unavailable", reason)
            continue
        yield f"{name} moe", judge(partial(moe_error, device, dtype, backend=name), dtype)
        for form in FORMS:
            measure = partial(mhc_error, device, dtype, form == "shifted", backend=name)
            yield f"{name} mhc {form}", judge(measure, dtype)


def _transports(device_type: str, dtype: torch.dtype) -> Iterator[tuple[str, Finding]]:
    """Each gets fresh ranks, so that one that fails or hangs says nothing about the next."""
    for name in TRANSPORTS:
        try:
            findings = launch.launch(
                _NUM_RANKS,
                device_type,
                self_checks.check_transport,
                dtype,
                name,
                preload=[self_checks.__name__],
                timeout_seconds=_TIMEOUT_SECONDS,
            )
        except launch.RankError as error:
            findings = [Finding("FAILED", str(error))]
        yield name, min(findings, key=lambda finding: finding.status == "ok")
