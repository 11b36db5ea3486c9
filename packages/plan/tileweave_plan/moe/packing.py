"""How a frozen stack of matrices is quantised:

    W[e, r, c] = value(code[e, r, c]) * scale[e, r // block_rows, c // block_columns]

The product is taken in FP32 and rounded to the activations' dtype. A scale is a float, or a byte s
that stands for 2^(s - 127).
"""

from typing import NamedTuple

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NIBBLE_VALUES = {
    "mxfp4": (*_E2M1, *(-value for value in _E2M1)),
    "int4": tuple(map(float, range(-8, 8))),
    # From QLoRA (arXiv 2305.14314), appendix E.
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
}
FORMATS = (*NIBBLE_VALUES, "fp8")
"""A code of "fp8" is an E4M3 value."""


class Packing(NamedTuple):
    format: str
    block_rows: int
    block_columns: int
    by_columns: bool = False
    """Whether the two 4-bit codes of a byte are neighbours in a column, and not in a row."""

    @property
    def high_first(self) -> bool:
        """Whether the first of those two is the high nibble."""
        return self.format == "nf4"

    @property
    def byte_shape(self) -> tuple[int, int]:
        """The rows and columns that a byte of codes covers."""
        return (1, 1) if self.format == "fp8" else (2, 1) if self.by_columns else (1, 2)

    def transposed(self) -> "Packing":
        return Packing(self.format, self.block_columns, self.block_rows, not self.by_columns)
