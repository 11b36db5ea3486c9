"""Windows: the same named buffers on every rank of a group, which every rank can address."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tileweave_kernels.common.workspace import Shapes, Workspace

GROWTH = 1.25

type Window = dict[str, Tensor]
type Memories = Sequence[Tensor | int]
"""Each rank's bytes. Of a peer's there may be only the address, and its window is then empty."""


class Buffers:
    """Ranks ask for the same sizes in the same order, so they grow together."""

    def __init__(
        self, fields: Callable[[int, int], Shapes], rank: int, device: torch.device
    ) -> None:
        """`fields` lays out a window with room for so many tokens to send, and rows to receive."""
        self._fields, self._rank, self._device = fields, rank, device
        self.num_tokens = self.num_rows = 0
        self.windows: list[Window] = []
        self.addresses = torch.empty(0)
        self._stream: torch.cuda.Stream | None = None
        self._captured: dict[int, tuple[list[Window], Tensor]] = {}

    def reserve(self, num_tokens: int, num_rows: int, allocate: Callable[[int], Memories]) -> None:
        """Makes room to send `num_tokens` tokens and receive `num_rows` rows."""
        if num_tokens > self.num_tokens or num_rows > self.num_rows:
            if num_rows > self.num_rows:
                num_rows = max(num_rows, math.ceil(GROWTH * self.num_rows))
            num_tokens, num_rows = max(num_tokens, self.num_tokens), max(num_rows, self.num_rows)
            layout = Workspace(self._device, partial(self._fields, num_tokens)).placement(num_rows)
            self._release()
            # Buffers first made under inference mode are written in training too.
            with torch.inference_mode(False):
                memories = allocate(layout.num_bytes)
                self.windows = [{} if isinstance(m, int) else layout.carve(m) for m in memories]
                starts = [m if isinstance(m, int) else m.data_ptr() for m in memories]
                offsets = [start - starts[self._rank] for start in starts]
                self.addresses = torch.tensor(offsets, dtype=torch.int64, device=self._device)
            self.num_tokens, self.num_rows = num_tokens, num_rows
        if self._device.type != "cpu":
            self._take_turn()

    def _take_turn(self) -> None:
        """Orders passes on different streams, and keeps what a CUDA graph will write to."""
        module = torch.get_device_module(self._device)
        stream = module.current_stream(self._device)
        if module.is_current_stream_capturing():
            self._captured[id(self.windows)] = self.windows, self.addresses
            return
        # A stream is neither equal nor unequal to None.
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
        self._stream = stream

    def free(self) -> None:
        self._release()
        self._captured.clear()

    def _release(self) -> None:
        """A rank's pass ends only when no peer touches its memory any more."""
        if self.windows and self._device.type != "cpu":
            torch.get_device_module(self._device).synchronize(self._device)
        self.windows, self.num_tokens, self.num_rows = [], 0, 0
