"""The size and checksum of each file of a checkpoint. The ranks share out the reading."""

import glob
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
import xxhash

from tileweave_recipes.machine.files import NewerFormat, read_json, write_json

FILE = "checksums.json"
_VERSION = 1


class _Entry(NamedTuple):
    size: int
    xxh3_64: str


def write_checksums(folder: Path) -> None:
    """Every rank calls it. Records every file, and puts all on disk."""

    def record(name: str) -> _Entry | None:
        flush(path := folder / name)
        return None if path.is_dir() else _measure(path)

    listing: list[list[str]] = [[]]
    if dist.get_rank() == 0:
        names = glob.glob("**", root_dir=folder, recursive=True, include_hidden=True)
        listing = [sorted(names, key=lambda name: -os.path.getsize(f"{folder}/{name}"))]
    dist.broadcast_object_list(listing)
    entries = _map_over_ranks(record, listing[0])
    if dist.get_rank() == 0:
        files = {name: entry._asdict() for name, entry in sorted(entries.items()) if entry}
        write_json(folder / FILE, _VERSION, {"files": files})
        flush(folder / FILE)
        flush(folder)


def find_damage(folder: Path, unchecked: Sequence[str] = ()) -> str | None:
    """What differs from the record, if there is one. Every rank of a process group calls it."""
    if not (folder / FILE).exists():
        return None
    try:
        entries = read_json(folder / FILE, _VERSION, _entries, "a list of checksums")
    except NewerFormat:
        raise
    except ValueError as error:
        return str(error)

    def compare(name: str) -> str | None:
        path, saved = folder / name, entries[name]
        try:
            if (size := path.stat().st_size) != saved.size:
                return f"{path} has {size:,} bytes, and {saved.size:,} were saved"
            if _measure(path) != saved:
                return f"{path} does not match its checksum"
        except OSError as error:
            return f"cannot read {path}: {error.strerror}"
        return None

    skipped = tuple(f"{name}/" for name in unchecked)
    names = (name for name in entries if not f"{name}/".startswith(skipped))
    by_size = sorted(names, key=lambda name: -entries[name].size)
    if faults := sorted(filter(None, _map_over_ranks(compare, by_size).values())):
        return "; ".join(faults[:3]) + f"; and {len(faults) - 3} more" * (len(faults) > 3)
    return None


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _entries(files: dict[str, Any]) -> dict[str, _Entry]:
    return {name: _Entry(**entry) for name, entry in dict(files).items()}


def _measure(path: Path) -> _Entry:
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, xxhash.xxh3_64)  # type: ignore[arg-type]
    return _Entry(path.stat().st_size, digest.hexdigest())


def _map_over_ranks[T](work: Callable[[str], T], names: list[str]) -> dict[str, T]:
    if not dist.is_initialized():
        return {name: work(name) for name in names}
    shares: list[Any] = [None] * dist.get_world_size()
    own = {name: work(name) for name in names[dist.get_rank() :: len(shares)]}
    dist.all_gather_object(shares, own)
    return {name: result for share in shares for name, result in share.items()}
