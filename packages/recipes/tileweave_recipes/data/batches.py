"""Which tokens each rank trains on. The whole position in the data is one integer."""

import hashlib
import math
from collections.abc import Iterable

import numpy as np
import torch

from tileweave_recipes.config import Config
from tileweave_recipes.data.corpus import open_corpus
from tileweave_recipes.trainers import Batch


class Batches:
    """Cuts the corpus into sequences, holds out the last ones, and shuffles the rest each epoch."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.corpus = open_corpus(config.data)
        train = config.train
        num_sequences = max(len(self.corpus) - 1, 0) // train.seq_length
        fraction = config.data.validation_fraction
        self.num_held_out = math.ceil(num_sequences * fraction)
        self.num_training = num_sequences - self.num_held_out
        if self.num_training < train.global_batch_size:
            needed = math.ceil(train.global_batch_size / (1 - fraction)) * train.seq_length + 1
            raise ValueError(
                f"{self.corpus.name} is too short: it ends after {len(self.corpus)} tokens, and "
                f"one batch with its validation share needs {needed}; add text, or lower "
                f"train.seq_length={train.seq_length} or "
                f"train.global_batch_size={train.global_batch_size}"
            )
        self._read(0)

    def training(self, position: int, data_rank: int, device: torch.device) -> list[Batch]:
        """A rank's part of the step that follows `position` sequences."""
        size, seed = self.num_training, self._config.train.seed
        places = (divmod(place, size) for place in self._share(position, data_rank))
        return self._load(
            (shuffle(index, size, f"{seed}/{epoch}") for epoch, index in places), device
        )

    def validation(self, number: int, data_rank: int, device: torch.device) -> list[Batch]:
        places = self._share(number * self._config.train.global_batch_size, data_rank)
        size = self.num_held_out
        return self._load(
            (self.num_training + shuffle(place % size, size, "held out") for place in places),
            device,
        )

    def _share(self, position: int, data_rank: int) -> range:
        size = self._config.train.global_batch_size // self._config.layout.num_data_ranks
        return range(position + data_rank * size, position + (data_rank + 1) * size)

    def _load(self, sequences: Iterable[int], device: torch.device) -> list[Batch]:
        rows = torch.from_numpy(np.stack([self._read(index) for index in sequences])).to(device)
        return [
            Batch(part[:, :-1].contiguous(), part[:, 1:].contiguous())
            for part in rows.split(self._config.train.micro_batch_size)
        ]

    def _read(self, sequence: int) -> np.ndarray:
        length, vocab_size = self._config.train.seq_length, self._config.model.vocab_size
        tokens = self.corpus.read(sequence * length, length + 1)
        if (outside := np.flatnonzero((tokens < 0) | (tokens >= vocab_size))).size:
            raise ValueError(
                f"{self.corpus.locate(sequence * length + outside[0])}: id {tokens[outside[0]]} is "
                f"outside the vocabulary of {vocab_size}; set model.vocab_size, or data.tokenizer "
                "to the one that made the file"
            )
        return tokens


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
