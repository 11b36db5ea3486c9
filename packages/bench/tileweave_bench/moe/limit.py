"""The processor's arithmetic limit, from the register loop in `limit.cpp`."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from tileweave_bench.harness.comparison import Unavailable
from tileweave_bench.harness.timing import SelfTimed
from tileweave_bench.moe.measure import Passes
from tileweave_bench.moe.problems import MoeShape

SOURCE = Path(__file__).with_suffix(".cpp")
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-pthread")


@contextmanager
def arithmetic_limit(shape: MoeShape, dtype: torch.dtype) -> Iterator[Passes]:
    """The time that the passes' multiply-adds take at the loop's rate, on torch's threads."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise Unavailable(f"there is no C++ compiler called {compiler[0]!r}")
    if dtype != torch.float32 and platform.machine() != "x86_64":
        raise Unavailable("it has 16-bit loops for x86 only")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limit")
        subprocess.run([*compiler, *FLAGS, "-march=native", SOURCE, "-o", program], check=True)
        command = [str(program), str(torch.get_num_threads()), str(dtype).removeprefix("torch.")]

        def time_ms(operations: int, num_calls: int) -> float:
            return 1e3 * operations / float(subprocess.check_output(command))

        yield (
            SelfTimed(partial(time_ms, shape.forward_operations)),
            SelfTimed(partial(time_ms, shape.operations)),
        )
