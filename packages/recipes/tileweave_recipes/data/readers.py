"""Streams the documents of a file: plain text, JSON Lines, a JSON array or Parquet."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO
from unicodedata import normalize

from tileweave_recipes.config import DataConfig
from tileweave_recipes.data.records import CONTENT_FIELDS, Document, Text, to_document

_PIECE_CHARS = 1 << 16
_RECORD_CHARS = 1 << 26
# A part's number may follow: train.jsonl.00, train.json-001, train.jsonl.part-aa.
_JSON_NAME = re.compile(r"\.(jsonl|ndjson)(?!.*\.(txt|md)$)|\.json[^a-z]*$")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Bytes that do not decode become lone surrogates.


def read_file(path: Path, config: DataConfig) -> Iterator[Document]:
    """A plain file is one document, and so is each record of the others."""
    name = path.name.lower().removesuffix(".gz")
    if name.endswith((".parquet", ".pq")):
        records = _read_parquet(path)
    else:
        if not (first := next(_pieces(path, config.encoding), "")):
            yield Text([], str(path), (f"the empty file {path.name}",))
            return
        start = first.lstrip()
        if _JSON_NAME.search(name) or _begins_with_record(name, start, config):
            is_lines = not re.match(r"\[|\{\s*\n", start)
            records = (_read_json_lines if is_lines else _read_json)(path, config.encoding)
        else:
            yield Text(_pieces(path, config.encoding), str(path))
            return
    for where, record in records:
        yield to_document(record, config.text_field, f"{path}, {where}")


def _begins_with_record(name: str, start: str, config: DataConfig) -> bool:
    """`.jl` is also Julia's suffix."""
    if not re.match(r'\{\s*"', start):
        return False
    line, ends, _ = start.partition("\n")
    try:
        keys = {*json.loads(line)}
    except json.JSONDecodeError:
        is_cut = not ends and len(line) > _PIECE_CHARS // 2
        keys = {*re.findall(r'"(\w+)"\s*:', line)} if is_cut else set()
    return bool(keys and (name.endswith(".jl") or keys & {config.text_field, *CONTENT_FIELDS}))


@contextmanager
def _open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            encoding = encoding or json.detect_encoding(stream.peek(4)[:4])
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise ValueError(f"{path}: cannot read the file: {error}") from error


def _check_text(text: str, path: Path, first_line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        cause = "a NUL byte" if found[0] == "\0" else "bytes that do not decode"
        raise ValueError(
            f"{path}, line {line}: this is not text, as it holds {cause}; if the file is not "
            "UTF-8, name its encoding, as in data.encoding=cp1252"
        )


def _pieces(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's text. Files that were joined end to end have a byte-order mark at each seam."""
    with _open_text(path, encoding) as stream:
        text, line = "", 1
        while piece := stream.read(_PIECE_CHARS):
            _check_text(piece, path, line)
            line += piece.count("\n")
            text = re.sub("^\ufeff", "", normalize("NFC", text + piece), flags=re.MULTILINE)
            if len(piece) == _PIECE_CHARS:  # The last characters wait, as an accent may follow.
                yield text[:-32]
                text = text[-32:]
        if text:
            yield text


def _read_json_lines(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    with _open_text(path, encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(_RECORD_CHARS), ""), 1):
            _check_text(line, path, number)
            if not (line := line.lstrip("\ufeff")).strip():
                continue
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"{path}, line {number}: broken JSON at column {error.pos + 1} ({error.msg}); "
                    "JSON Lines holds one whole object on each line"
                ) from error


def _read_json(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """An array of records, or records that each take several lines."""
    import ijson

    prefix = "item" if next(_pieces(path, encoding)).lstrip().startswith("[") else ""
    data = ijson.from_iter(piece.encode() for piece in _pieces(path, encoding))
    records = ijson.items(data, prefix, multiple_values=True, use_float=True)
    for number in count(1):
        try:
            yield f"record {number}", next(records)
        except StopIteration:
            return
        except (ijson.JSONError, UnicodeError) as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"{path}, record {number}: broken JSON ({cause})") from error


def _read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as table:
            rows = (row for batch in table.iter_batches(64) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", _without_nulls(row)
    except (ArrowException, OSError) as error:
        raise ValueError(f"{path}: cannot read the file: {error}") from error


def _without_nulls(value: Any) -> Any:
    """A column gives each object every key that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
