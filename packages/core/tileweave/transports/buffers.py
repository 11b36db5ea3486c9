"""The symmetric buffers of the push and pull transports. All layers of one shape share a set."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.ep_interface import Window
from tileweave_kernels.triton.moe.tiling import BLOCK_ROWS
from tileweave_plan.cache import ceil_div

GROWTH = 1.25
_ALIGNMENT = 256
_EVENTS_PER_BLOCK = 5

_Field = tuple[tuple[int, ...], torch.dtype]


class BufferKind(NamedTuple):
    """Calls that are equal in these share their buffers."""

    backend: str
    transport: str
    device: torch.device
    dtype: torch.dtype
    hidden_size: int
    num_local_experts: int
    top_k: int


class Buffers:
    """Ranks ask for the same sizes in the same order, so they grow together."""

    def __init__(self, kind: BufferKind, rank: int, num_ranks: int) -> None:
        self.kind, self.rank, self.num_ranks = kind, rank, num_ranks
        self.num_tokens = self.num_rows = 0
        self.windows: list[Window] = []
        self.addresses = torch.empty(0)
        self._stream: torch.cuda.Stream | None = None
        self._captured: dict[int, tuple[list[Window], Tensor]] = {}

    def reserve(
        self, num_tokens: int, num_rows: int, allocate: Callable[[int], list[Tensor]]
    ) -> None:
        """Makes room to send `num_tokens` tokens and receive `num_rows` rows."""
        if num_tokens > self.num_tokens or num_rows > self.num_rows:
            if num_rows > self.num_rows:
                num_rows = max(num_rows, math.ceil(GROWTH * self.num_rows))
            num_tokens, num_rows = max(num_tokens, self.num_tokens), max(num_rows, self.num_rows)
            fields = self._fields(num_tokens, num_rows)
            self._release()
            # Buffers first made under inference mode are written in training too.
            with torch.inference_mode(False):
                memories = allocate(sum(map(_padded_bytes, fields)))
                self.windows = [_carve(memory, fields) for memory in memories]
                offsets = [m.data_ptr() - memories[self.rank].data_ptr() for m in memories]
                self.addresses = torch.tensor(offsets, dtype=torch.int64, device=self.kind.device)
            self.num_tokens, self.num_rows = num_tokens, num_rows
        if self.kind.device.type == "cuda":
            self._take_turn()

    def free(self) -> None:
        self._release()
        self._captured.clear()

    def _take_turn(self) -> None:
        """Orders passes on different streams, and keeps what a CUDA graph will write to."""
        stream = torch.cuda.current_stream(self.kind.device)
        if torch.cuda.is_current_stream_capturing():
            self._captured[id(self.windows)] = self.windows, self.addresses
        elif stream != self._stream:
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream = stream

    def _release(self) -> None:
        """A rank's pass ends only when no peer touches its memory any more."""
        if self.windows and self.kind.device.type == "cuda":
            torch.cuda.synchronize(self.kind.device)
        self.windows, self.num_tokens, self.num_rows = [], 0, 0

    def _fields(self, num_tokens: int, num_rows: int) -> list[_Field]:
        kind, num_ranks = self.kind, self.num_ranks
        num_experts = num_ranks * kind.num_local_experts
        # Backends pad each expert's rows: on the owner by up to a block or a sixteenth.
        num_routes = num_tokens * kind.top_k + num_experts * min(BLOCK_ROWS)
        padded_rows = num_rows + num_rows // 16 + kind.num_local_experts * max(BLOCK_ROWS)
        num_blocks = num_rows // min(BLOCK_ROWS) + kind.num_local_experts
        pulls = kind.transport == "pull"

        def rows(count: int) -> _Field:
            return (count, kind.hidden_size), kind.dtype

        fields: dict[str, _Field] = {
            "arrivals": ((num_ranks + 2,), torch.int32),
            "counts": ((2, num_ranks, num_experts + 3), torch.int32),
            "counters": ((_EVENTS_PER_BLOCK * (num_blocks + 2), num_ranks + 1), torch.int32),
            "x_rows": rows(padded_rows),
            "dy_rows": rows(padded_rows),
            "row_weights": ((padded_rows,), torch.float32),
            "returned": rows(num_routes),
            "returned_dweights": ((num_routes,), torch.float32),
            "published_x": rows(num_tokens if pulls else 1),
            "published_dy": rows(num_tokens if pulls else 1),
            "published_weights": ((num_routes if pulls else 1,), torch.float32),
            "published_routes": ((num_routes if pulls else 1,), torch.int32),
        }
        return [fields[name] for name in Window._fields]


def _padded_bytes(field: _Field) -> int:
    shape, dtype = field
    return ceil_div(math.prod(shape) * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT


def _carve(memory: Tensor, fields: list[_Field]) -> Window:
    parts = memory.split([_padded_bytes(field) for field in fields])
    return Window._make(
        part.view(dtype)[: math.prod(shape)].view(shape)
        for part, (shape, dtype) in zip(parts, fields, strict=True)
    )
