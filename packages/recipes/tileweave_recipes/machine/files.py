"""Small files that a job keeps: read as any editor saves them, and written whole or not at all."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()))
    except UnicodeError as error:
        raise ValueError(f"{path} cannot be decoded; save it as UTF-8 ({error})") from error


def replace_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, "utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, version: int, fields: dict[str, Any]) -> None:
    replace_text(path, json.dumps({"version": version, **fields}, indent=1))


class NewerFormat(ValueError):
    """A later release wrote the file, which may well be whole."""


def read_json[T](path: Path, newest: int, build: Callable[..., T], what: str) -> T:
    """`build(**fields)` of a file that `write_json` wrote, in any version up to `newest`."""
    try:
        fields = {**json.loads(path.read_bytes())}
        if (version := int(fields.pop("version"))) <= newest:
            return build(**fields)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not {what}: {cause}") from error
    raise NewerFormat(f"{path} has format version {version}; upgrade Tileweave to read it")


def find_broken_json(folder: Path) -> str | None:
    """Which file of a Hugging Face folder its libraries cannot read, and why. They do not say."""
    for path in sorted(folder.glob("*.json")):
        try:
            json.loads(path.read_text("utf-8"))
        except (OSError, ValueError) as error:
            return f"{path} must be JSON in UTF-8, without a byte-order mark ({error})"
    return None
