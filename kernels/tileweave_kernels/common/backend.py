"""What a backend provides. One is registered under the `tileweave.backends` entry point group."""

from functools import cached_property
from pkgutil import resolve_name
from typing import Any, Protocol

import torch

from tileweave_kernels.common.mhc import MhcKernels
from tileweave_kernels.common.moe_program import MoeKernels


class Backend(Protocol):
    """Constructed with no arguments. Heavy imports wait until `moe` or `mhc` is first read."""

    name: str

    def unavailable(self, device: torch.device) -> str | None:
        """Why this backend cannot run on `device` and what to do about it, or None if it can."""

    @property
    def moe(self) -> MoeKernels: ...

    @property
    def mhc(self) -> MhcKernels: ...


def lazily(kernels: str) -> Any:
    """A backend's `moe` or `mhc`: an instance of "module:Class" in this package."""
    return cached_property(lambda _: resolve_name(f"tileweave_kernels.{kernels}")())
