"""Starts a pass's kernels from argument templates, into which a call only puts addresses and sizes.

Triton's front end, which inspects every argument, compiles them once. After that it is used only
to interpret them, to compile them for another GPU, or to let a profiler's hooks see them.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import knobs
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from tileweave_kernels.common.workspace import Placement
from tileweave_kernels.triton import interpreting
from tileweave_kernels.triton.cache_keys import hash_callees_first
from tileweave_kernels.triton.offline import compiling_only

_INTERPRETED, _RUNTIME = interpreting(), knobs.runtime
_FUSED = {"enable_fp_fusion": True}
"""Multiply-adds are always fused: Triton's default is due to change, and results with it."""
_NO_WORKSPACE = Placement({}, (), (), (), 0)
_DESCRIPTORS_KEPT = 256

_captured: dict[int, Sequence[Tensor]] = {}
"""Tables that a CUDA graph reads, which must outlive their executable."""


@dataclass(frozen=True)
class Pointer:
    """To a call's tensor or a buffer of its workspace. Its dtype and alignment never change."""

    name: str
    offset: int = 0
    """In bytes."""


@dataclass(frozen=True)
class Size:
    """An integer of the call. The kernel must mark it `do_not_specialize`."""

    name: str


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Its first axis has `count` times `shape[0]` entries."""

    name: str
    count: int | Size
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]

    def of(self, base: Any, count: int) -> TensorDescriptor:
        shape = [count * self.shape[0], *self.shape[1:]]
        return _Descriptor(base, shape, [*self.strides], [*self.block])


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks would repeat what made the operand a `TensorMap`."""


class _Address(int):
    data_ptr = int.__int__


class Kernel(NamedTuple):
    function: Any
    num_programs: int | Size
    arguments: tuple[Any, ...]
    """Constants, tensors that the executable owns, the templates above, and tuples of these."""
    options: Mapping[str, int] = {}


def through_triton(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    hash_callees_first(kernel)
    kernel[grid](*arguments, **_FUSED, **options)


class Launches:
    def __init__(
        self, kernels: Sequence[Kernel], device: torch.device, tables: Sequence[Tensor] = ()
    ) -> None:
        """`tables` are the storages of the kernels' own tensors on the device."""
        self.kernels, self._device, self._index = (
            kernels,
            device,
            device.index if device.type == "cuda" else None,
        )
        self._tables = tables if device.type == "cuda" else ()
        self._direct: _DirectLaunches | None = None

    def start(
        self,
        tensors: Mapping[str, Tensor],
        sizes: Mapping[str, Any],
        placement: Placement = _NO_WORKSPACE,
        before: Callable[[], object] | None = None,
    ) -> None:
        """All kernels are compiled and loaded, and then `before` is called, before any starts.

        `sizes` may also hold tensors in pinned host memory, whose addresses Triton looks up.
        """
        if self._index is not None and self._index != torch.cuda.current_device():
            with torch.cuda.device(self._index):
                return self.start(tensors, sizes, placement, before)
        is_real = not (_INTERPRETED or compiling_only())
        if is_real and self._direct is None:
            filled = self._filled(tensors, sizes, placement)
            self._direct = _DirectLaunches(self.kernels, filled, self._device)
        if before:
            before()
        if self._tables:
            self._hold()
        enter, leave = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
        if is_real and not (getattr(enter, "calls", enter) or getattr(leave, "calls", leave)):
            self._direct.start(placement.addresses(tensors), sizes)  # type: ignore[union-attr]
            return None
        for function, grid, arguments, options in self._filled(tensors, sizes, placement):
            if grid:
                through_triton(function, (grid,), *arguments, **options)

    def _hold(self) -> None:
        """Keeps the tables' memory from being reused while a stream or a graph may read it."""
        if torch.cuda.is_current_stream_capturing():
            _captured[id(self._tables)] = self._tables
        else:
            stream = torch.cuda.current_stream(self._device)
            for table in self._tables:
                table.record_stream(stream)

    def _filled(
        self, tensors: Mapping[str, Tensor], sizes: Mapping[str, Any], placement: Placement
    ) -> list[Any]:
        """The kernels with tensors in place of their templates, as the front end takes them."""
        if self._device.type == "meta" and not compiling_only():
            raise RuntimeError("meta tensors cannot be launched on; enter `compile_only` first")
        return [*map(partial(_fill, placement.views(tensors), sizes), self.kernels)]


def _fill(views: Mapping[str, Tensor], sizes: Mapping[str, Any], value: Any) -> Any:
    """As a nested function it would refer to itself, and keep a workspace alive."""
    match value:
        case Pointer(name, 0):
            return views[name]
        case Pointer(name, offset):
            first = views[name].storage_offset() + offset // views[name].itemsize
            return views[name].as_strided((1,), (1,), first)
        case Size(name):
            return sizes[name]
        case TensorMap():
            return value.of(views[value.name], _fill(views, sizes, value.count))
        case tuple():
            return getattr(value, "_make", tuple)(map(partial(_fill, views, sizes), value))
    return value


class _DirectLaunches:
    """A call's values lie in one dictionary. Templates are filled in kind by kind, each from
    earlier entries."""

    def __init__(
        self, kernels: Sequence[Kernel], filled: Sequence[Kernel], device: torch.device
    ) -> None:
        self._device = device
        self._constants: dict[Any, Any] = {}
        self._offsets: dict[str, tuple[str, int]] = {}
        self._descriptors: dict[str, tuple[Any, ...]] = {}
        self._singles: dict[str, Hashable] = {}
        self._tuples: dict[str, Any] = {}
        self._launches = []
        for kernel, (function, _, arguments, options) in zip(kernels, filled, strict=True):
            hash_callees_first(function)
            compiled = function.run(*arguments, grid=None, warmup=True, **_FUSED, **options)
            run = compiled.run  # This loads the kernel, and so sets its `function`.
            encodings = getattr(compiled.metadata, "tensordesc_meta", None) or ()
            self._encodings = iter(encodings)
            if encodings:
                run = _launcher_of_encoded(compiled, kernel.arguments)
            loaded = (compiled.function, compiled.packed_metadata, None, None, None)
            grid = map(self._key, (kernel.num_programs, 1, 1, Size("stream")))
            keys = (*grid, *map(self._constant, loaded), *map(self._key, kernel.arguments))
            self._launches.append((run, itemgetter(*keys)))
        self._stream = partial(driver.active.get_current_stream, driver.active.get_current_device())

    def start(self, addresses: dict[str, int], sizes: Mapping[str, Any]) -> None:
        values = {**self._constants, **addresses, **sizes, "stream": self._stream()}
        for key, (name, offset) in self._offsets.items():
            values[key] = values[name] + offset
        for key, (describe, name, count) in self._descriptors.items():
            values[key] = describe(values[name], values[count])
        for key, inner in self._singles.items():
            values[key] = (values[inner],)
        for key, pick in self._tuples.items():
            values[key] = pick(values)
        for run, pick in self._launches:
            run(*pick(values))

    def _constant(self, value: Any) -> int:
        self._constants[id(value)] = value
        return id(value)

    def _key(self, value: Any) -> Hashable:
        """Under which the dictionary is going to hold `value`."""
        match value:
            case Pointer(name, 0) | Size(name):
                return name
            case Pointer(name, offset):
                self._offsets[key := repr(value)] = name, offset
            case TensorMap(name, count):
                how = next(self._encodings, None)
                describe = lru_cache(_DESCRIPTORS_KEPT)(partial(_encode, value, how))
                self._descriptors[key := repr((value, how))] = describe, name, self._key(count)
            case (only,):
                self._singles[key := repr(value)] = self._key(only)
            case tuple():
                keys = [*map(self._key, value)]
                self._tuples[key := repr(keys)] = itemgetter(*keys)
            case Tensor() if value.device == self._device:
                return self._constant(value.data_ptr())
            case _:
                return self._constant(value)
        return key


def _encode(template: TensorMap, how: Any, address: int, count: int) -> Any:
    """`how` is the compiler's choice of swizzle and box, or None on a GPU that has no TMA."""
    descriptor = template.of(_Address(address), count)
    if how is None:
        return descriptor
    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)  # Triton 3.8 adds one.
    return tuple(make_tensordesc_arg(descriptor, how, *unused))


def _launcher_of_encoded(compiled: Any, arguments: Sequence[Any]) -> Any:
    """Takes descriptors from `_encode`. The kernel's own would encode them at every launch."""
    source, metadata = copy(compiled.src), compiled.metadata._replace(tensordesc_meta=None)
    source.signature = dict(source.signature)
    for name, value in zip(compiled.src.signature, arguments, strict=True):
        if isinstance(value, TensorMap):
            axes = len(value.shape)
            source.signature[name] = ("nvTmaDesc", *["i32"] * axes, *["i64"] * axes)
    return driver.active.launcher_cls(source, metadata)
