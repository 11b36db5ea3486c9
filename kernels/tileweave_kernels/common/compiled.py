"""The cache of the shared libraries that backends compile on first use."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

_LONGEST_BUILD_SECONDS = 900


class NotBuiltError(RuntimeError):
    """Its text says what is missing."""


class Library(NamedTuple):
    name: str
    title: str
    """What it is to the user, such as "its CPU kernels"."""
    compiler: Sequence[str]
    flags: Sequence[str]
    source: Path
    link_flags: Sequence[str]
    if_absent: str
    """What to do if there is no such compiler."""
    if_failed: str


def cache_folder() -> Path:
    return Path(os.environ.get("TILEWEAVE_CACHE") or user_cache_path("tileweave")).absolute()


def cpp_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in (".cpp", ".h", ".hpp"))


def cached_path(library: Library, files: Iterable[Path], *versions: object) -> Path:
    """Of a sound library in the cache, which it builds if there is none.

    A file's name holds a key of `files`, `versions` and the machine, the compiler's version and a
    checksum. Machines that share a home folder may differ in all of those, or have no compiler.
    """
    compiler, machine = library.compiler, (platform.libc_ver(), platform.machine())
    settings = repr((versions, machine, compiler, library.flags))
    key = _digest(settings.encode(), *map(Path.read_bytes, files))
    version = "*"
    if shutil.which(compiler[0]):
        version = _digest(subprocess.run([*compiler, "--version"], capture_output=True).stdout)
    folder, stem = cache_folder(), f"{library.name}-{key}-{version}"

    def find() -> Path | None:
        paths = sorted(folder.glob(f"{stem}-*.so"))
        return next(
            (path for path in paths if path.stem.endswith(_digest(path.read_bytes()))), None
        )

    if path := find():
        return path
    if version == "*":
        raise NotBuiltError(f"there is no C++ compiler called {compiler[0]!r}; {library.if_absent}")
    folder.mkdir(parents=True, exist_ok=True)
    # Ranks that start together take turns, and all but the first find the library there.
    with FileLock(folder / f"{stem}.lock", _LONGEST_BUILD_SECONDS):
        return find() or _build(library, folder, stem)


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _build(library: Library, folder: Path, stem: str) -> Path:
    print(f"Tileweave: compiling {library.title}, once, into {folder}", file=sys.stderr)
    with TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, "library.so")
        command: list[str | Path] = [*library.compiler, *library.flags, "-shared", "-fPIC"]
        command += [library.source, "-o", built, *library.link_flags]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise NotBuiltError(
                f"{library.compiler[0]} failed ({'; '.join(errors[:3]) or done.stderr[-500:]}); "
                f"{library.if_failed}"
            )
        return built.replace(folder / f"{stem}-{_digest(built.read_bytes())}.so")
