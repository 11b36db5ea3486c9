"""Checks the C++ with clang-format, and the native kernels with clang-tidy. `--fix` formats it."""

import subprocess
import sys
from pathlib import Path

from tileweave_kernels.common.compiled import cpp_files
from tileweave_kernels.native.build import SOURCES, compiler_flags


def main() -> int:
    programs = Path(sys.executable).parent
    mode = ["-i"] if "--fix" in sys.argv else ["--dry-run", "--Werror"]
    tidy = [programs / "clang-tidy", "--quiet", SOURCES / "library.cpp", "--", "-Wall", "-Wextra"]
    formatter = [programs / "clang-format", *mode, *cpp_files(SOURCES.parent)]
    commands = (formatter, [*tidy, *compiler_flags()])
    return max(subprocess.run(command).returncode for command in commands)


if __name__ == "__main__":
    sys.exit(main())
