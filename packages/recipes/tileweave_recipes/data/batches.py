"""Which tokens each rank trains or evaluates on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from tileweave_recipes.config import Config
from tileweave_recipes.data.corpus import Source, open_corpus
from tileweave_recipes.data.order import Cursor, mix, shares, shuffle
from tileweave_recipes.data.sequences import Mark, Sequences, end_of, held_out_from
from tileweave_recipes.data.tokenizers import UNSCORED
from tileweave_recipes.trainers import NO_LABEL, Batch, load_framework


class WholeCorpus:
    """Every sequence of every source once, in order, for evaluation."""

    def __init__(self, config: Config, sources: list[Source] | None = None) -> None:
        self._config, self.sources = config, sources or open_corpus(config.data)
        self.name = " and ".join(source.name for source in self.sources)
        self._packs = (
            config.data.pack
            and any(source.num_chats for source in self.sources)
            and load_framework(config.framework.name).packs_conversations(config)
        )
        self._divide()

    def _divide(self) -> None:
        self._training: list[Sequences] = []
        self._held_out = [self._between(one, Mark(0, 0), end_of(one)) for one in self.sources]
        self.num_validation_batches = self._num_batches(self._held_out)

    def validation(self, number: int, data_rank: int, device: torch.device) -> list[Batch]:
        sizes = [*map(len, self._held_out)]
        places = self._share(number * self._config.train.global_batch_size, data_rank)
        found = (mix(place, sizes) if place < sum(sizes) else None for place in places)
        return self._load((self._held_out[at[0]].read(at[1]) if at else [] for at in found), device)

    def remarks(self) -> Iterator[str]:
        """What of the data is not used."""
        for number, source in enumerate(self.sources):
            left_out = source.entry.summary.left_out if source.entry else {}
            for what, count in left_out.items():
                yield f"{source.name}: left out of {count:,} record(s): {what}"
            parts = [*self._training[number : number + 1], self._held_out[number]]
            if count := sum(part.num_too_long for part in parts):
                yield (
                    f"{source.name}: {count:,} of {source.num_chats:,} conversations are longer "
                    f"than train.seq_length={self._config.train.seq_length}, and are left out; the "
                    f"longest needs {max(part.longest for part in parts) - 1}"
                )

    def _between(self, source: Source, start: Mark, stop: Mark) -> Sequences:
        return Sequences(source, start, stop, self._config, self._packs)

    def _num_batches(self, parts: list[Sequences]) -> int:
        return math.ceil(sum(map(len, parts)) / self._config.train.global_batch_size)

    def _share(self, position: int, data_rank: int) -> range:
        size = self._config.train.global_batch_size // self._config.layout.num_data_ranks
        return range(position + data_rank * size, position + (data_rank + 1) * size)

    def _load(self, sequences: Iterable[list[np.ndarray]], device: torch.device) -> list[Batch]:
        train = self._config.train
        joined = np.stack([_join(runs, train.seq_length + 1) for runs in sequences])
        batches = []
        for part in torch.from_numpy(joined).split(train.micro_batch_size):
            rows, positions = part[:, 0].to(device), part[:, 1, :-1]
            labels = rows[:, 1:].masked_fill(rows[:, 1:] >= UNSCORED, NO_LABEL).contiguous()
            batches.append(batch := Batch(rows[:, :-1] & ~UNSCORED, labels))
            if (positions[:, 1:] == 0).any():
                batch.positions = positions.contiguous()
        return batches


class Batches(WholeCorpus):
    """Holds out the end of each source, and shuffles the rest anew in each epoch."""

    def _divide(self) -> None:
        fraction, length = self._config.data.validation_fraction, self._config.train.seq_length
        marks = [held_out_from(source, fraction, length) for source in self.sources]
        self.seek(0, marks, [Cursor() for _ in marks])

    def seek(self, position: int, marks: Sequence[Mark], cursors: Sequence[Cursor]) -> None:
        """`position` is the place in the blend, and `marks` are where held-out parts begin."""
        self.position, self.cursors = position, [*map(replace, cursors)]
        if [*marks] == getattr(self, "marks", None):
            return
        self.marks: list[Mark] = [*marks]
        self._training, self._held_out = [], []
        for source, mark in zip(self.sources, marks, strict=True):
            end = end_of(source)
            if (rest := end.label - mark.label) >= (length := self._config.train.seq_length):
                end = end._replace(label=end.label - rest % length)
            self._training.append(self._between(source, Mark(0, 0), mark))
            holds_out = self._config.data.validation_fraction > 0
            self._held_out.append(self._between(source, mark, end if holds_out else mark))
        self.num_held_out = sum(map(len, self._held_out))
        self.sizes = [*map(len, self._training)]
        available = self._num_batches(self._held_out)
        self.num_validation_batches = min(self._config.train.validation_batches, available)

    def check_size(self) -> None:
        """Text must fill a batch. A few conversations may come more than once in one."""
        train, fraction = self._config.train, self._config.data.validation_fraction

        def too_short(name: str, num_tokens: int, wanted: int, unit: str) -> ValueError:
            needed = math.ceil(wanted / (1 - fraction)) * train.seq_length + 1
            return ValueError(
                f"{name} is too short: it ends after {num_tokens} tokens, and one {unit} with its "
                f"validation share needs {needed}; add text, or lower train.seq_length="
                f"{train.seq_length}" + f" or train.global_batch_size={wanted}" * (wanted > 1)
            )

        has_chats = any(source.num_chats for source in self.sources)
        if sum(self.sizes) < train.global_batch_size and not has_chats:
            num_tokens = sum(source.num_tokens for source in self.sources)
            raise too_short(self.name, num_tokens, train.global_batch_size, "batch")
        for source, sequences in zip(self.sources, self._training, strict=True):
            if not sequences and source.num_chats:
                raise ValueError(
                    f"no conversation of {source.name} fits in train.seq_length="
                    f"{train.seq_length}; the longest needs {sequences.longest - 1}"
                )
            if not sequences:
                raise too_short(source.name, source.num_tokens, 1, "sequence")
            sequences.read(0)

    def training(self, data_rank: int, device: torch.device) -> list[Batch]:
        """A rank's part of the next step."""
        weights, seed = self._config.data.weights or self.sizes, self._config.train.seed
        stop = self.position + self._config.train.global_batch_size

        def skip_to(place: int) -> None:
            counts = zip(shares(place, weights), shares(self.position, weights), strict=True)
            for cursor, size, (after, before) in zip(self.cursors, self.sizes, counts, strict=True):
                cursor.skip(after - before, size, seed)
            self.position = place

        skip_to((places := self._share(self.position, data_rank)).start)
        sequences = []
        for source, _ in (mix(place, weights) for place in places):
            index = self.cursors[source].draw(self.sizes[source], seed)
            sequences.append(self._training[source].read(index))
        self.position = places.stop
        skip_to(stop)
        return self._load(sequences, device)

    def validation(self, number: int, data_rank: int, device: torch.device) -> list[Batch]:
        """With weights, a source that runs out comes again. Without, each sequence comes once."""
        sizes, given = [*map(len, self._held_out)], self._config.data.weights
        weights = [w * bool(size) for w, size in zip(given or sizes, sizes, strict=True)]

        def read(place: int) -> list[np.ndarray]:
            if not any(weights) or (not given and place >= self.num_held_out):
                return []
            source, drawn = mix(place, weights)
            index = shuffle(drawn % sizes[source], sizes[source], "held out")
            return self._held_out[source].read(index)

        places = self._share(number * self._config.train.global_batch_size, data_rank)
        return self._load(map(read, places), device)


def _join(runs: list[np.ndarray], length: int) -> np.ndarray:
    """[2, length]: the ids, and each one's position in its run.

    The padding repeats the runs without a loss, so that the routers see ordinary tokens.
    """
    runs = runs or [np.zeros(1, np.int64)]
    ids, positions = np.concatenate(runs), np.concatenate([np.arange(len(run)) for run in runs])
    ids = np.where(positions == 0, ids | UNSCORED, ids)
    padded = np.resize(ids, length)
    padded[len(ids) :] |= UNSCORED
    return np.stack([padded, np.resize(positions, length) if runs[1:] else np.arange(length)])
