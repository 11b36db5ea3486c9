"""`Packed`: a frozen stack of matrices that stays quantised."""

from collections.abc import Callable, Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing

from tileweave.tensors import ACTIVATION_DTYPES, check_counts, check_dense, check_storage
from tileweave_kernels.common.packed import expand
from tileweave_plan.moe.packing import FORMATS, Packing
from tileweave_plan.sizes import ceil_div

_PICKLE_VERSION = 1
_USUAL_BLOCKS = {"mxfp4": (1, 32), "nf4": (1, 64), "fp8": (128, 128)}
_NIBBLE_DTYPES = (torch.uint8, torch.int8, torch.int32)
_aten = torch.ops.aten


class Packed(Tensor):
    """Expert e's matrix is value(codes[e]) times the scale of each value's block.

    It shows the shape and dtype of the expanded stack, and may stand for a frozen weight.

    Args:
        codes: [E, N, K] in E4M3 for "fp8". Otherwise [E, N, ...] in uint8, int8 or int32, whose
            bytes hold a row's K values, two each.
        scales: [E, N / block[0], K / block[1]], rounded up: floats, or exponents in uint8 or E8M0.
            For "nf4" it may be flat, with one for each `block[1]` values of the whole stack.
        format: "mxfp4", "int4", "nf4" or "fp8".
        block: The rows and columns that share a scale. By default the format's own, and for "int4"
            an equal share of a row.
        dtype: That of the expanded values.
    """

    codes: Tensor
    scales: Tensor
    packing: Packing
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        codes: Tensor,
        scales: Tensor,
        format: str,
        *,
        block: Sequence[int] | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> "Packed":
        if format not in FORMATS:
            raise ValueError(f"format={format!r} is unknown; use one of {FORMATS}")
        for name, tensor in (("codes", codes), ("scales", scales)):
            check_dense(name, tensor)
            check_storage(tensor, name)
            if tensor.requires_grad:
                raise ValueError(f"{name} requires grad, and a Packed is frozen; detach it")
        allowed = (torch.float8_e4m3fn,) if format == "fp8" else _NIBBLE_DTYPES
        if codes.dtype not in allowed:
            raise TypeError(f"codes has dtype {codes.dtype}; format={format!r} takes {allowed}")
        if codes.dim() not in (3, 4) or not codes.numel() or not scales.numel():
            raise ValueError(
                f"codes has shape {tuple(codes.shape)} and scales {tuple(scales.shape)}; codes "
                "must be [experts, rows, a row's codes], and neither may be empty"
            )
        codes = codes.flatten(2).contiguous().view(torch.uint8)
        if scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        width = codes.shape[2] * (1 if format == "fp8" else 2)
        if block is None:
            groups = scales.shape[-1] if scales.dim() else 1
            block = _USUAL_BLOCKS.get(format, (1, max(width // groups, 1)))
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise TypeError(f"block={block!r} must be a pair: the rows and columns of a block")
        check_counts(**{"block[0]": block[0], "block[1]": block[1]})
        num_values = 2 * codes.numel()
        if format == "nf4" and scales.shape == (ceil_div(num_values, block[1]),):
            share = gcd(width, block[1])  # A flat block may run on into the next row.
            scales = scales.repeat_interleave(block[1] // share)[: num_values // share]
            scales, block = scales.view(*codes.shape[:2], -1), (1, share)
        packing = Packing(format, *block)
        check_packed("this Packed", codes, scales, packing)
        return _wrap(codes.detach(), scales.detach(), packing, dtype)

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def dequantize(self) -> Tensor:
        """The expanded stack. `packed[e]` expands one expert."""
        stack = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for expert, matrix in enumerate(stack):
            matrix.copy_(self[expert])
        return stack

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed({self.packing.format}, {tuple(self.shape)}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        parts = (self.codes, self.scales, tuple(self.packing), self.dtype)
        return unpickle, (_PICKLE_VERSION, *parts, isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scales"], (self.packing, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *_: Any) -> "Packed":
        return _wrap(inner["codes"], inner["scales"], *context)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        packed, *others = args
        result = None
        if op in _OPERATIONS and isinstance(packed, Packed):
            result = _OPERATIONS[op](packed, *others, **kwargs or {})
        if result is None:
            raise RuntimeError(  # An operator such as + would swallow a TypeError.
                f"{op} is not built for a Packed, which is frozen and quantised; call its "
                "dequantize() for a plain tensor"
            )
        is_view = isinstance(result, Packed) and result is not packed
        return return_and_correct_aliasing(op, args, kwargs or {}, result) if is_view else result


def expanded_shape(codes: Tensor, packing: Packing) -> tuple[int, int, int]:
    rows, columns = packing.byte_shape
    return codes.shape[0], codes.shape[1] * rows, codes.shape[2] * columns


def check_packed(label: str, codes: Tensor, scales: Tensor, packing: Packing) -> None:
    if codes.dtype != torch.uint8 or codes.dim() != 3 or codes.device != scales.device:
        raise ValueError(
            f"the codes of {label} are {tuple(codes.shape)} of {codes.dtype} on {codes.device}; "
            f"they must be three axes of bytes beside its scales, on {scales.device}"
        )
    if scales.dtype not in (torch.uint8, *ACTIVATION_DTYPES):
        raise TypeError(
            f"the scales of {label} have dtype {scales.dtype}; use bfloat16, float16 or float32, "
            "or uint8 for exponents"
        )
    experts, rows, columns = expanded_shape(codes, packing)
    wanted = (experts, ceil_div(rows, packing.block_rows), ceil_div(columns, packing.block_columns))
    if scales.shape != wanted:
        raise ValueError(
            f"the scales of {label} have shape {tuple(scales.shape)}; for "
            f"{(experts, rows, columns)} in blocks of {packing[1:3]} it must be {wanted}"
        )


def unpickle(version: int, *state: Any) -> Tensor:
    if version != _PICKLE_VERSION:
        raise ValueError(
            f"this Packed was saved in version {version}; upgrade Tileweave to load it"
        )
    codes, scales, fields, dtype, is_parameter = state
    packing = Packing(*fields)
    check_packed("a saved Packed", codes, scales, packing)
    packed = _wrap(codes, scales, packing, dtype)
    return torch.nn.Parameter(packed, requires_grad=False) if is_parameter else packed


torch.serialization.add_safe_globals([unpickle])


def _wrap(codes: Tensor, scales: Tensor, packing: Packing, dtype: torch.dtype) -> Packed:
    if dtype not in ACTIVATION_DTYPES:
        raise TypeError(f"a Packed cannot have dtype={dtype!r}; use bfloat16, float16 or float32")
    shape = expanded_shape(codes, packing)
    packed = Tensor._make_wrapper_subclass(Packed, shape, dtype=dtype, device=codes.device)
    packed.codes, packed.scales, packed.packing = codes, scales, packing
    return packed


def _mapped(packed: Packed, function: Callable[[Tensor], Tensor]) -> Packed:
    return _wrap(function(packed.codes), function(packed.scales), packed.packing, packed.dtype)


def _converted(packed: Packed, dtype: Any = None, device: Any = None, **options: Any) -> Packed:
    """Another dtype shares the codes, so that autocast copies nothing."""
    waits = not options.get("non_blocking")
    moved = _mapped(packed, lambda part: part.to(device or part.device, non_blocking=not waits))
    return _wrap(moved.codes, moved.scales, packed.packing, dtype or packed.dtype)


def _permuted(packed: Packed, axes: Sequence[int]) -> Packed | None:
    if [axis % 3 for axis in axes] != [0, 2, 1]:
        return None
    return _wrap(packed.codes.mT, packed.scales.mT, packed.packing.transposed(), packed.dtype)


def _sliced(packed: Packed, axis: int = 0, *bounds: Any) -> Packed | None:
    return None if axis % 3 else _mapped(packed, lambda part: _aten.slice(part, 0, *bounds))


def _selected(packed: Packed, axis: int, expert: int) -> Tensor | None:
    if axis % 3:
        return None
    return expand(packed.codes[expert], packed.scales[expert], packed.packing, packed.dtype)


def _overwritten(packed: Packed, source: Tensor, non_blocking: bool = False) -> Packed | None:
    def kind(stack: Packed) -> tuple[Any, ...]:
        return stack.shape, stack.packing, stack.scales.dtype

    if not isinstance(source, Packed) or kind(source) != kind(packed):
        return None
    packed.codes.copy_(source.codes, non_blocking)
    packed.scales.copy_(source.scales, non_blocking)
    return packed


_OPERATIONS: dict[Any, Callable[..., Tensor | None]] = {
    _aten.detach.default: lambda packed: _mapped(packed, Tensor.detach),
    _aten.alias.default: lambda packed: _mapped(packed, Tensor.detach),
    _aten.clone.default: lambda packed, **_: _mapped(packed, Tensor.clone),
    _aten._to_copy.default: _converted,
    _aten.permute.default: _permuted,
    _aten.transpose.int: lambda packed, *axes: _permuted(
        packed, [0, *sorted(a % 3 for a in axes)[::-1]]
    ),
    _aten.slice.Tensor: _sliced,
    _aten.select.int: _selected,
    _aten.copy_.default: _overwritten,
}
"""Each returns None for arguments that it does not take."""
