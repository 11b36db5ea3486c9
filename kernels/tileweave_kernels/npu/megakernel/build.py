"""Compiles the single-launch kernels: with CANN for a device, or with GCC for PTO-ISA's simulator.

PTO-ISA's headers are the user's own copy. Their licence allows development for Huawei's processors
only, so nothing here ships them or anything built from them.

`python -m tileweave_kernels.npu.megakernel.build [device|simulator|cost_model]` builds one.
"""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from tileweave_kernels.common.compiled import Library, NotBuiltError, cached_path, cpp_files

SOURCES = Path(__file__).parents[1] / "csrc"
_OLDEST_GCC = 13
_DEVICE_FLAGS = (
    *("-xcce", "--cce-aicore-arch=dav-c220", "-DMEMORY_BASE", "-std=gnu++17", "-O2"),
    *("-fno-strict-aliasing", "-Wno-macro-redefined", "-Wno-ignored-attributes"),
    *("-mllvm", "-cce-aicore-stack-size=0x8000"),
    *("-mllvm", "-cce-aicore-function-stack-size=0x8000"),
    *("-mllvm", "-cce-aicore-record-overflow=true"),
    *("-mllvm", "-cce-aicore-addr-transform"),
    *("-mllvm", "-cce-aicore-dcci-insert-for-scalar=false"),
)
_HOST_FLAGS = {
    # The simulator's assertions would end the process on a division by zero, which a device allows.
    "simulator": ("-O2", "-D__CPU_SIM", "-DNDEBUG", "-ffp-contract=off"),
    "cost_model": (
        *("-O0", "-D__COSTMODEL", "-D__NPU_ARCH__=2201", "-DPTO_COMM_NOT_SUPPORTED", "-D_DEBUG"),
    ),
}


def pto_headers() -> Path:
    """The folder that holds pto/pto-inst.hpp."""
    if named := os.environ.get("PTO_LIB_PATH"):
        folders = [Path(named, "include"), Path(named)]
        missing = f"PTO_LIB_PATH={named!r} has no include/pto/pto-inst.hpp"
    else:
        folders = [home / "include"] if (home := _cann_home()) else []
        missing = "Huawei's PTO-ISA headers were not found"
    for folder in folders:
        if (folder / "pto/pto-inst.hpp").is_file():
            return folder.absolute()
    raise NotBuiltError(f"{missing}; set PTO_LIB_PATH to a checkout of CANN's pto-isa repository")


def device_path() -> Path:
    advice = "install the CANN toolkit, 8.5 or newer, and source its set_env.sh"
    if (home := _cann_home()) is None:
        raise NotBuiltError(f"CANN was not found, as ASCEND_HOME_PATH names no folder; {advice}")
    folders = (str(home / "bin"), str(home / "compiler/ccec_compiler/bin"), *os.get_exec_path())
    headers = pto_headers()
    library = Library(
        "ascend",
        "its Ascend kernels",
        [shutil.which("bisheng", path=os.pathsep.join(folders)) or "bisheng"],
        [*_DEVICE_FLAGS, f"-I{headers}", f"-I{home / 'include'}"],
        SOURCES / "device.cpp",
        [f"-L{home / 'lib64'}", "-lruntime", "-lstdc++"],
        advice,
        "set PTO_LIB_PATH to a newer pto-isa, or use launch='auto'",
    )
    return cached_path(library, _files(headers))


def host_library(name: str) -> Library:
    """The "simulator" or the "cost_model"."""
    headers = pto_headers()
    advice = f"name GCC {_OLDEST_GCC} or newer in TILEWEAVE_ASCEND_CXX"
    return Library(
        f"ascend_{name}",
        f"its Ascend kernels for PTO-ISA's {name.replace('_', ' ')}",
        _gcc(advice),
        [
            *("-std=c++23", "-fno-strict-aliasing", "-fvisibility=hidden"),
            *(*_HOST_FLAGS[name], "-DPTO_CPU_SIM_ENABLE_BF16", "-isystem", str(headers)),
        ],
        SOURCES / "simulator" / f"{name}.cpp",
        # The process already has the system's C++ library, which may be older.
        ["-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL"],
        advice,
        f"{advice}, and Huawei's pto-isa in PTO_LIB_PATH",
    )


def host_path(name: str) -> Path:
    return cached_path(host_library(name), _files(pto_headers()))


@cache
def load(name: str) -> ctypes.CDLL:
    """The library for the "device", the "simulator" or the "cost_model"."""
    library = ctypes.CDLL(str(device_path() if name == "device" else host_path(name)))
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    signatures: dict[str, list[Any]] = {
        "tileweave_launch": [ctypes.c_uint32, pointer, pointer],
        "tileweave_simulate": [pointer, ctypes.c_size_t, pointer],
        "tileweave_model": [pointer, integer, pointer],
    }
    for function, arguments in signatures.items():
        if entry := getattr(library, function, None):
            entry.argtypes, entry.restype = arguments, ctypes.c_char_p
    return library


def _cann_home() -> Path | None:
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    return Path(home) if home and Path(home).is_dir() else None


def _files(headers: Path) -> list[Path]:
    return [*cpp_files(SOURCES), *cpp_files(headers / "pto")]


def _gcc(advice: str) -> list[str]:
    """Earlier releases have no BF16 type."""
    if named := os.environ.get("TILEWEAVE_ASCEND_CXX"):
        return [named] if shutil.which(named) else shlex.split(named)
    for name in ("g++", *(f"g++-{version}" for version in range(20, _OLDEST_GCC - 1, -1))):
        if shutil.which(name):
            version = subprocess.run([name, "-dumpversion"], capture_output=True, text=True).stdout
            major = version.strip().partition(".")[0]
            if major.isdecimal() and int(major) >= _OLDEST_GCC:
                return [name]
    raise NotBuiltError(f"there is no g++ that PTO-ISA's simulator works with; {advice}")


if __name__ == "__main__":
    target = sys.argv[1] if sys.argv[1:] else "device"
    if target not in ("device", *_HOST_FLAGS):
        sys.exit(f"{target!r} is unknown; use device, simulator or cost_model")
    try:
        print(device_path() if target == "device" else host_path(target))
    except NotBuiltError as error:
        sys.exit(f"The Ascend kernels cannot be built: {error}")
