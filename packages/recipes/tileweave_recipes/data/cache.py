"""Tokenized data, kept for its owner alone. An entry is whole, or is built again.

PLACE-CONTENT.tokens    the documents' ids, end to end
PLACE-CONTENT.chats     the conversations' ids
PLACE-CONTENT.ends      where each conversation ends
PLACE-CONTENT.json      the checksum of those three, and a `Summary`; written last

PLACE stands for the user, the path and how it is read. CONTENT stands for the bytes of its files.
"""

import hashlib
import json
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock
from platformdirs import user_cache_path

from tileweave_recipes.config import DataConfig
from tileweave_recipes.data import tokenizers
from tileweave_recipes.data.indexed import TokenFile
from tileweave_recipes.data.records import Chat, Document

_NAME = re.compile(
    r"[0-9a-f]{16}-[0-9a-f]{16}\.\w+|([0-9a-f]{16}){1,2}\.(tokens|digest|lock|partial)"
)
_VERSION = 4  # Raise it when the same files would give other tokens.
_PARTS = (".tokens", ".chats", ".ends")
_WEEK = 7 * 24 * 3600

_logger = logging.getLogger(__name__)


class Summary(NamedTuple):
    digest: str  # Of the tokens.
    stops: list[int]  # The tokens at which the data teaches a model to stop.
    left_out: dict[str, int]  # Parts of records, and how many records had each.


class Entry(NamedTuple):
    text: TokenFile
    chats: TokenFile
    ends: TokenFile
    summary: Summary


def cache_folder(config: DataConfig) -> Path:
    return Path(config.cache_dir or user_cache_path("tileweave") / "tokens").expanduser().absolute()


def is_own(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def digest_files(paths: Sequence[Path], folder: Path) -> str:
    """Of their bytes, end to end. They are read once, and again when one of them changes."""
    # Copies and archives keep a file's size and mtime, but not its ctime.
    stamp = _key([((s := path.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for path in paths])
    is_entry = [path.suffix for path in paths] == [*_PARTS] and is_own(paths[0])
    name = paths[0].stem if is_entry else _key(os.getuid(), [*map(str, paths)])
    kept = folder / f"{name}.digest"
    with suppress(OSError, ValueError, LookupError):
        return json.loads(kept.read_bytes())[stamp]
    digest = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)  # type: ignore[arg-type, return-value]
    # A Megatron data set needs no cache that can be written.
    with suppress(OSError), _create(kept) as record:
        record.write(json.dumps({stamp: digest.hexdigest()}).encode())
    return digest.hexdigest()


def tokenized(
    name: str, content: object, read: Callable[[], Iterator[Document]], config: DataConfig
) -> Entry:
    """`content` changes whenever `read` would give other documents."""
    folder, (_, rules) = cache_folder(config), tokenizers.digests(config.tokenizer)
    place = _key(os.getuid(), name, rules, config.text_field, config.encoding)
    index = folder / f"{place}-{_key(_VERSION, content)}.json"
    paths = [index.with_suffix(suffix) for suffix in _PARTS]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _retire_old_entries(folder)
        with FileLock(folder / f"{place}.lock", mode=0o600):
            if not (summary := _read_summary(index, paths)):
                _logger.info("tokenizing %s into %s", name, folder)
                _remove(folder, place)
                with ExitStack() as on_failure:
                    on_failure.callback(_remove, folder, place)
                    summary = _build(index, paths, read(), config.tokenizer)
                    on_failure.pop_all()
            dtypes = [tokenizers.token_dtype(config.tokenizer), *map(np.dtype, ("<i4", "<i8"))]
            text, chats, ends = map(partial(TokenFile, pinned=True), paths, dtypes)
    except OSError as error:
        raise ValueError(
            f"cannot write tokens to {folder}: {error.strerror}; choose another data.cache_dir"
        ) from error
    return Entry(text, chats, ends, summary)


def _read_summary(index: Path, paths: list[Path]) -> Summary | None:
    with suppress(OSError, ValueError, TypeError):
        summary = Summary(**json.loads(index.read_bytes()))
        if summary.digest == digest_files(paths, index.parent):
            return summary
    return None


def _build(index: Path, paths: list[Path], documents: Iterator[Document], name: str) -> Summary:
    stops, left_out, end = set[int](), Counter[str](), 0
    with ExitStack() as stack:
        text, chats, ends = (stack.enter_context(_create(path)) for path in paths)
        for document in documents:
            left_out.update(document.notes)
            if isinstance(document, Chat):
                ids, is_learnt, own_stops, notes = tokenizers.encode_conversation(document, name)
                chats.write(np.where(is_learnt, ids, ids | tokenizers.UNSCORED).astype("<i4").data)
                ends.write((end := end + len(ids)).to_bytes(8, "little"))
                stops |= own_stops
                left_out.update(notes)
            elif document.pieces:
                text.writelines(
                    ids.data for ids in tokenizers.encode_document(document.pieces, name)
                )
                stops.update(tokenizers.end_of_text(name))
    summary = Summary(digest_files(paths, index.parent), sorted(stops), dict(left_out))
    with _create(index) as stream:
        stream.write(json.dumps(summary._asdict()).encode())
    return summary


def _create(path: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def _remove(folder: Path, place: str) -> None:
    for path in folder.glob(f"{place}-*"):
        path.unlink(missing_ok=True)


def _retire_old_entries(folder: Path) -> None:
    """Earlier releases left copies that anyone could read. A job of theirs may still use one."""
    for path in folder.glob("[0-9a-f]" * 32 + ".tokens"):
        with suppress(OSError):  # It is another user's.
            status = path.stat()
            if max(status.st_atime, status.st_ctime) < time.time() - _WEEK:
                path.unlink()
            elif status.st_mode & 0o077:
                path.chmod(0o600)


def _key(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(values).encode())
