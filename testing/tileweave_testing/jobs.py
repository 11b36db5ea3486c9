"""Runs the `tileweave` command as a user would, in a process group that the test can watch."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tileweave_recipes.config import Config, DataConfig, LayoutConfig, ModelConfig, TrainConfig
from tileweave_testing import toy_framework

TILEWEAVE = (sys.executable, "-m", "tileweave_recipes")
TOY = ("framework=toy", "train.device=cpu", "train.tensorboard=false")


def toy_config(cache_dir, ep=1, **train):
    settings = {"device": "cpu", "micro_batch_size": 4, "tensorboard": False, **train}
    return Config(
        framework=toy_framework.ToySettings(),
        model=ModelConfig(vocab_size=256),
        layout=LayoutConfig(ep=ep, dp=1),
        data=DataConfig(cache_dir=str(cache_dir)),
        train=TrainConfig(**settings),
    )


class Command:
    """Starts in `folder` with the toy framework on its path. Leaving the block ends all of it."""

    def __init__(self, folder, *words, program=TILEWEAVE, timeout=300):
        plugins = toy_framework.register(folder / "plugins")
        environment = os.environ | {
            "PYTHONPATH": f"{plugins}{os.pathsep}{os.environ['PYTHONPATH']}",
            "XDG_CACHE_HOME": str(folder / "cache"),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        self.timeout = timeout
        self._log = Path(folder) / f"output-{time.monotonic_ns()}.txt"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*program, *map(str, words)],
                cwd=folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for child in self.descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            self.process.send_signal(signal.SIGKILL)
            self.process.wait()
        self.process.stdin.close()

    @property
    def output(self):
        return self._log.read_text()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def wait_until(self, condition):
        deadline = time.monotonic() + self.timeout
        while not condition():
            assert self.process.poll() is None, f"ended early:\n{self.output}"
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            time.sleep(0.05)

    def finish(self, code=0):
        assert self.process.wait(self.timeout) == code, self.output
        return self.output


class Session(Command):
    """Runs commands one after another in one process, so that torch is imported once."""

    _SCRIPT = """
import json, sys
from tileweave_recipes.cli import main
for line in sys.stdin:
    print(f"\\nexit status {main(json.loads(line))}.", flush=True)
"""

    def __init__(self, folder):
        super().__init__(folder, "-c", self._SCRIPT, program=[sys.executable])

    def run(self, *words, code=0):
        start = len(self.output)
        self.process.stdin.write(json.dumps(list(map(str, words))).encode() + b"\n")
        self.process.stdin.flush()
        self.wait_until(lambda: re.search(r"exit status \d+\.", self.output[start:]))
        assert f"exit status {code}." in self.output[start:], self.output[start:]
        return self.output[start:]


def run_command(folder, *words, code=0, **options):
    with Command(folder, *words, **options) as command:
        return command.finish(code)


def assert_all_end(processes, timeout=60):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + timeout
    while (alive := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in alive:
        process.kill()
    assert not alive


def trace(rows):
    """What two runs of one job must have in common, to the bit."""
    return [(row["step"], row["loss"], row["grad_norm"], row["lr"]) for row in rows]
