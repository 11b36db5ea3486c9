"""Device functions that hide the differences between a GPU and Triton's interpreter."""

import triton
import triton.language as tl

from tileweave_kernels.triton import interpreting

INTERPRETED = tl.constexpr(interpreting())


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds FP32 to the nearest value of `dtype`. The interpreter alone would truncate BF16."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, bits + 0x7FFF + (bits >> 16 & 1), bits)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total` + `left` · `right`. The interpreter's own BF16 product is wrong."""
    if INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def finished(product: tl.tensor) -> tl.tensor:
    """The same values, once the tensor cores have stopped reading their operands."""
    if INTERPRETED:
        return product
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [product], tl.float32, True, 1)


@triton.jit
def execute(INSTRUCTION: tl.constexpr) -> None:
    """Has every thread run a PTX fence or wait, which the interpreter has no need of."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(INSTRUCTION, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Starts moving the cache lines at `pointers` into L2."""
    if not INTERPRETED:
        instruction: tl.constexpr = "prefetch.global.L2 [$1];"
        tl.inline_asm_elementwise(instruction, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def report(record: tl.tensor, details: tl.tuple) -> None:
    """Fills in the record of a `DeferredError`."""
    for index in tl.static_range(len(details)):
        tl.store(record + 1 + index, details[index])
    execute("fence.acq_rel.sys;")
    tl.store(record, 1)


@triton.jit
def fast_sigmoid(values: tl.tensor) -> tl.tensor:
    """As exact as `tl.sigmoid`, in a third of the instructions: it flushes subnormal numbers."""
    if INTERPRETED:
        return tl.sigmoid(values)
    else:
        powers = _approximate("ex2.approx.ftz.f32 $0, $1;", values * -1.4426950408889634)
        return _approximate("rcp.approx.ftz.f32 $0, $1;", 1 + powers)


@triton.jit
def _approximate(INSTRUCTION: tl.constexpr, values: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=f,f", [values], tl.float32, True, 1)
