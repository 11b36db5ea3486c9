"""A corpus as one run of tokens on disk. Text is tokenized once, into a cache."""

import hashlib
import logging
import os
import re
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import accumulate, pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import xxhash
from filelock import FileLock

from tileweave_recipes.config import BYTES, DataConfig
from tileweave_recipes.data import text, tokenizers
from tileweave_recipes.data.indexed import TokenFile, open_indexed
from tileweave_recipes.machine.files import replace_text
from tileweave_recipes.reports.outputs import own_names

_CACHE_VERSION = 3  # Raise it when the same files would give other tokens.
_INDEXED_SUFFIXES = (".bin", ".idx")
# What Windows hides, as others do the names that begin with a dot.
_HIDDEN = re.compile(r"\..*|thumbs\.db|desktop\.ini|~\$.*|.*:zone\.identifier", re.I | re.S)
_CACHED = re.compile(r"[0-9a-f]{32}\.(tokens|digest|lock|partial)")

_logger = logging.getLogger(__name__)


class Source(NamedTuple):
    """Where one entry of `data.path` lies in the corpus."""

    name: str
    start: int
    stop: int


class Corpus:
    def __init__(self, sources: list[tuple[str, list[TokenFile]]], cache: Path) -> None:
        self.name = " and ".join(name for name, _ in sources)
        self._files = [file for _, files in sources for file in files]
        self._cache, self._fingerprint = cache, ""
        self._starts = list(accumulate(map(len, self._files), initial=0))
        ends = pairwise(accumulate((sum(map(len, files)) for _, files in sources), initial=0))
        self.sources = [Source(name, *span) for (name, _), span in zip(sources, ends, strict=True)]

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
        """Tells corpora apart by all their tokens, wherever their files lie."""
        if not self._fingerprint:
            start = zlib.crc32(self.read(0, 1 << 16).tobytes())
            self._fingerprint = f"{len(self)}-{start:08x}-{self._digest()}"
        return self._fingerprint

    def matches(self, fingerprint: str) -> bool:
        """The first release's fingerprints end before the digest."""
        return self.fingerprint().startswith(fingerprint)

    def _digest(self) -> str:
        """Read once, and then from the cache until a file changes."""
        paths = [file.path for file in self._files]
        kept = self._cache / f"{_cache_key(paths)}.digest"
        with suppress(OSError):
            if known := kept.read_text():
                return known
        if len(self) > 1 << 30:
            _logger.info("reading all of %s once, to know it again", self.name)
        digest = xxhash.xxh3_64()
        for path in paths:
            with path.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)  # type: ignore[arg-type, return-value]
        with suppress(OSError):  # A Megatron data set needs no cache that can be written.
            self._cache.mkdir(parents=True, exist_ok=True)
            replace_text(kept, digest.hexdigest())
        return digest.hexdigest()


def open_corpus(config: DataConfig) -> Corpus:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    cache = Path(config.cache_dir or user_cache / "tileweave" / "tokens").expanduser().absolute()
    found = [(path, _find_files(path)) for path in config.paths]  # All, before any is tokenized.
    return Corpus([_open_source(path, files, config, cache) for path, files in found], cache)


def is_tokenized(config: DataConfig) -> bool:
    """Whether a path is a Megatron data set, as far as can be seen from here."""
    with suppress(ValueError):
        files = (file for path in config.paths for file in _find_files(path) or ())
        return any(file.suffix in _INDEXED_SUFFIXES for file in files)
    return False


def _find_files(setting: str | None) -> list[Path] | None:
    if setting is None:
        return None
    path = Path(setting).expanduser().absolute()
    if path.is_file() or path.is_dir():
        return _list_files(path)
    if Path(f"{path}.idx").is_file():
        return [Path(f"{path}.idx")]
    hint = "; weights go in data.weights" if re.fullmatch(r"(.*:)?[\d.]+\}?", setting) else ""
    raise ValueError(f"data.path={setting}: {path} is not a file or a folder{hint}")


def _open_source(
    setting: str | None, files: list[Path] | None, config: DataConfig, cache: Path
) -> tuple[str, list[TokenFile]]:
    name = "Python's help topics" if setting is None else str(Path(setting).expanduser().absolute())
    # Text beside a Megatron data set is what it was made from, and is left out.
    if prefixes := {f.with_suffix("") for f in files or () if f.suffix in _INDEXED_SUFFIXES}:
        return name, [open_indexed(prefix) for prefix in sorted(prefixes)]
    return name, [_tokenize(name, files, config, cache)]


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
        if not (child.name in own or _HIDDEN.fullmatch(child.name) or _CACHED.fullmatch(child.name))
        for file in _list_files(child)
    ]


def _tokenize(name: str, files: list[Path] | None, config: DataConfig, cache: Path) -> TokenFile:
    tokenizer = Path(config.tokenizer).absolute()
    is_folder = config.tokenizer != BYTES and tokenizer.is_dir()
    sources = [*(files or ()), *(_list_files(tokenizer) if is_folder else ())]
    named = str(tokenizer) if is_folder else config.tokenizer
    settings = (named, config.text_field, config.encoding, files is None and topics)
    target = cache / f"{_cache_key(sources, settings)}.tokens"
    partial = target.with_suffix(".partial")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")), ExitStack() as cleanup:
            if not target.exists():
                _logger.info("tokenizing %s into %s", name, target)
                cleanup.callback(partial.unlink, missing_ok=True)
                with partial.open("wb") as stream:
                    stream.writelines(tokenizers.encode(_pieces(files, config), config.tokenizer))
                    stream.flush()
                    os.fsync(stream.fileno())
                partial.rename(target)
    except OSError as error:
        raise ValueError(
            f"cannot write tokens to {cache}: {error.strerror}; choose another data.cache_dir"
        ) from error
    return TokenFile(target, tokenizers.token_dtype(config.tokenizer))


def _pieces(files: list[Path] | None, config: DataConfig) -> Iterator[text.Piece]:
    if files is None:
        for topic in topics.values():
            yield from text.read_plain(topic.splitlines(keepends=True))
    for file in files or ():
        yield from text.read_file(file, config)


def _cache_key(sources: list[Path], settings: object = None) -> str:
    """Copies and archives keep a file's size and mtime, but not its ctime."""
    stamps = [(str(f), (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in sources]
    return hashlib.sha256(repr((_CACHE_VERSION, settings, stamps)).encode()).hexdigest()[:32]
