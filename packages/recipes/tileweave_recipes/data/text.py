"""Streams clean text out of plain and JSON Lines files, gzipped or not."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from tileweave_recipes.config import DataConfig


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any
    where: str


END_OF_DOCUMENT = None
Piece = str | Chat | None
"""Some text, a whole conversation, or END_OF_DOCUMENT."""

_MESSAGES = "messages"
_PIECE_CHARS = 1 << 16
_RECORD_CHARS = 1 << 26
# A part's number may follow: train.jsonl.00, train.json-001, train.jsonl.part-aa.
_JSON_NAME = re.compile(r"\.(jsonl|ndjson)(?!.*\.(txt|md)$)|\.json[^a-z]*$")

# Bytes that do not decode become a lone surrogate, so that the line they are on can be named.
codecs.register_error("tileweave.mark", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_file(path: Path, config: DataConfig) -> Iterator[Piece]:
    """A JSON Lines file holds one document a line. Any other file is one document."""
    if not _is_json_lines(path, config):
        yield from read_plain(line for _, line in _lines(path, config.encoding, _PIECE_CHARS))
        return
    for number, line in _lines(path, config.encoding, _RECORD_CHARS):
        text = line.strip() and _field(line, config.text_field, f"{path}, line {number}")
        if isinstance(text, Chat):
            yield text
        elif text.strip():
            yield from (text[i : i + _PIECE_CHARS] for i in range(0, len(text), _PIECE_CHARS))
            yield END_OF_DOCUMENT


def read_plain(lines: Iterable[str]) -> Iterator[Piece]:
    """One document: the lines that are not blank, each ending in a newline."""
    piece, inside_line = "", False
    for line in lines:
        if inside_line or line.strip():
            if len(piece) >= _PIECE_CHARS:
                yield piece
                piece = ""
            piece += normalize("NFC", line)
            inside_line = not line.endswith("\n")
    if piece:
        yield piece + "\n" * inside_line
        yield END_OF_DOCUMENT


def _is_json_lines(path: Path, config: DataConfig) -> bool:
    """By its name, or else by its first line. `.jl` is also Julia's suffix."""
    name = path.name.lower().removesuffix(".gz")
    if _JSON_NAME.search(name):
        return True
    for limit in (_PIECE_CHARS, _RECORD_CHARS):  # Plain text is never read in large parts.
        first = next((line for _, line in _lines(path, config.encoding, limit) if line.strip()), "")
        if not re.match(r'\s*\{\s*"', first):
            return False
    try:
        return name.endswith(".jl") or bool({config.text_field, _MESSAGES} & {*json.loads(first)})
    except json.JSONDecodeError:
        return False


def _lines(path: Path, encoding: str | None, limit: int) -> Iterator[tuple[int, str]]:
    """Numbered lines. One longer than `limit` comes in parts that share a number."""
    number = 1
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            encoding = encoding or json.detect_encoding(stream.peek(4)[:4])
            text = io.TextIOWrapper(stream, encoding, errors="tileweave.mark")
            while line := text.readline(limit):
                if found := _NOT_TEXT.search(line):
                    cause = "a NUL byte" if found[0] == "\0" else "bytes that do not decode"
                    raise ValueError(
                        f"{path}, line {number}: this is not {encoding} text, as it holds {cause}; "
                        "if the file has another encoding, name it, as in data.encoding=cp1252"
                    )
                # Files that were joined end to end have a byte-order mark at each seam.
                yield number, line.lstrip("\ufeff")
                number += line.endswith("\n")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise ValueError(f"{path}, line {number}: cannot read the file: {error}") from error


def _field(line: str, field: str, where: str) -> str | Chat:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{where}: broken JSON at column {error.pos + 1} ({error.msg}); "
            "JSON Lines holds one whole object on each line"
        ) from error
    if not isinstance(record, dict):
        raise ValueError(f'{where}: expected one object on the line, such as {{"{field}": "..."}}')
    if record.get(field) is None and isinstance(record.get(_MESSAGES), list):
        field = _MESSAGES
    if field not in record:
        raise ValueError(
            f"{where}: no field {field!r}, only {list(record)}; set data.text_field to the text's"
        )
    if not isinstance(messages := record[field], list):
        return clean(record[field], f"{where}: field {field!r}")
    if not all(isinstance(one, dict) and isinstance(one.get("role"), str) for one in messages):
        raise ValueError(
            f"{where}: field {field!r} is not a string, or a list of messages such as "
            '{"role": "user", "content": "..."}'
        )
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError(f"{where}: no message has the role 'assistant', so none would be learnt")
    # Tables that are saved as JSON give each message every key, and null where it had none.
    messages = [{key: v for key, v in message.items() if v is not None} for message in messages]
    for number, message in enumerate(messages, 1):
        content = message.get("content", "" if "tool_calls" in message else None)
        message["content"] = clean(content, f"{where}: the content of message {number}")
    return Chat(messages, record.get("tools"), where)


def clean(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{what} is {json.dumps(text)[:40]}, not a string")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{what} holds half of a \\u surrogate pair, or bytes that do not decode")
    return normalize("NFC", re.sub("\r\n?", "\n", text))
