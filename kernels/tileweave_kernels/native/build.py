"""Compiles the native kernels into a cache, and loads them.

`python -m tileweave_kernels.native.build` does so ahead of time.
"""

import ctypes
import os
import shlex
import sys
from functools import cache
from pathlib import Path

import torch

from tileweave_kernels.common.compiled import Library, NotBuiltError, cached_path, cpp_files

SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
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
    return cpp_files(SOURCES)


def library_path() -> Path:
    library = Library(
        "native",
        "its CPU kernels",
        shlex.split(os.environ.get("CXX") or "c++"),
        [*compiler_flags(), "-fvisibility=hidden"],
        SOURCES / "library.cpp",
        ["-L", str(_TORCH / "lib"), "-ltorch_cpu", "-lc10"],
        "install g++, or name one in CXX",
        "name GCC 11 or Clang 14, or a newer one, in CXX",
    )
    return cached_path(library, sources(), torch.__version__, torch.version.git_version)


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path()))


@cache
def load() -> str | None:
    """Loads the library. Returns why it could not, or None."""
    try:
        library()
    except NotBuiltError as error:
        return str(error)
    except OSError as error:
        return (
            f"its library cannot be written or loaded ({error}); set TILEWEAVE_CACHE to a writable "
            "folder from which programs may run"
        )
    return None


if __name__ == "__main__":
    sys.exit((problem := load()) and f"The native backend is unavailable: {problem}")
