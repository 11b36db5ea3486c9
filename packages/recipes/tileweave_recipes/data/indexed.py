"""Flat files of token ids, and Megatron's `.idx` files that describe them."""

import os
import struct
import weakref
from contextlib import nullcontext
from pathlib import Path

import numpy as np

# Magic, version, dtype code, sequences, documents. Then int32 lengths and int64 byte offsets.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class TokenFile:
    """A `pinned` one stays open, so that it can be read after another job has deleted it."""

    def __init__(self, path: Path, dtype: np.dtype, pinned: bool = False) -> None:
        self.path, self.dtype = path, dtype
        self._length = path.stat().st_size // dtype.itemsize
        self._stream = path.open("rb", buffering=0) if pinned else None
        if self._stream:
            weakref.finalize(self, self._stream.close)

    def __reduce__(self) -> tuple[type, tuple[Path, np.dtype, bool]]:
        return TokenFile, (self.path, self.dtype, self._stream is not None)

    def __len__(self) -> int:
        return self._length

    def read(self, start: int, count: int) -> np.ndarray:
        # Read, not mapped: mapped pages would count towards a rank's memory.
        size = self.dtype.itemsize
        with nullcontext(self._stream) if self._stream else self.path.open("rb") as stream:
            data = os.pread(stream.fileno(), count * size, start * size)
        if len(data) < count * size:
            raise ValueError(f"{self.path} was cut short while the job was reading it")
        return np.frombuffer(data, self.dtype).astype(np.int64)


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
