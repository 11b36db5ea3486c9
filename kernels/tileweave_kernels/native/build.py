"""Compiles the native kernels into a cache, and loads them.

`python -m tileweave_kernels.native.build` does so ahead of time.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from filelock import FileLock
from platformdirs import user_cache_path

SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_LONGEST_BUILD_SECONDS = 900
_VECTOR_FLAGS = {
    "AVX2": "-mavx2 -mfma -mf16c",
    "AVX512": "-mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c",
}
"""By the instruction set that torch itself uses. With any other, its vectors need no flags."""
_BF16_FLAGS = {"avx512_bf16": "-mavx512bf16", "amx_bf16": "-mamx-tile -mamx-bf16"}


def has_micro_kernels() -> bool:
    return torch.backends.cpu.get_cpu_capability() in _VECTOR_FLAGS


def compiler_flags() -> list[str]:
    """Multiply-adds are fused only where the source says so, which fixes the results' bits."""
    vectors = torch.backends.cpu.get_cpu_capability()
    vectors = vectors if vectors in _VECTOR_FLAGS else "DEFAULT"
    has = torch.cpu.get_capabilities() if vectors == "AVX512" else {}
    return [
        *("-std=c++20", "-O3", "-ffp-contract=off", "-fno-strict-aliasing"),
        *_VECTOR_FLAGS.get(vectors, "").split(),
        *(flag for name, flags in _BF16_FLAGS.items() if has.get(name) for flag in flags.split()),
        *(f"-DCPU_CAPABILITY={vectors}", f"-DCPU_CAPABILITY_{vectors}", "-DNDEBUG"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        *("-isystem", str(_TORCH / "include")),
    ]


def sources() -> list[Path]:
    return sorted(path for path in SOURCES.rglob("*") if path.suffix in (".cpp", ".h"))


def cache_folder() -> Path:
    return Path(os.environ.get("TILEWEAVE_CACHE") or user_cache_path("tileweave")).absolute()


def library_path() -> Path:
    """Of a sound library in the cache, which it builds if there is none.

    A file's name holds a key of the sources and the machine, the compiler's version and a checksum.
    Machines that share a home folder may differ in all of those, or have no compiler at all.
    """
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    machine = (
        torch.__version__,
        torch.version.git_version,
        platform.libc_ver(),
        platform.machine(),
    )
    key = _digest(
        repr((machine, compiler, compiler_flags())).encode(), *map(Path.read_bytes, sources())
    )
    version = "*"
    if shutil.which(compiler[0]):
        version = _digest(subprocess.run([*compiler, "--version"], capture_output=True).stdout)
    folder, stem = cache_folder(), f"native-{key}-{version}"

    def find() -> Path | None:
        paths = sorted(folder.glob(f"{stem}-*.so"))
        return next(
            (path for path in paths if path.stem.endswith(_digest(path.read_bytes()))), None
        )

    if path := find():
        return path
    if version == "*":
        raise _NotBuiltError(
            f"there is no C++ compiler called {compiler[0]!r}; install g++, or name one in CXX"
        )
    folder.mkdir(parents=True, exist_ok=True)
    # Ranks that start together take turns, and all but the first find the library there.
    with FileLock(folder / f"{stem}.lock", _LONGEST_BUILD_SECONDS):
        return find() or _build(compiler, folder, stem)


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path()))


@cache
def load() -> str | None:
    """Loads the library. Returns why it could not, or None."""
    try:
        library()
    except _NotBuiltError as error:
        return str(error)
    except OSError as error:
        return (
            f"its library cannot be written or loaded ({error}); set TILEWEAVE_CACHE to a writable "
            "folder from which programs may run"
        )
    return None


class _NotBuiltError(Exception):
    pass


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _build(compiler: list[str], folder: Path, stem: str) -> Path:
    print(f"Tileweave: compiling its CPU kernels, once, into {folder}", file=sys.stderr)
    with TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, "native.so")
        command: list[str | Path] = [
            *(*compiler, *compiler_flags(), "-shared", "-fPIC", "-fvisibility=hidden"),
            *(SOURCES / "library.cpp", "-o", built),
            *("-L", _TORCH / "lib", "-ltorch_cpu", "-lc10"),
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise _NotBuiltError(
                f"{compiler[0]} failed ({'; '.join(errors[:3]) or done.stderr[-500:]}); "
                "name GCC 11 or Clang 14, or a newer one, in CXX"
            )
        return built.replace(folder / f"{stem}-{_digest(built.read_bytes())}.so")


if __name__ == "__main__":
    sys.exit((problem := load()) and f"The native backend is unavailable: {problem}")
