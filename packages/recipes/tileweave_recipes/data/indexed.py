"""Flat files of token ids, and Megatron's `.idx` files that describe them."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# Magic, version, dtype code, sequences, documents. Then int32 lengths and int64 byte offsets.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype

    def __len__(self) -> int:
        return self.path.stat().st_size // self.dtype.itemsize

    def read(self, start: int, count: int) -> np.ndarray:
        # Read, not mapped: mapped pages would count towards a rank's memory.
        return np.fromfile(self.path, self.dtype, count, offset=start * self.dtype.itemsize)


def open_indexed(prefix: Path) -> TokenFile:
    """The tokens of `prefix`.bin, once `prefix`.idx is seen to describe them."""
    index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    for path in (index, data):
        if not path.is_file():
            raise ValueError(f"{path} is missing; a Megatron data set is a .bin and an .idx file")
    with index.open("rb") as stream:
        magic, version, code, count, _ = _HEADER.unpack(
            stream.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
        )
    if (magic, version) != (_MAGIC, 1) or code not in _DTYPES:
        raise ValueError(f"{index} is not a Megatron index of integer tokens, version 1")
    if index.stat().st_size < _HEADER.size + 12 * count:
        raise ValueError(f"{index} is cut short: its header promises {count} sequences")
    dtype, expected = np.dtype(_DTYPES[code]), 0
    if count:
        [length] = np.fromfile(index, "<i4", 1, offset=_HEADER.size + 4 * count - 4)
        [offset] = np.fromfile(index, "<i8", 1, offset=_HEADER.size + 12 * count - 8)
        expected = int(offset) + int(length) * dtype.itemsize
    if (size := data.stat().st_size) != expected:
        raise ValueError(f"{data} has {size} bytes, but {index.name} describes {expected}")
    return TokenFile(data, dtype)
