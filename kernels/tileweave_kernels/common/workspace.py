"""A pass's transient buffers, as offsets in one allocation."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from math import inf, prod
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from tileweave_plan.cache import PLANS_KEPT

type Shapes = dict[str, tuple[tuple[int, ...], torch.dtype]]

_ALIGNMENT = 256


class Placement(NamedTuple):
    shapes: Shapes
    names: tuple[str, ...]
    hosts: tuple[str, ...]
    offsets: tuple[int, ...]
    """For each buffer, the tensor that it lies in and its offset there in bytes."""
    num_bytes: int
    """Of the tensor "workspace"."""

    def addresses(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        """Of `tensors` and the buffers."""
        addresses = dict(zip(tensors, map(Tensor.data_ptr, tensors.values()), strict=True))
        starts = map(add, map(addresses.__getitem__, self.hosts), self.offsets)
        addresses.update(zip(self.names, starts, strict=True))
        return addresses

    def views(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`tensors` and the buffers."""
        views = dict(tensors)
        for name, host, offset in zip(self.names, self.hosts, self.offsets, strict=True):
            (shape, dtype), memory = self.shapes[name], tensors[host]
            room = memory.as_strided((memory.numel(),), (1,)).view(torch.uint8)[offset:]
            views[name] = room[: prod(shape) * dtype.itemsize].view(dtype).view(shape)
        return views

    def carve(self, memory: Tensor) -> dict[str, Tensor]:
        """The buffers alone, in `num_bytes` that the caller has allocated."""
        views = self.views({"workspace": memory})
        return {name: views[name] for name in self.shapes}


class Workspace:
    def __init__(
        self,
        device: torch.device,
        shapes: Callable[[int], Shapes],
        aliases: Mapping[str, str] | None = None,
        lifetimes: Mapping[str, range] | None = None,
        results: Mapping[str, int] | None = None,
    ) -> None:
        """
        Args:
            shapes: The buffers for a call of some size.
            aliases: Buffers that take another's place, as `tileweave_plan.reuse` has proved safe.
            lifetimes: The launches during which a buffer is in use; if absent, all. Buffers that
                are never in use together may overlap.
            results: The bytes of gapless results, in which buffers may lie until they are written.
        """
        self._device, self._shapes, self._aliases = device, shapes, aliases or {}
        self._lifetimes, self._results = lifetimes or {}, results or {}
        self.placement = lru_cache(PLANS_KEPT)(self._place)

    def allocate(self, size: int, tensors: dict[str, Tensor]) -> Placement:
        """Adds an uninitialised "workspace" to `tensors`."""
        placement = self.placement(size)
        memory = torch.empty(placement.num_bytes, dtype=torch.uint8, device=self._device)
        tensors["workspace"] = memory
        return placement

    def _place(self, size: int) -> Placement:
        shapes, end = self._shapes(size), 0
        sizes = {name: prod(shape) * dtype.itemsize for name, (shape, dtype) in shapes.items()}
        places: dict[str, tuple[str, int]] = {}
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if name not in self._aliases:
                sizes[name] += -sizes[name] % _ALIGNMENT
                host, offset = (
                    self._gap(name, sizes, places) if self._lifetimes else ("workspace", end)
                )
                places[name] = host, offset
                end = max(end, offset + sizes[name]) if host == "workspace" else end
        places |= {name: places[other] for name, other in self._aliases.items()}
        hosts, offsets = zip(*places.values(), strict=True) if places else ((), ())
        return Placement(shapes, tuple(places), hosts, offsets, end)

    def _gap(
        self, name: str, sizes: Mapping[str, int], places: Mapping[str, tuple[str, int]]
    ) -> tuple[str, int]:
        """The first place that nothing else uses during the buffer's lifetime."""
        always = range(2**31)
        life = self._lifetimes.get(name, always)
        idle = {
            n: size for n, size in self._results.items() if life.stop <= self._lifetimes[n].start
        }
        rivals = [
            (*place, sizes[other])
            for other, place in places.items()
            if (theirs := self._lifetimes.get(other, always)).start < life.stop
            and life.start < theirs.stop
        ]
        for host, room in (*idle.items(), ("workspace", inf)):
            offset = 0
            for _, start, size in sorted(rival for rival in rivals if rival[0] == host):
                if offset + sizes[name] > start:
                    offset = max(offset, start + size)
            if offset + sizes[name] <= room:
                break
        return host, offset
