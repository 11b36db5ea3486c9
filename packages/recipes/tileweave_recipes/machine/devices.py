"""The kinds of device that a job can run on."""

import os
import platform
import re
import resource
import sys
from pathlib import Path

import torch

COMMUNICATION = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
"""The process group backend of each device type."""


def default_device_type() -> str:
    return next((kind for kind in ("cuda", "npu") if count_devices(kind)), "cpu")


def count_devices(device_type: str) -> int:
    """How many accelerators of this type are on this machine."""
    module = getattr(torch, device_type, None)
    return module.device_count() if module and module.is_available() else 0


def claim_device(device_type: str, local_rank: int) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    # A scheduler may show each rank its own device and no other.
    device = torch.device(device_type, local_rank if count_devices(device_type) > 1 else 0)
    torch.get_device_module(device).set_device(device)
    return device


def device_name(device_type: str) -> str:
    """A virtual machine may name only a processor's brand, so its numbers and vectors follow."""
    if device_type != "cpu":
        return torch.get_device_module(device_type).get_device_name()
    able = torch.cpu.get_capabilities()
    listing = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    numbers = dict(re.findall(r"^(?:cpu |CPU )?(family|model|part)\s*: (\w+)", listing, re.M))
    details = [*map(" ".join, numbers.items()), torch.backends.cpu.get_cpu_capability()]
    details += [name.upper() for name in ("avx512_bf16", "amx_bf16", "bf16") if able.get(name)]
    return f"{able.get('cpu_name') or platform.machine()} ({', '.join(details)})"


def total_memory(device_type: str) -> int:
    """Bytes of one accelerator, or of the host."""
    if device_type == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return torch.get_device_module(device_type).get_device_properties(0).total_memory


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: by tensors on an accelerator, by the whole process on a CPU."""
    if device.type == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return torch.get_device_module(device).max_memory_allocated(device)
