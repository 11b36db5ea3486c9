"""Runs one command in a process group of its own, and tells how it ended."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_DEVICE_FAULT = re.compile(
    r".*(illegal (memory access|instruction)|misaligned address|unspecified launch failure"
    r"|device-side assert|uncorrectable ECC|aicore (error|exception)).*"
)
_FAILURE = re.compile(r".*(FAILED|ERROR SUMMARY|\| (wrong|failed|the case failed):).*")


class ExitStatus(NamedTuple):
    outcome: str
    """As in a `Record`, or "stopped" if time ran out."""
    detail: str = ""


def run(
    command: Sequence[str],
    log: Path,
    must_stop: Callable[[], bool],
    timeout: float,
    environment: Mapping[str, str] | None = None,
) -> ExitStatus:
    """Adds its output to `log`. A command that is silent for `timeout` seconds has hung."""
    settings = {**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})}
    with log.open("ab") as output:
        start = size = output.tell()
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=settings,
            process_group=0,
        )
    last_output = time.monotonic()
    try:
        while process.poll() is None:
            if size != (size := log.stat().st_size):
                last_output = time.monotonic()
            if must_stop():
                return ExitStatus("stopped")
            if time.monotonic() - last_output > timeout:
                last = _since(start, log).strip().rpartition("\n")[2]
                return ExitStatus("hung", f"silent for {timeout:.0f} s after: {last}"[:200])
            time.sleep(0.05)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A stuck driver can keep it from dying.
            process.wait(10)
    return _judge(process.returncode, _since(start, log))


def _since(start: int, log: Path) -> str:
    return log.read_bytes()[start:].decode(errors="replace")


def _judge(code: int, output: str) -> ExitStatus:
    if code == 0:
        return ExitStatus("passed")
    if fault := _DEVICE_FAULT.search(output):
        return ExitStatus("device fault", _brief(fault[0]))
    if code < 0:
        return ExitStatus("crashed", signal.strsignal(-code) or "")
    failure = _FAILURE.search(output)
    return ExitStatus(
        "failed", _brief(failure[0] if failure else output.strip().rpartition("\n")[2])
    )


def _brief(line: str) -> str:
    return " ".join(line.replace("|", " ").split())[:200]
