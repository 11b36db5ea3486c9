"""The files behind each entry of `data.path`, as tokens on disk."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import xxhash

from tileweave_recipes.config import DataConfig
from tileweave_recipes.data import cache
from tileweave_recipes.data.indexed import TokenFile, open_indexed
from tileweave_recipes.data.readers import read_file
from tileweave_recipes.data.records import Document, Text
from tileweave_recipes.reports.outputs import own_names

_INDEXED_SUFFIXES = (".bin", ".idx")
# What Windows hides, as others do the names that begin with a dot.
_HIDDEN = re.compile(r"\..*|thumbs\.db|desktop\.ini|~\$.*|.*:zone\.identifier", re.I | re.S)


class Source:
    """One entry of `data.path`: its documents as one run of tokens, and its conversations."""

    def __init__(self, setting: str | None, files: list[Path] | None, config: DataConfig) -> None:
        self.name, self._folder = source_name(setting), cache.cache_folder(config)
        self.entry: cache.Entry | None = None  # A Megatron data set has none.
        if prefixes := indexed_prefixes(files):
            self.text: list[TokenFile] = [*map(open_indexed, prefixes)]
            self._files: list[Path] | None = [file.path for file in self.text]
        else:
            self._files = files
            content = self.digest, [(file.name, file.stat().st_size) for file in files or ()]
            read = partial(read_documents, files, config)
            self.entry = cache.tokenized(self.name, content, read, config)
            self.text = [self.entry.text]
        self._starts = [*accumulate(map(len, self.text), initial=0)]
        self.num_text_tokens = self._starts[-1]
        self.num_chats = len(self.entry.ends) if self.entry else 0
        self.num_tokens = self.num_text_tokens + (len(self.entry.chats) if self.entry else 0)

    @cached_property
    def digest(self) -> str:
        """Of its files' bytes, wherever they lie."""
        if self._files is None:
            return xxhash.xxh3_64_hexdigest("".join(topics.values()).encode())
        try:
            return cache.digest_files(self._files, self._folder)
        except OSError as error:
            raise ValueError(f"{error.filename}: cannot read the file: {error.strerror}") from error

    def read_text(self, start: int, count: int) -> np.ndarray:
        parts, stop = [np.empty(0, np.int64)], min(start + count, self.num_text_tokens)
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            length = min(stop, self._starts[index + 1]) - start
            parts.append(self.text[index].read(start - self._starts[index], length))
            start += length
        return np.concatenate(parts)

    def locate(self, position: int) -> str:
        index = bisect_right(self._starts, position) - 1
        return f"{self.text[index].path}, token {position - self._starts[index]}"


def open_corpus(config: DataConfig) -> list[Source]:
    found = [(path, find_files(path)) for path in config.paths]  # All, before any is tokenized.
    return [Source(path, files, config) for path, files in found]


def source_name(setting: str | None) -> str:
    return "Python's help topics" if setting is None else str(Path(setting).expanduser().absolute())


def is_tokenized(config: DataConfig) -> bool:
    """Whether a path is a Megatron data set, as far as can be seen from here."""
    with suppress(ValueError):
        return any(indexed_prefixes(find_files(path)) for path in config.paths)
    return False


def indexed_prefixes(files: list[Path] | None) -> list[Path]:
    return sorted(
        {file.with_suffix("") for file in files or () if file.suffix in _INDEXED_SUFFIXES}
    )


def read_documents(files: list[Path] | None, config: DataConfig) -> Iterator[Document]:
    if files is None:
        yield from (Text([text], f"the help topic {name}") for name, text in topics.items())
    for file in files or ():
        yield from read_file(file, config)


def find_files(setting: str | None) -> list[Path] | None:
    """None stands for Python's help topics."""
    if setting is None:
        return None
    path = Path(setting).expanduser().absolute()
    if not (path.is_file() or path.is_dir()):
        if Path(f"{path}.idx").is_file():
            return [Path(f"{path}.idx")]
        hint = "; weights go in data.weights" if re.fullmatch(r"(.*:)?[\d.]+\}?", setting) else ""
        raise ValueError(f"data.path={setting}: {path} is not a file or a folder{hint}")
    files = _list_files(path)
    others = [file for file in files if file.suffix not in _INDEXED_SUFFIXES]
    if others and (prefixes := indexed_prefixes(files)):
        raise ValueError(
            f"data.path={setting} holds both the Megatron data set {prefixes[0]} and other files, "
            f"such as {others[0]}, which it may have been made from; name the ones to train on in "
            "a list, or move the others away"
        )
    return files


def _list_files(path: Path) -> list[Path]:
    """Without hidden files, Tileweave's own outputs and its cache."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise ValueError(f"{path} is a broken link, or neither a file nor a folder; move it away")
    own = own_names(path)
    return [
        file
        for child in sorted(path.iterdir())
        if not (child.name in own or _HIDDEN.fullmatch(child.name) or cache.is_own(child))
        for file in _list_files(child)
    ]
