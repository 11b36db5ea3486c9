"""Finds backends and picks one for a device."""

import logging
from functools import cache
from importlib.metadata import EntryPoint, entry_points

import torch

from tileweave_kernels.common.backend import Backend
from tileweave_plan.mhc.graph import MhcSpec
from tileweave_plan.moe import MoeSpec

_GROUP = "tileweave.backends"
# Ours are no entry points, since a checkout that was never installed has none.
_BUILT_IN = {
    "torch": "tileweave_kernels.torch:TorchBackend",
    "native": "tileweave_kernels.native:NativeBackend",
    "triton": "tileweave_kernels.triton:TritonBackend",
    "npu": "tileweave_kernels.npu:NpuBackend",
    "torch-ascend910b": "tileweave_kernels.npu:TorchAscendBackend",
}
_PREFERRED = {"cpu": "native", "cuda": "triton", "npu": "npu"}

_logger = logging.getLogger("tileweave")


@cache
def _registered() -> dict[str, EntryPoint]:
    built_in = {name: EntryPoint(name, value, _GROUP) for name, value in _BUILT_IN.items()}
    return built_in | {point.name: point for point in entry_points(group=_GROUP)}


def backend_names() -> list[str]:
    return sorted(_registered())


@cache
def load_backend(name: str) -> Backend:
    if name not in _registered():
        raise ValueError(f"backend={name!r} is unknown; use 'auto' or one of {backend_names()}")
    return _registered()[name].load()()


def check_backend(name: str, fp8: str | None) -> None:
    """Refuses what it can before the device is known."""
    backend = load_backend(name)
    if fp8 and (
        lacking := backend.moe.lacks(MoeSpec(1, 1, 1, 1, 1, fp8=fp8), torch.device("meta"))
    ):
        raise ValueError(f"backend={name!r} is not built for {lacking}")


def select_backend(
    name: str, device: torch.device, spec: MoeSpec | MhcSpec | None = None
) -> Backend:
    """The backend called `name`, or for "auto" the best one. A named backend never falls back."""
    backend = load_backend(_choose(device) if name == "auto" else name)
    if reason := backend.unavailable(device):
        raise ValueError(f"backend={backend.name!r} cannot run: {reason}")
    if isinstance(spec, MhcSpec):
        lacking = backend.mhc.lacks(spec, device)
    else:
        lacking = backend.moe.lacks(spec, device) if spec else None
    # On a GPU, PyTorch's operators are too slow for anybody to want them unasked.
    if lacking and name == "auto" and device.type != "cuda":
        _warn_once(backend.name, device, lacking.partition(";")[0])
        return select_backend("torch", device, spec)
    if lacking:
        raise ValueError(f"backend={backend.name!r} is not built for {lacking}")
    return backend


@cache
def _warn_once(name: str, device: torch.device, lacking: str) -> None:
    _logger.warning(
        "backend 'auto' chose 'torch' on %s, which is for checking and not for speed: "
        "%r is not built for %s",
        *(device, name, lacking),
    )


@cache
def _choose(device: torch.device) -> str:
    name = _PREFERRED.get(device.type)
    level, reason = logging.INFO, f"it has dedicated kernels for {device.type} tensors"
    if name is None:
        name, reason = "torch", f"there are no dedicated kernels for {device.type} tensors"
    elif why_not := load_backend(name).unavailable(device):
        name, level, reason = "torch", logging.WARNING, f"{name!r} cannot run: {why_not}"
    _logger.log(level, "backend 'auto' chose %r on %s: %s", name, device, reason)
    return name
