"""Compiles the native kernels into a cache, and loads them.

`python -m tileweave_kernels.native.build` does so ahead of time.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_LONGEST_BUILD_SECONDS = 900
_VECTOR_FLAGS = {
    "AVX2": "-mavx2 -mfma -mf16c",
    "AVX512": "-mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c",
}
"""By the instruction set that torch itself uses. With any other, its vectors need no flags."""
_BF16_FLAGS = {"avx512_bf16": "-mavx512bf16", "amx_bf16": "-mamx-tile -mamx-bf16"}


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


def library_path() -> Path:
    """Machines that share a home folder may differ in their processor and their C library."""
    versions = (torch.__version__, torch.version.git_version, *platform.libc_ver())
    key = hashlib.sha256(repr((versions, platform.machine(), compiler_flags())).encode())
    for path in sources():
        key.update(path.read_bytes())
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("TILEWEAVE_CACHE") or Path(caches, "tileweave")
    return Path(folder, f"native-{key.hexdigest()[:16]}.so").absolute()


@cache
def load() -> str | None:
    """Registers `torch.ops.tileweave_native`. Returns why it could not, or None."""
    path = library_path()
    try:
        if not path.exists():
            _build(path)
    except _NotBuiltError as error:
        return str(error)
    except OSError as error:
        return f"its cache cannot be written ({error}); set TILEWEAVE_CACHE to a writable folder"
    try:
        torch.ops.load_library(path)
    except OSError as error:
        return f"{path} does not load ({error.__cause__ or error}); delete it to build it again"
    return None


class _NotBuiltError(Exception):
    pass


def _build(path: Path) -> None:
    """Ranks that start together take turns, and all but the first find the library there."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise _NotBuiltError(
            f"there is no C++ compiler called {compiler[0]!r}; install g++, or name one in CXX"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{platform.node()}-{os.getpid()}")
    command: list[str | Path] = [
        *(*compiler, *compiler_flags(), "-shared", "-fPIC", "-fvisibility=hidden"),
        *(SOURCES / "library.cpp", "-o", partial),
        *("-L", _TORCH / "lib", "-ltorch_cpu", "-lc10"),
    ]
    with FileLock(path.with_suffix(".lock"), _LONGEST_BUILD_SECONDS):
        if path.exists():
            return
        print(f"Tileweave: compiling its CPU kernels, once, into {path.parent}", file=sys.stderr)
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                raise _NotBuiltError(
                    f"{compiler[0]} failed ({'; '.join(errors[:3]) or done.stderr[-500:]}); "
                    "name GCC 11 or Clang 14, or a newer one, in CXX"
                )
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit((problem := load()) and f"The native backend is unavailable: {problem}")
