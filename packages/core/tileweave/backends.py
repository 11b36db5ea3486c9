"""Finds backends and picks one for a device."""

import logging
from functools import cache
from importlib.metadata import EntryPoint, entry_points

import torch

from tileweave_kernels.backend import Backend

_GROUP = "tileweave.backends"
# A checkout that was never installed has no entry points, so ours are also listed here.
_BUILT_IN = {
    "torch": "tileweave_kernels.torch:TorchBackend",
    "triton": "tileweave_kernels.triton:TritonBackend",
    "npu": "tileweave_kernels.npu:NpuBackend",
    "torch-ascend910b": "tileweave_kernels.torch.ascend:TorchAscendBackend",
}
_PREFERRED = {"cuda": "triton", "npu": "npu"}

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


@cache
def select_backend(name: str, device: torch.device) -> Backend:
    """The backend called `name`, or for "auto" the best one. A named backend never falls back."""
    if name == "auto":
        name, reason = _choose(device)
        _logger.info("backend 'auto' chose %r on %s: %s", name, device, reason)
    backend = load_backend(name)
    if obstacle := backend.unavailable(device):
        raise ValueError(f"backend={name!r} cannot run: {obstacle}")
    return backend


def _choose(device: torch.device) -> tuple[str, str]:
    preferred = _PREFERRED.get(device.type)
    if preferred is None:
        return "torch", f"there are no dedicated kernels for {device.type} tensors"
    if obstacle := load_backend(preferred).unavailable(device):
        return "torch", obstacle
    return preferred, f"it has dedicated kernels for {device.type} tensors"
