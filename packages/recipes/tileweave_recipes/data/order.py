"""The order in which sequences are read: how sources take turns, and how each is shuffled."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction


@dataclass
class Cursor:
    """How far a source has been read.

    An epoch visits `num_slots` equal parts of the source in a shuffled order. A slot is one
    sequence, unless the source has been cut anew since the epoch began.
    """

    epoch: int = 0
    num_slots: int = 0
    slot: int = 0
    num_taken: int = 0  # Of that slot's sequences.

    def draw(self, size: int, seed: int) -> int:
        """The next of the source's `size` sequences."""
        while True:
            if self.slot == self.num_slots:
                self.epoch, self.num_slots, self.slot = self.epoch + bool(self.slot), size, 0
            part = shuffle(self.slot, self.num_slots, f"{seed}/{self.epoch}")
            first, stop = (-(-edge * size // self.num_slots) for edge in (part, part + 1))
            index = first + self.num_taken
            if index + 1 < stop:
                self.num_taken += 1
            else:
                self.slot, self.num_taken = self.slot + 1, 0
            if index < stop:
                return index

    def skip(self, count: int, size: int, seed: int) -> None:
        while count and (self.num_slots != size or self.num_taken):
            self.draw(size, seed)
            count -= 1
        if count:
            self.epoch, self.slot = divmod(self.epoch * size + self.slot + count, size)


def shares(place: int, weights: Sequence[float]) -> list[int]:
    """How many of the places before this one each source has had, in an even blend."""
    left, counts = sum(map(Fraction, weights)), []
    for weight in map(Fraction, weights):
        counts.append(place * weight // left if left else 0)
        place, left = place - counts[-1], left - weight
    return counts


def mix(place: int, weights: Sequence[float]) -> tuple[int, int]:
    """Which source has this place, and how many earlier places it had."""
    pairs = enumerate(zip(shares(place, weights), shares(place + 1, weights), strict=True))
    return next((source, had) for source, (had, has) in pairs if has > had)


def shuffle(index: int, size: int, key: str) -> int:
    """Entry `index` of a permutation of range(size) that is never stored: a Feistel network."""
    half = (size.bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for stage in range(4):
            digest = hashlib.blake2b(f"{key}/{stage}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(digest) & mask
        index = left << half | right
        if index < size:
            return index
