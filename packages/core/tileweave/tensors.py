"""Makes sure, in every pass, that a tensor's memory is what a kernel takes it to be."""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from operator import add, attrgetter, call, le, mul
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from tileweave_kernels.common.moe import ALIGNMENT

ACTIVATION_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MOST_ROWS = 2**30
"""Of routes or tokens in a call. The kernels number them, with their padding, in 32 bits."""

layout_of = attrgetter("shape", "dtype", "device")
_nbytes_of = attrgetter("nbytes")
_keys_of = torch._C._dispatch_keys
_plain_keys: set[int] = set()
"""Of ordinary tensors. Any other dispatch key, such as that of a lazily negated view, of autograd's
zero tensor or of a subclass, may mean that the values are not the bytes in storage."""


class Guard:
    """Tells cheaply whether tensors are like some that have been checked."""

    def __init__(self, tensors: Sequence[Tensor], free_axes: Sequence[int | None]) -> None:
        """`free_axes` counts each tensor's leading axes that may change in size. None is for a
        tensor that is read in place, so that its strides and alignment must stay too."""
        pairs = [*zip(tensors, free_axes, strict=True)]
        self._checks = [_check_like(tensor, free) for tensor, free in pairs]
        self._is_plain = all(map(is_plain, tensors))
        if self._is_plain:
            self._contiguous = [free is not None or t.is_contiguous() for t, free in pairs]
            self._misalignments = [t.data_ptr() % ALIGNMENT * (free is None) for t, free in pairs]
            self._gaps = [(_span(t) - t.nbytes) * (free is None) for t, free in pairs]
            self._itemsizes = [tensor.itemsize for tensor in tensors]

    def matches(self, tensors: Sequence[Any]) -> bool:
        """Compares the types, dispatch keys, dtypes, devices, `requires_grad` and those sizes."""
        # Torch's check aborts the process on a nested tensor.
        is_nested = any(map(getattr, tensors, repeat("is_nested"), repeat(False)))
        return not is_nested and all(map(call, self._checks, tensors))

    def is_ready(self, tensors: Sequence[Tensor]) -> bool:
        """Whether `make_readable` would leave alone these tensors, which match."""
        if not self._is_plain:
            return False
        starts = map(mul, map(Tensor.storage_offset, tensors), self._itemsizes)
        ends = map(add, starts, map(add, map(_nbytes_of, tensors), self._gaps))
        storages = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
        return (
            [*map(Tensor.is_contiguous, tensors)] == self._contiguous
            and [*map(ALIGNMENT.__rmod__, map(Tensor.data_ptr, tensors))] == self._misalignments
            and all(map(le, ends, storages))
        )


def _check_like(tensor: Tensor, free: int | None) -> Callable[[Any], bool]:
    """Each tensor gets its own, since a joint check fails on a tensor that is given twice."""
    sizes: Any = [[None] * (free or 0) + [*tensor.shape[free or 0 :]]]
    strides: Any = [[*tensor.stride()] if free is None else [None] * tensor.dim()]
    guards: Any = TensorGuards  # Its type stub leaves out the tensors.
    return guards(tensor, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int):
            raise TypeError(f"{name}={count!r} must be an integer")
        if count < 1:
            raise ValueError(f"{name}={count} must be at least 1")


def check_dense(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor")
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "is nested" if tensor.is_nested else f"has layout {tensor.layout}"
        raise TypeError(f"{name} {kind}; pass a dense tensor")


def check_unchanged(
    tensors: Sequence[Tensor | None], layouts: Sequence[Any], labels: Sequence[str]
) -> None:
    """`layouts` are the shapes, dtypes and devices that an earlier pass saw. ZeRO 3, for one,
    releases a weight by giving it other `.data`."""
    for tensor, layout, label in zip(tensors, layouts, labels, strict=True):
        if tensor is not None and (found := layout_of(tensor)) != layout:
            now, before = (
                f"{tuple(shape)} of {dtype} on {on}" for shape, dtype, on in (found, layout)
            )
            raise RuntimeError(
                f"{label} is {now}, and in the forward it was {before}; restore it before each "
                "pass that reads it"
            )


def make_readable(
    tensors: dict[str, Tensor], labels: Mapping[str, str], strided: frozenset[str] = frozenset()
) -> None:
    """Replaces by a copy each tensor that is not plain memory, or that is not contiguous and
    aligned unless it is among `strided`. `labels` has the names that the caller knows them by."""
    for name, tensor in tensors.items():
        label = labels.get(name, name)
        check_storage(tensor, label)
        if not (is_plain(tensor) or is_plain(tensor := tensor.clone())):
            check_dense(label, tensor)
            raise TypeError(
                f"{label} is a {type(tensor).__name__} with {_keys_of(tensor)}, whose values the "
                "kernels cannot read; pass a plain tensor"
            )
        if name not in strided and (tensor.data_ptr() % ALIGNMENT or not tensor.is_contiguous()):
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        tensors[name] = tensor


def is_plain(tensor: Tensor) -> bool:
    if (keys := _keys_of(tensor).raw_repr()) not in _plain_keys:
        for inference in (False, True):
            with torch.inference_mode(inference):
                _plain_keys.add(_keys_of(torch.empty(0, device=tensor.device)).raw_repr())
    return keys in _plain_keys


def check_storage(tensor: Tensor, label: str) -> None:
    """FSDP and Megatron free a tensor's storage between two uses. A kernel would fault on it."""
    if not torch._C._has_storage(tensor) or tensor.is_nested or not tensor.numel():
        return
    if (
        tensor.storage_offset() * tensor.itemsize + _span(tensor)
        > tensor.untyped_storage().nbytes()
    ):
        raise RuntimeError(
            f"the storage of {label} has been freed; restore it before each pass that reads it"
        )


def _span(tensor: Tensor) -> int:
    """The bytes from its first value to the end of its last."""
    strides = tensor.stride()
    return (sum(map(mul, tensor.shape, strides)) - sum(strides) + 1) * tensor.itemsize


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The indices of those that share memory with themselves or with an earlier one."""
    found, arrays = set[int](), list[np.ndarray]()
    for index, tensor in enumerate(t for t in tensors if not t.is_meta):
        address, shape, strides, size = (
            tensor.data_ptr(),
            tensor.shape,
            tensor.stride(),
            tensor.itemsize,
        )
        axes = sorted(
            (stride, length) for stride, length in zip(strides, shape, strict=True) if length > 1
        )
        reaches = np.cumsum([1, *((length - 1) * stride for stride, length in axes)])
        in_bytes = tuple(stride * size for stride in strides)
        interface = {"data": (address, True), "shape": tuple(shape), "strides": in_bytes}
        # numpy works this out from the addresses, and reads none of them.
        array = np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": f"V{size}"}))
        repeats = any(stride < reach for (stride, _), reach in zip(axes, reaches, strict=False))
        if repeats or any(np.may_share_memory(array, other, max_work=10**6) for other in arrays):
            found.add(index)
        arrays.append(array)
    return found
