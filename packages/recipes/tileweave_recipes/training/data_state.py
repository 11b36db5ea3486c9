"""Where a run is in each of its sources, and how a resumed job finds those places again."""

import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tileweave_recipes.config import Config, DataConfig
from tileweave_recipes.data import cache, tokenizers
from tileweave_recipes.data.batches import Batches
from tileweave_recipes.data.corpus import Source, source_name
from tileweave_recipes.data.order import Cursor, shares
from tileweave_recipes.data.sequences import Mark, held_out_from
from tileweave_recipes.training.checkpoints import TrainingState


@dataclass
class SourceState:
    name: str
    files: str  # The digest of their bytes.
    tokens: str  # The digest of their ids.
    vocabulary: str
    validation_fraction: float
    held_out_from: list[int]  # A `Mark`.
    cursor: dict[str, int]  # A `Cursor`.
    stops: list[int]


@dataclass
class DataPosition:
    """What `Batches.seek` takes, and what else a checkpoint said of the data."""

    position: int
    marks: list[Mark]
    cursors: list[Cursor]
    unused: list[dict[str, Any]]  # The states of sources that this job does not read.
    remarks: list[str]


def source_states(batches: Batches, config: Config) -> list[dict[str, Any]]:
    return [
        asdict(_source_state(source, config.data, mark, cursor))
        for source, mark, cursor in zip(
            batches.sources, batches.marks, batches.cursors, strict=True
        )
    ]


def find_position(batches: Batches, config: Config, state: TrainingState) -> DataPosition:
    """Each source carries on where it was. Raises ValueError for one that has changed."""
    data, then = config.data, state.config["data"]
    saved = [SourceState(**fields) for fields in state.sources] or _upgrade(batches, data, state)
    place = DataPosition(state.position, [*batches.marks], [], [], [])
    for number, source in enumerate(batches.sources):
        now = _source_state(source, data, batches.marks[number], Cursor())
        same = [one for one in saved if one.files == now.files]
        found = min(same, key=lambda one: one.name != now.name, default=None)
        named = found or next((one for one in saved if one.name == now.name), None)
        has_new_ids = found and found.vocabulary != now.vocabulary
        if named and not data.accept_changes:
            if not found:
                raise ValueError(_changed(source.name))
            if has_new_ids and then["tokenizer"] == data.tokenizer:
                raise ValueError(_changed(f"the vocabulary of data.tokenizer={data.tokenizer}"))
        place.cursors.append(Cursor(**found.cursor) if found else Cursor())
        if not found:
            place.remarks.append(f"{source.name} is new to this run, and is read from its start")
            continue
        saved.remove(found)
        if data.validation_fraction > found.validation_fraction and not data.accept_changes:
            raise ValueError(
                f"data.validation_fraction={data.validation_fraction} would hold out text of "
                f"{source.name} that was trained on; use at most {found.validation_fraction}"
            )
        if found.tokens != now.tokens:
            place.remarks.append(
                f"{source.name} now gives other tokens than it was trained on; the run goes on "
                "with those, from the same place in the data"
            )
        elif data.validation_fraction == found.validation_fraction:
            place.marks[number] = Mark(*found.held_out_from)
    names = {source.name for source in batches.sources}
    place.unused = [asdict(one) for one in saved if one.name not in names]
    return place


def _changed(what: str) -> str:
    return (
        f"{what} has changed since this checkpoint was saved; put it back. To take it as it is "
        "now, train with data.accept_changes=true, or evaluate with data.path"
    )


def _source_state(source: Source, data: DataConfig, mark: Mark, cursor: Cursor) -> SourceState:
    summary = source.entry and source.entry.summary
    return SourceState(
        source.name,
        source.digest,
        summary.digest if summary else source.digest,
        tokenizers.digests(data.tokenizer)[0] if summary else "",
        data.validation_fraction,
        [*mark],
        asdict(cursor),
        summary.stops if summary else tokenizers.end_of_text(data.tokenizer),
    )


def _upgrade(batches: Batches, data: DataConfig, state: TrainingState) -> list[SourceState]:
    """Before version 3, a checkpoint had one position and one fingerprint for all its sources."""
    then, length = DataConfig(**state.config["data"]), state.config["train"]["seq_length"]
    is_same = fingerprint(batches.sources, data).startswith(state.corpus)
    by_name = {Path(source.name).name: source for source in batches.sources}
    sources = [by_name.get(Path(source_name(path)).name) for path in then.paths]
    if is_same and len(sources) == len(batches.sources):
        sources = [*batches.sources]
    is_whole = sources == batches.sources
    # Each source's share of the old tokens is taken to be its share of the new ones.
    total = sum(source.num_tokens for source in batches.sources)
    scale = int(state.corpus.partition("-")[0]) / max(total, 1) if is_whole else 1
    sizes = []
    for source in sources:
        size = max(round(source.num_tokens * scale) - 1, 0) // length if source else 0
        sizes.append(size - int(np.ceil(size * then.validation_fraction)))
    states = []
    for source, size, drawn in zip(
        sources, sizes, shares(state.position, then.weights or sizes), strict=True
    ):
        if source:
            epoch, slot = divmod(drawn, max(size, 1))
            mark = held_out_from(source, then.validation_fraction, length)
            states.append(one := _source_state(source, data, mark, Cursor(epoch, size, slot)))
            one.validation_fraction = then.validation_fraction
            one.tokens = one.tokens if is_same or not is_whole else ""
            if is_whole and not is_same and not any(each.entry for each in batches.sources):
                one.files = ""  # Ready-made tokens differ only if their files do.
    return states


def fingerprint(sources: list[Source], data: DataConfig) -> str:
    """What a checkpoint before version 3 knew its tokens by. Version 1's ends before the digest."""
    heads = np.concatenate([source.read_text(0, 1 << 16) for source in sources])[: 1 << 16]
    paths = [file.path for source in sources for file in source.text]
    digest = cache.digest_files(paths, cache.cache_folder(data))
    return f"{sum(s.num_tokens for s in sources)}-{zlib.crc32(heads.tobytes()):08x}-{digest}"
