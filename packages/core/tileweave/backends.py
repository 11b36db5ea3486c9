"""Finds backends and picks one for a device."""

import logging
from functools import cache
from importlib.metadata import EntryPoint, entry_points

import torch

from tileweave_kernels.common.backend import Backend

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
_HAS_FP8 = ("auto", "torch", "triton")
_FIRST_WITH_FP8 = (8, 9)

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


def check_fp8_backend(fp8: str, name: str) -> None:
    if name not in _HAS_FP8:
        raise ValueError(f"fp8={fp8!r} is not built for backend={name!r}; use one of {_HAS_FP8}")


@cache
def fp8_backend(name: str, device: torch.device) -> str:
    """The name of the backend that runs FP8 experts. Only "torch" does on a GPU without FP8."""
    if name == "torch":
        return name
    if device.type == "cuda":
        if torch.version.hip or torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8:
            raise ValueError(
                f"fp8 needs an NVIDIA GPU of the Ada or Hopper generation or newer, and {device} "
                f"is a {torch.cuda.get_device_name(device)}; leave it out, or check the recipe "
                "slowly with backend='torch'"
            )
        return "triton"
    if name == "auto":
        _logger.warning(
            "backend 'auto' chose 'torch' for FP8 experts on %s: it emulates the recipe, which is "
            "for checking and not for speed",
            device,
        )
        return "torch"
    return name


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
