"""Finds backends and picks one for a device."""

import logging
from functools import cache
from importlib.metadata import EntryPoint, entry_points

import torch

from tileweave_kernels.backend import Backend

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
_REACHES_PEERS = {"torch": ("cpu",), "native": ("cpu",), "triton": ("cpu", "cuda")}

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
        name = _choose(device)
    backend = load_backend(name)
    if obstacle := backend.unavailable(device):
        raise ValueError(f"backend={name!r} cannot run: {obstacle}")
    return backend


def reaches_peers(name: str, device: torch.device) -> bool:
    """Whether the backend can push and pull. A plug-in cannot, whatever it derives from."""
    return device.type in _REACHES_PEERS.get(name, ())


def is_built_in(name: str) -> bool:
    """A plug-in is asked for no more than its interface has, whatever it derives from."""
    return name == "auto" or name in _BUILT_IN


def _choose(device: torch.device) -> str:
    name = _PREFERRED.get(device.type)
    level, reason = logging.INFO, f"it has dedicated kernels for {device.type} tensors"
    if name is None:
        name, reason = "torch", f"there are no dedicated kernels for {device.type} tensors"
    elif obstacle := load_backend(name).unavailable(device):
        name, level, reason = "torch", logging.WARNING, f"{name!r} cannot run: {obstacle}"
    _logger.log(level, "backend 'auto' chose %r on %s: %s", name, device, reason)
    return name
