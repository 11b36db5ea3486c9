"""Binds a function of the C++ library to its operands once, and calls it with their addresses."""

import ctypes
from collections.abc import Collection, Mapping, Sequence
from ctypes import Structure, c_char_p, c_double, c_int64, c_void_p
from operator import itemgetter
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from tileweave_kernels.native.build import library
from tileweave_plan import Plan
from tileweave_plan.table import task_table, words_of

_HUGE_PAGE = 2**21
_SCALAR_TYPES = {
    torch.uint8: 0,
    torch.int32: 3,
    torch.int64: 4,
    torch.half: 5,
    torch.float: 6,
    torch.bfloat16: 15,
}
"""c10's numbers for them."""


class Operand(Structure):
    _fields_ = (
        ("name", c_char_p),
        *((name, c_int64) for name in ("dtype", "height", "width")),
        ("strides", c_int64 * 3),
    )


class _Number(Structure):
    _fields_ = (("name", c_char_p), ("value", c_double))


def stack(
    name: str, dtype: torch.dtype, height: int, width: int, strides: Sequence[int]
) -> Operand:
    return Operand(name.encode(), _SCALAR_TYPES[dtype], height, width, tuple(strides))


def rows(name: str, dtype: torch.dtype = torch.int32, width: int = 1) -> Operand:
    """Any number of them, without gaps. The kernels know the dtypes of their tables."""
    return stack(name, dtype, 0, width, (0, width, 1))


class Function:
    def __init__(
        self,
        name: str,
        operands: Sequence[Operand],
        numbers: Mapping[str, float],
        plan: Plan[Any] | None = None,
        fresh: Collection[str] = (),
        tables: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`fresh` names the results and workspaces, which have just been allocated. `tables` are
        more operands, the same in every call."""
        self._fresh, self._tables, ops = fresh, tables or {}, []
        self._fixed = {name: table.data_ptr() for name, table in self._tables.items()}
        operands = [*operands, *map(rows, self._tables)]
        if plan:
            self._tasks = words_of(task_table(plan))
            self._fixed["tasks"] = self._tasks.ctypes.data
            operands = [*operands, rows("tasks", width=self._tasks.shape[1])]
            sizes = {"num_tasks": len(self._tasks), "num_events": len(plan.events)}
            numbers = {**numbers, **sizes, "rank": plan.rank, "num_ranks": plan.num_ranks}
            ops = [_Number(op.name.encode(), code) for code, op in enumerate(plan.ops)]
        items: list[Any] = [operands, [_Number(n.encode(), v) for n, v in numbers.items()], ops]
        self._items = items  # They own the names.
        kinds = (Operand, _Number, _Number)
        self._lists = [(kind * len(v))(*v) for kind, v in zip(kinds, items, strict=True)]
        words = [word for each in self._lists for word in (ctypes.addressof(each), len(each))]
        self._binding = Struct("6q").pack(*words)
        self._pick = itemgetter(*(operand.name.decode() for operand in operands))
        self._pack = Struct(f"3q{len(operands)}Q").pack
        self._run = ctypes.CFUNCTYPE(c_char_p, c_char_p, c_char_p)((name, library()))
        advice = ctypes.CFUNCTYPE(None, c_void_p, ctypes.c_size_t)
        self._ask_for_huge_pages = advice(("ask_for_huge_pages", library()))

    def __call__(
        self,
        tensors: Mapping[str, Tensor],
        addresses: dict[str, int] | None,
        num_tokens: int,
        num_rows: int = 0,
    ) -> bool:
        """Returns whether it has finished. `addresses` add those of the workspace's buffers."""
        addresses = addresses or {name: tensor.data_ptr() for name, tensor in tensors.items()}
        for name in self._fresh:
            if name in tensors and (size := tensors[name].nbytes) >= _HUGE_PAGE:
                self._ask_for_huge_pages(addresses[name], size)
        sizes = (num_tokens, num_rows, torch.get_num_threads())
        outcome = self._run(self._binding, self._pack(*sizes, *self._pick(addresses | self._fixed)))
        if outcome:
            raise RuntimeError(f"the native kernels failed: {outcome.decode(errors='replace')}")
        return outcome is None
