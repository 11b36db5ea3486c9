"""Works through the items that this machine can run, until they are done or time is up."""

import json
import os
import shlex
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import torch

from tileweave_bench.harness.precision import training_dtype
from tileweave_bench.harness.report import describe_machine
from tileweave_bench.harness.results import Result, Verdict
from tileweave_bench.moe import external
from tileweave_bench.qualify import process, results
from tileweave_bench.qualify.fingerprint import fingerprint
from tileweave_bench.qualify.items import Item
from tileweave_bench.qualify.results import Record
from tileweave_recipes.machine.devices import count_devices
from tileweave_recipes.machine.versions import installed_version

_SILENCE_TIMEOUT_SECONDS = {"cuda": 300, "npu": 600, "cpu": 1800}
_PROBE_SECONDS = 40
_FREE_CORES = 2
"""Compiling leaves these to the item that is running."""


class Runner:
    def __init__(self, device: str, folder: Path, seconds: float, commit: str = "") -> None:
        self.device, self.folder, self.commit = device, folder, commit
        self._deadline, self._closed = time.monotonic() + seconds, threading.Event()
        self._machine = describe_machine(torch.device(device))
        self.hardware, self.backend = self._machine.pop("device"), self._machine.pop("backend")
        self.arch = "{}{}".format(*torch.cuda.get_device_capability()) if device == "cuda" else ""
        self._log = folder / "qualify.log"

    def skip_reason(self, item: Item) -> str | None:
        if self.device != "cpu" and count_devices(self.device) < item.num_devices:
            return f"needs {item.num_devices} devices"
        if self.arch and int(self.arch) < item.min_arch:
            return f"needs sm_{item.min_arch} or newer"
        missing = [n for n in item.needs if not (installed_version(n) or shutil.which(n))]
        return f"needs {', '.join(missing)}" if missing else None

    def is_up_to_date(self, record: Record, item: Item) -> bool:
        """Whether running the item here would add nothing to `record` but its hardware."""
        alike = (record.item, record.backend, record.arch) == (item.name, self.backend, self.arch)
        has_peers = _versions(item.peers).keys() <= record.versions.keys()
        return alike and has_peers and record.is_current

    def run(self, items: Sequence[Item], rehearsal: bool = False) -> Generator[Record, None, None]:
        """Yields the result of each item that ends in time."""
        timeout = _SILENCE_TIMEOUT_SECONDS[self.device]
        with self._precompiling(items if self.backend == "triton" else []) as jobs:
            for item in items:
                kernels = fingerprint(self.backend, self.arch, item.blocks)
                compiling = [jobs[job] for job in item.precompile if job in jobs]
                wait(compiling, max(min(timeout, self._deadline - time.monotonic()), 0))
                record = self._run_item(item, rehearsal, timeout)
                if record.outcome == "stopped":
                    return
                yield replace(record, fingerprint=kernels)
                if record.outcome not in ("passed", "skipped") and not self._device_works():
                    return

    def _must_stop(self) -> bool:
        return self._closed.is_set() or time.monotonic() > self._deadline

    @contextmanager
    def _precompiling(self, items: Sequence[Item]) -> Iterator[Mapping[str, Future]]:
        """A job that fails costs only time: its item then compiles for itself."""
        cores = sorted(os.sched_getaffinity(0))
        cores = cores[_FREE_CORES:] or cores
        start = ["nice", sys.executable, "-m", "tileweave_bench.qualify.precompile", self.arch]
        settings = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        rules = (self.folder / "ahead.log", self._must_stop, float("inf"), settings)
        # A process inherits the cores of the thread that starts it.
        pool = ThreadPoolExecutor(len(cores), "precompile", os.sched_setaffinity, (0, cores))
        jobs = dict.fromkeys(job for item in items for job in item.precompile)
        try:
            yield {job: pool.submit(process.run, [*start, *job.split()], *rules) for job in jobs}
        finally:
            self._closed.set()
            pool.shutdown(cancel_futures=True)

    def _run_item(self, item: Item, rehearsal: bool, timeout: float) -> Record:
        """Its outcome is "skipped" if it checked nothing, and "stopped" if time ran out."""
        with tempfile.TemporaryDirectory() as out:
            values = {"python": sys.executable, "device": self.device, "out": out}
            has_bf16 = training_dtype(torch.device(self.device)) == torch.bfloat16
            values["other_dtype"] = "float32" if has_bf16 else "bfloat16"

            def run(line: str) -> process.ExitStatus:
                command = [word.format(**values) for word in shlex.split(line)]
                with self._log.open("a") as log:
                    print(f"\n=== {item.name}: {shlex.join(command)}", file=log)
                return process.run(command, self._log, self._must_stop, timeout)

            outcome, detail = run(item.probe) if item.probe else ("passed", "")
            if outcome == "passed":
                outcome, detail = run(f"{item.command} {item.tiny if rehearsal else item.size}")
            elif outcome != "stopped":
                outcome = "skipped"
            if reason := _why_no_test_ran(Path(out, "tests.xml")):
                outcome, detail = "skipped", reason
            record = Record(
                item.name,
                self.device,
                self.hardware,
                outcome,
                detail,
                commit=self.commit,
                backend=self.backend,
                arch=self.arch,
                blocks=item.blocks,
                versions=self._machine | _versions([*item.needs, *item.peers]),
            )
            report = next(Path(out).glob("*.json"), None)
            return _with_report(record, report) if report else record

    def _device_works(self) -> bool:
        """A device that stays broken would otherwise be recorded against every later item."""
        if self.device == "cpu":
            return True
        code = f"import torch; assert torch.ones(8, device='{self.device}').sum() == 8"
        probe = process.run(
            [sys.executable, "-c", code], self._log, self._must_stop, _PROBE_SECONDS
        )
        if probe.outcome not in ("passed", "stopped"):
            print(f"The device no longer works: {probe.detail}")
        return probe.outcome == "passed"


def _versions(packages: Sequence[str]) -> dict[str, str]:
    found = {name: installed_version(name) or external.versions().get(name) for name in packages}
    return {name: version for name, version in found.items() if version}


def _why_no_test_ran(junit_xml: Path) -> str:
    """Empty unless pytest chose tests and skipped all of them."""
    tests = [*ElementTree.parse(junit_xml).iter("testcase")] if junit_xml.exists() else []
    skips = [skip for test in tests if (skip := test.find("skipped")) is not None]
    return skips[0].get("message", "?") if tests and len(skips) == len(tests) else ""


def _with_report(record: Record, path: Path) -> Record:
    report = json.loads(path.read_text(), parse_float=lambda text: float(f"{float(text):.4g}"))
    rows = [Result(**row) for row in report["results"]]
    return replace(
        record,
        dtype=report["machine"]["dtype"],
        versions={
            **record.versions,
            **{k: v for k, v in report["machine"].items() if k == "threads"},
        },
        rows=[row for row in rows if row.figures or "needs a CUDA device" not in row.note],
        targets=[Verdict(**target) for target in report["targets"]],
    )


def qualification_status(device: str) -> str:
    """Whether the installed kernels have been qualified on this kind of device."""
    runner = Runner(device, Path(), 0)
    here = (runner.hardware, runner.backend)
    records = [record for record in results.read() if (record.hardware, record.backend) == here]
    current = [record for record in records if record.is_current]
    passed = [record.item for record in current if record.outcome == "passed"]
    if faults := [f"{each.item} {each.outcome}" for each in current if each.outcome != "passed"]:
        return f"not qualified: {', '.join(faults)}"
    if ("doctor" if device == "npu" else "kernels") in passed:
        return f"qualified: {len(passed)} item(s) passed with these kernels"
    reason = "its results are of other kernels" if records else "it has no results"
    return f"not qualified: {reason}; `make qualify` in a checkout checks them"
