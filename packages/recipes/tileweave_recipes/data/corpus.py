"""A corpus as one run of tokens on disk. Text is tokenized once, into a cache."""

import hashlib
import logging
import os
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from filelock import FileLock

from tileweave_recipes.config import BYTES, DataConfig
from tileweave_recipes.data import text, tokenizers
from tileweave_recipes.data.indexed import TokenFile, open_indexed

_CACHE_VERSION = 1  # Raise it when the same files would give other tokens.
_INDEXED_SUFFIXES = (".bin", ".idx")

_logger = logging.getLogger(__name__)


class Corpus:
    def __init__(self, name: str, files: list[TokenFile]) -> None:
        self.name = name
        self._files = files
        self._starts = list(accumulate(map(len, files), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        parts, stop = [np.empty(0, np.int64)], min(start + count, len(self))
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            length = min(stop, self._starts[index + 1]) - start
            parts.append(self._files[index].read(start - self._starts[index], length))
            start += length
        return np.concatenate(parts, dtype=np.int64)

    def locate(self, position: int) -> str:
        index = bisect_right(self._starts, position) - 1
        return f"{self._files[index].path}, token {position - self._starts[index]}"

    def fingerprint(self) -> str:
        """Tells corpora apart cheaply, wherever their files lie."""
        return f"{len(self)}-{zlib.crc32(self.read(0, 1 << 16).tobytes()):08x}"


def open_corpus(config: DataConfig) -> Corpus:
    if config.path is None:
        return Corpus("Python's help topics", [_tokenize(None, config)])
    path = Path(config.path).expanduser().absolute()
    if path.is_file() or path.is_dir():
        files = _list_files(path)
    elif Path(f"{path}.idx").is_file():
        files = [Path(f"{path}.idx")]
    else:
        raise ValueError(f"data.path={config.path}: {path} is not a file or a folder")
    # Text beside a Megatron data set is what it was made from, and is left out.
    if prefixes := {file.with_suffix("") for file in files if file.suffix in _INDEXED_SUFFIXES}:
        return Corpus(str(path), [open_indexed(prefix) for prefix in sorted(prefixes)])
    return Corpus(str(path), [_tokenize(files, config)])


def _list_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    visible = (child for child in sorted(path.iterdir()) if not child.name.startswith("."))
    return [file for child in visible for file in _list_files(child)]


def _tokenize(files: list[Path] | None, config: DataConfig) -> TokenFile:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(config.cache_dir or user_cache / "tileweave" / "tokens").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{_cache_key(files, config)}.tokens"
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            _logger.info("tokenizing %s into %s", config.path or "the default text", target)
            partial = target.with_suffix(".partial")
            try:
                with partial.open("wb") as stream:
                    stream.writelines(tokenizers.encode(_pieces(files, config), config.tokenizer))
                    stream.flush()
                    os.fsync(stream.fileno())
                partial.rename(target)
            finally:
                partial.unlink(missing_ok=True)
    return TokenFile(target, tokenizers.token_dtype(config.tokenizer))


def _pieces(files: list[Path] | None, config: DataConfig) -> Iterator[text.Piece]:
    if files is None:
        for topic in topics.values():
            yield from text.read_plain(topic.splitlines(keepends=True))
    for file in files or ():
        yield from text.read_file(file, config)


def _cache_key(files: list[Path] | None, config: DataConfig) -> str:
    tokenizer = Path(config.tokenizer).absolute()
    is_folder = config.tokenizer != BYTES and tokenizer.is_dir()
    sources = [*(files or ()), *(_list_files(tokenizer) if is_folder else ())]
    stamps = [(str(f), (stat := f.stat()).st_size, stat.st_mtime_ns) for f in sources]
    settings = (config.tokenizer, config.text_field, config.encoding)
    key = (_CACHE_VERSION, settings, stamps, files is None and topics)
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]
