"""`tileweave qualify`: runs each check and benchmark that has no current result here."""

import argparse
import math
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import chdir, closing, suppress
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path
from textwrap import indent

from tileweave_bench.harness.report import markdown
from tileweave_bench.qualify import headline, results, tables
from tileweave_bench.qualify.items import ITEMS, Item
from tileweave_bench.qualify.runner import Runner
from tileweave_recipes.machine import signals
from tileweave_recipes.machine.devices import count_devices, default_device_type

_ROOT = Path(__file__).parents[4]


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if not (_ROOT / "conftest.py").exists():
        parser.error("it runs the tests and writes the manual, so run it from a checkout")
    if not args.minutes > 0:
        parser.error(f"--minutes {args.minutes} leaves no time")
    try:
        records = results.read()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.tables:
        for page, text in tables.pages(_ROOT, records).items():
            page.write_text(text)
        headline.draw(records, _ROOT / headline.CHART)
        return 0
    device = "cpu" if args.rehearse else args.device or default_device_type()
    if device != "cpu" and not count_devices(device):
        parser.error(f"--device {device}: this machine has no such device")
    if args.rehearse:
        items = [item for item in ITEMS if "cuda" in item.devices and item.tiny]
    else:
        items = [item for item in ITEMS if device in item.devices]
    for pattern in args.items:
        if not any(fnmatch(item.name, pattern) for item in items):
            parser.error(f"{pattern!r} is none of {', '.join(item.name for item in items)}")
    items = [item for item in items if any(fnmatch(item.name, p) for p in args.items or ["*"])]
    runner = Runner(device, args.output.absolute(), 60 * args.minutes, args.commit or _commit())
    print(f"{'A rehearsal on ' * args.rehearse}{runner.hardware}, backend {runner.backend}")
    due, num_faults = _due(runner, items, [] if args.again or args.rehearse else records)
    if args.list:
        for item in due:
            _say(item.name, "due")
        return 0
    with chdir(_ROOT), signals.on_stop_signal(signals.interrupt):
        return int(_work(runner, due, args.rehearse) + num_faults > 0)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tileweave qualify", description=__doc__)
    add = parser.add_argument
    add("items", nargs="*", metavar="ITEM", help="names or patterns, such as 'moe-*'; default: all")
    add("--minutes", type=float, default=math.inf, help="stop by then; the next call goes on")
    add("--device", choices=("cpu", "cuda", "npu"), help="default: an accelerator, if there is one")
    add("--again", action="store_true", help="also run the items whose result is current")
    add("--list", action="store_true", help="only say what would run")
    add("--rehearse", action="store_true", help="run tiny GPU items on the CPU, and record nothing")
    add("--tables", action="store_true", help="only rewrite the manual's tables from the results")
    add("--commit", help="the one to record, for a copy of the checkout without git")
    add("--output", type=Path, default=Path("outputs/qualify"), help="for logs and a results copy")
    return parser


def _commit() -> str:
    with suppress(OSError):
        command = ["git", "-C", str(_ROOT), "rev-parse", "--short", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return ""


def _due(
    runner: Runner, items: Sequence[Item], records: Sequence[results.Record]
) -> tuple[list[Item], int]:
    """What to run, and how many current results are faults.

    Items that have run on a like device come last, so that an H200 goes on from an H100.
    """
    due: list[Item] = []
    later: list[Item] = []
    num_faults = 0
    for item in items:
        current = {each.hardware: each for each in records if runner.is_up_to_date(each, item)}
        if record := current.get(runner.hardware):
            _say(item.name, f"{record.outcome} earlier", record.detail)
            num_faults += record.outcome != "passed"
        elif reason := runner.skip_reason(item):
            _say(item.name, "skipped", reason)
        else:
            (later if current else due).append(item)
    return due + later, num_faults


def _work(runner: Runner, items: Sequence[Item], rehearsal: bool) -> int:
    """Saves each result as it comes, and returns how many are faults."""
    runner.folder.mkdir(parents=True, exist_ok=True)
    began, outcomes = time.monotonic(), []
    with closing(runner.run(items, rehearsal)) as records:
        for record in records:
            if not rehearsal and record.outcome != "skipped":
                results.add(record)
                shutil.copy(results.FILE, runner.folder)
            outcomes.append(record.outcome)
            seconds = time.monotonic() - began
            _say(record.item, f"{record.outcome} at {seconds:.0f} s", record.detail)
            if record.targets:
                print(indent(markdown(map(asdict, record.targets)), "    "), flush=True)
    if left := [item.name for item in items[len(outcomes) :]]:
        print(f"Left for the next call: {', '.join(left)}")
    print(f"The log is in {runner.folder}.")
    if {*outcomes} - {"skipped"} and not rehearsal:
        print(f"The results are in {results.FILE}. `make tables` puts them in the manual.")
    return sum(outcome not in ("passed", "skipped") for outcome in outcomes)


def _say(name: str, state: str, detail: str = "") -> None:
    print(f"  {name:<24}{state}{': ' * bool(detail)}{detail}", flush=True)
