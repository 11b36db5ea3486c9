"""`tileweave bench peers`: installs the CPU peers that need another torch than ours.

They get an environment of their own, in the user's cache, and each runs in a process of it.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import distributions
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor

from tileweave_bench.harness.comparison import Unavailable
from tileweave_bench.harness.timing import SelfTimed

PEERS = ("kt-kernel", "zentorch")
WORKER = Path(__file__).with_name("external_worker.py")
# zentorch is built for one release of torch. kt-kernel pins an older one, but only takes addresses.
_INSTALLS = (
    ("torch==2.13.0", "zentorch==2.13.0.2", "gguf==0.19.0", "packaging"),
    ("--no-deps", "kt-kernel==0.7.2"),
)


def environment() -> Path:
    return user_cache_path("tileweave") / "peers"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("tileweave bench peers", description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="to build it with (default: ours)")
    python, folder = parser.parse_args(argv).python, environment()
    pip = (folder / "bin/python", "-I", "-m", "pip", "install")
    try:
        subprocess.run([python, "-I", "-m", "venv", "--clear", folder], check=True)
        for arguments in _INSTALLS:
            subprocess.run([*pip, *arguments], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"The peers were not installed: {error}", file=sys.stderr)
        return 1
    print(f"Installed {' and '.join(PEERS)} in {folder}. `tileweave bench moe` now times them.")
    return 0


def versions() -> dict[str, str]:
    """Of the peers that are installed."""
    sites = [*map(str, environment().glob("lib/python*/site-packages"))]
    return {peer: each.version for peer in PEERS for each in distributions(name=peer, path=sites)}


@contextmanager
def start(
    peer: str, problem: Sequence[Tensor], job: str | None = None
) -> Iterator[tuple[Sequence[Tensor], SelfTimed, SelfTimed | None]]:
    """The peer's results, its forward, and its step if it has a backward.

    `job` names another of the worker's jobs than the peer's usual one. The process is suspended
    between its turns, since its idle threads would spin.
    """
    if not problem[0].is_cpu:
        raise Unavailable("needs a CPU")
    if peer not in versions():
        raise Unavailable("it is not installed; run `tileweave bench peers`")
    ours, theirs = Pipe()
    with tempfile.TemporaryDirectory() as folder, ours:
        file = Path(folder, "tensors.pt")
        torch.save([tensor.detach() for tensor in problem], file)
        with theirs:
            python = environment() / "bin/python"
            command = [*map(str, (python, "-I", WORKER, job or peer, file, theirs.fileno()))]
            settings = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
            # A Python from conda-forge has a newer C++ library beside it than the system may have.
            settings.setdefault("LD_LIBRARY_PATH", str(python.resolve().parents[1] / "lib"))
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdout=2, env=settings)

        def ask(*request: object) -> Any:
            process.send_signal(signal.SIGCONT)
            try:
                ours.send(request)
                return ours.recv()
            except (EOFError, ConnectionError):
                raise RuntimeError(f"its process ended with status {process.wait()}") from None
            finally:
                process.send_signal(signal.SIGSTOP)

        try:
            if reason := ask(torch.is_grad_enabled()):
                raise Unavailable(reason)
            results = torch.load(file, weights_only=True)
            step = SelfTimed(partial(ask, "step")) if len(results) > 1 else None
            yield results, SelfTimed(partial(ask, "forward")), step
        finally:
            process.kill()
            process.wait()
