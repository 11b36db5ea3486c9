"""Cuts a source's text, and packs its conversations, into sequences of `train.seq_length`."""

import math
from bisect import bisect_left, bisect_right, insort
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tileweave_recipes.config import Config
from tileweave_recipes.data.corpus import Source
from tileweave_recipes.data.tokenizers import UNSCORED

_BLOCK = 512  # Conversations are packed this many at a time, so that no index of them is kept.


class Mark(NamedTuple):
    """A place in a source."""

    label: int  # Of its text. Every token but the first is a label.
    chat: int


def end_of(source: Source) -> Mark:
    return Mark(max(source.num_text_tokens - 1, 0), source.num_chats)


def held_out_from(source: Source, fraction: float, length: int) -> Mark:
    """Text is held out in whole sequences. Beside conversations, a short text is all trained on."""
    end = end_of(source)
    size = end.label // length
    label = (size - math.ceil(size * fraction)) * length
    chat = max(end.chat - math.ceil(end.chat * fraction), min(end.chat, 1))
    return Mark(label or (end.label if end.chat else 0), chat)


class Sequences:
    """Those between two marks: first the text's, and then the conversations'."""

    def __init__(
        self, source: Source, start: Mark, stop: Mark, config: Config, packs: bool = False
    ) -> None:
        self._source, self._start, self._stop, self._packs = source, start, stop, packs
        self._length, self._vocab_size = config.train.seq_length, config.model.vocab_size
        self._num_text = math.ceil((stop.label - start.label) / self._length)
        self.num_too_long = self.longest = 0
        counts = []
        for first in range(start.chat, stop.chat, _BLOCK):
            sizes = np.diff(self._bounds(first))
            self.num_too_long += int((sizes > self._length + 1).sum())
            self.longest = max(self.longest, int(sizes.max()))
            counts.append(len(self._pack(sizes)))
        self._firsts = [*accumulate(counts, initial=self._num_text)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def read(self, index: int) -> list[np.ndarray]:
        """Runs of tokens that must not see each other. Together they have at most length + 1."""
        if index < self._num_text:
            return [self._read_text(self._start.label + index * self._length)]
        block = bisect_right(self._firsts, index) - 1
        bounds = self._bounds(self._start.chat + block * _BLOCK)
        sizes, entry = np.diff(bounds), self._source.entry
        assert entry
        chosen = self._pack(sizes)[index - self._firsts[block]]
        return [entry.chats.read(bounds[number], sizes[number]) for number in chosen]

    def _read_text(self, start: int) -> np.ndarray:
        row = self._source.read_text(start, min(self._length, self._stop.label - start) + 1)
        if (outside := np.flatnonzero((row < 0) | (row >= min(self._vocab_size, UNSCORED)))).size:
            raise ValueError(
                f"{self._source.locate(start + outside[0])}: id {row[outside[0]]} is outside the "
                f"vocabulary of {self._vocab_size}; set model.vocab_size, or data.tokenizer to the "
                "one that made the file"
            )
        return row

    def _bounds(self, first: int) -> np.ndarray:
        """Where each conversation of a block begins, and where the last one ends."""
        assert self._source.entry
        ends, count = self._source.entry.ends, min(_BLOCK, self._stop.chat - first)
        return ends.read(first - 1, count + 1) if first else np.append(0, ends.read(0, count))

    def _pack(self, sizes: np.ndarray) -> list[list[int]]:
        """Best fit, the longest first. A conversation that fits no sequence is left out."""
        fitting = np.flatnonzero(sizes <= self._length + 1)
        if not self._packs:
            return fitting[:, None].tolist()
        rows: list[list[int]] = []
        rooms: list[tuple[int, int]] = []  # Each row's free tokens and its number, in order.
        for number in fitting[np.argsort(-sizes[fitting], kind="stable")].tolist():
            if (place := bisect_left(rooms, (size := int(sizes[number]), 0))) == len(rooms):
                rooms.append((self._length + 1, len(rows)))
                rows.append([])
            room, row = rooms.pop(place)
            rows[row].append(number)
            insort(rooms, (room - size, row))
        return sorted(rows, key=min)
