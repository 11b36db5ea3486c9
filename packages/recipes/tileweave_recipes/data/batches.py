"""Which tokens each rank trains on. The whole position in the data is one integer."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np
import torch

from tileweave_recipes.config import Config
from tileweave_recipes.data.corpus import Source, open_corpus
from tileweave_recipes.data.tokenizers import UNSCORED
from tileweave_recipes.trainers import NO_LABEL, Batch


class Sequences:
    """Cuts each source into sequences. Here all are for validation, and read once, in order."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.corpus = open_corpus(config.data)
        length = config.train.seq_length
        self._sizes = [math.ceil(_num_labels(source) / length) for source in self.corpus.sources]
        self.num_validation_batches = math.ceil(sum(self._sizes) / config.train.global_batch_size)

    def validation(self, number: int, data_rank: int, device: torch.device) -> list[Batch]:
        places = self._share(number * self._config.train.global_batch_size, data_rank)
        return self._load((mix(place, self._sizes) for place in places), device)

    def _share(self, position: int, data_rank: int) -> range:
        size = self._config.train.global_batch_size // self._config.layout.num_data_ranks
        return range(position + data_rank * size, position + (data_rank + 1) * size)

    def _load(self, sequences: Iterable[tuple[int, int]], device: torch.device) -> list[Batch]:
        rows = torch.from_numpy(np.stack([self._read(*where) for where in sequences])).to(device)
        tokens = rows[:, :-1] & ~UNSCORED
        labels = rows[:, 1:].masked_fill(rows[:, 1:] >= UNSCORED, NO_LABEL).contiguous()
        size = self._config.train.micro_batch_size
        return list(map(Batch, tokens.split(size), labels.split(size)))

    def _read(self, source: int, sequence: int) -> np.ndarray:
        """Padded where it runs past the end of the source."""
        length, vocab_size = self._config.train.seq_length, self._config.model.vocab_size
        _, start, stop = self.corpus.sources[source]
        start += sequence * length
        row = self.corpus.read(start, min(length + 1, stop - start))
        ids = row & ~UNSCORED
        if (outside := np.flatnonzero((ids < 0) | (ids >= vocab_size))).size:
            raise ValueError(
                f"{self.corpus.locate(start + outside[0])}: id {row[outside[0]]} is "
                f"outside the vocabulary of {vocab_size}; set model.vocab_size, or data.tokenizer "
                "to the one that made the file"
            )
        return np.concatenate([row, np.full(length + 1 - len(row), UNSCORED)])


class Batches(Sequences):
    """Holds out each source's last sequences, and shuffles its others anew each time round."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        train, fraction = config.train, config.data.validation_fraction
        sizes = [_num_labels(source) // train.seq_length for source in self.corpus.sources]
        self._held_out = [math.ceil(size * fraction) for size in sizes]
        self._training = [size - held for size, held in zip(sizes, self._held_out, strict=True)]
        self.num_held_out, self.num_training = sum(self._held_out), sum(self._training)
        available = math.ceil(self.num_held_out / train.global_batch_size)
        self.num_validation_batches = min(train.validation_batches, available)
        whole = Source(self.corpus.name, 0, len(self.corpus))
        self._require(whole, self.num_training, train.global_batch_size, "batch")
        for number, source in enumerate(self.corpus.sources):
            self._require(source, self._training[number], 1, "sequence")
            self._read(number, 0)

    def training(self, position: int, data_rank: int, device: torch.device) -> list[Batch]:
        """A rank's part of the step that follows `position` sequences."""

        def find(place: int) -> tuple[int, int]:
            source, drawn = mix(place, self._config.data.weights or self._training)
            epoch, index = divmod(drawn, size := self._training[source])
            return source, shuffle(index, size, f"{self._config.train.seed}/{epoch}")

        return self._load(map(find, self._share(position, data_rank)), device)

    def validation(self, number: int, data_rank: int, device: torch.device) -> list[Batch]:
        def find(place: int) -> tuple[int, int]:
            source, drawn = mix(place, self._config.data.weights or self._held_out)
            size = self._held_out[source]
            return source, self._training[source] + shuffle(drawn % size, size, "held out")

        places = self._share(number * self._config.train.global_batch_size, data_rank)
        return self._load(map(find, places), device)

    def _require(self, source: Source, present: int, wanted: int, unit: str) -> None:
        train, fraction = self._config.train, self._config.data.validation_fraction
        if present < wanted:
            needed = math.ceil(wanted / (1 - fraction)) * train.seq_length + 1
            raise ValueError(
                f"{source.name} is too short: it ends after {source.stop - source.start} tokens, "
                f"and one {unit} with its validation share needs {needed}; add text, or lower "
                f"train.seq_length={train.seq_length}"
                + f" or train.global_batch_size={wanted}"
                * (wanted > 1)
            )


def _num_labels(source: Source) -> int:
    return max(source.stop - source.start - 1, 0)


def mix(place: int, weights: Sequence[float]) -> tuple[int, int]:
    """Which source has this place of an even blend, and how many earlier places it had."""
    left = sum(map(Fraction, weights))
    for source, weight in enumerate(map(Fraction, weights[:-1])):
        had = place * weight // left
        if (place + 1) * weight // left > had:
            return source, had
        place, left = place - had, left - weight
    return len(weights) - 1, place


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
