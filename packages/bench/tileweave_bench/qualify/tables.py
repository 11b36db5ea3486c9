"""The manual's tables, made from the results. A page marks one as `<!-- table: NAME -->`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from tileweave_bench.harness.report import format_figure, markdown
from tileweave_bench.harness.results import OURS, Result, fastest_peer, is_ours
from tileweave_bench.harness.targets import TARGETS
from tileweave_bench.qualify import headline
from tileweave_bench.qualify.items import ITEMS
from tileweave_bench.qualify.results import Record

_MARKED = re.compile(r"^<!-- table: (.+) -->\n(?s:.*?)^<!-- end -->", re.MULTILINE)
_DEVICES = {"cuda": "NVIDIA GPUs", "cpu": "CPUs", "npu": "Ascend NPUs"}


def pages(root: Path, records: Sequence[Record]) -> dict[Path, str]:
    """The text that each page with such tables should have."""

    def fill(marked: re.Match[str]) -> str:
        return f"<!-- table: {marked[1]} -->\n{_TABLES[marked[1]](records)}\n<!-- end -->"

    texts = {page: page.read_text() for page in [root / "README.md", *root.glob("docs/*.md")]}
    return {page: _MARKED.sub(fill, text) for page, text in texts.items() if _MARKED.search(text)}


def _age(record: Record) -> str:
    return "" if record.is_current else ", earlier kernels"


def _runs(records: Sequence[Record]) -> str:
    """For each check, how its items ended on each kind of hardware."""
    rows = []
    for title in dict.fromkeys(item.title for item in ITEMS):
        row = {"Check": title}
        for device, column in _DEVICES.items():
            names = [item.name for item in ITEMS if item.title == title and device in item.devices]
            found = [each for each in records if each.device == device and each.item in names]
            counts = Counter((each.hardware, each.outcome + _age(each)) for each in found)
            states = [
                f"{hardware}: {f'{number} of {len(names)} ' * (number < len(names))}{state}"
                for (hardware, state), number in counts.items()
            ]
            row[column] = "; ".join(states) or ("not run" if names else "")
        rows.append(row)
    details = dict.fromkeys(f"- {each.hardware}: {each.detail}" for each in records if each.detail)
    return "\n".join([markdown(rows), "", *details]).strip()


def _targets(device: str, records: Sequence[Record]) -> str:
    """Today's targets, with the range over each workload's cases on each kind of hardware."""
    judged: dict[str, list[tuple[str, list[Result]]]] = defaultdict(list)
    for record in records:
        if record.device == device and record.targets and record.is_current:
            judged[record.hardware] += record.cases.items()
    rows = []
    for workload in TARGETS[device]:
        for number, target in enumerate(workload.targets):
            rows.append({"Work": "" if number else workload.title, "Target": str(target)})
            for hardware, cases in judged.items():
                found = [target.judge(results) for case, results in cases if workload.has(case)]
                values = sorted(each.value for each in found if each.value is not None)
                ends = dict.fromkeys(map(target.format, values[:1] + values[-1:]))
                verdicts = {each.verdict for each in found}
                worst = min(verdicts, key=("missed", "not shown", "met").index, default="")
                rows[-1][hardware] = f"{' to '.join(ends)}, {worst}" if ends else "not measured"
    return markdown(rows)


def _figures(patterns: str, figure: str, second: str, records: Sequence[Record]) -> str:
    """A table for each machine: a row a case, a column a contender, and `second` in brackets."""
    groups = defaultdict(list)
    for record in records:
        if any(fnmatch(record.item, pattern) for pattern in patterns.split()):
            groups[record.hardware + _age(record), record.commit].append(record)
    parts = []
    for (hardware, commit), group in groups.items():
        rows = [row for record in group for row in _rows(record, figure, second)]
        # Every row gets every column, so that the speed-up stays last.
        columns = {name: "" for row in rows for name in row if name != "Speed-up"}
        versions = {name: value for each in group for name, value in each.versions.items()}
        facts = ", ".join(f"{name} {value}" for name, value in versions.items() if value)
        notes = {
            f"- {row.contender}: {row.note}": None
            for record in group
            for row in record.rows
            if row.note and figure == "step_ms"
        }
        if rows:
            caption = f"**{hardware}:** {facts}, commit {commit or 'unknown'}."
            parts += [caption, markdown(columns | row for row in rows), "\n".join(notes)]
    return "\n\n".join(filter(None, parts)) or "Not measured."


def _rows(record: Record, figure: str, second: str) -> Iterator[dict[str, str]]:
    for case, results in record.cases.items():
        timed = [row for row in results if figure in row.figures]
        cells = {
            re.sub(r", \w+ mHC", "", row.contender): format_figure(row.figures[figure])
            + (f" ({format_figure(row.figures[second])})" if second in row.figures else "")
            for row in timed
        }
        ours = [row for row in timed if row.contender.lower() == OURS]
        ours = ours or [row for row in timed if is_ours(row.contender)]
        if figure.endswith("_ms") and ours and (peer := fastest_peer(timed, figure=figure)):
            cells["Speed-up"] = f"{peer.figures[figure] / min(r.figures[figure] for r in ours):.2f}"
        if cells and not any("time_ratio" in row.figures for row in results):
            yield {"Case": f"{case}, {record.precision}"} | cells


_TABLES: dict[str, Callable[[Sequence[Record]], str]] = {
    "headline": headline.section,
    "runs": _runs,
    "cpu targets": partial(_targets, "cpu"),
    "gpu targets": partial(_targets, "cuda"),
    "moe": partial(_figures, "moe-*", "step_ms", ""),
    "moe forward": partial(_figures, "moe-* decode", "forward_ms", ""),
    "one thread": partial(_figures, "one-thread", "step_ms", ""),
    "moe memory": partial(_figures, "moe-*", "kept_mib", "peak_mib"),
    "fp8": partial(_figures, "fp8-*", "step_ms", "forward_ms"),
    "packed": partial(_figures, "packed-*", "step_ms", "forward_ms"),
    "mhc": partial(_figures, "mhc-*", "step_ms", "forward_ms"),
    "ep": partial(_figures, "ep-*", "step_ms", ""),
    "npu": partial(_figures, "npu-bench-*", "step_ms", ""),
    "megatron": partial(_figures, "step-megatron*", "step_ms", "peak_mib"),
    "deepspeed": partial(_figures, "step-deepspeed*", "step_ms", "peak_mib"),
    "model": partial(_figures, "model generate", "step_ms", ""),
    "lora": partial(_figures, "lora", "step_ms", "peak_mib"),
    "gpt-oss": partial(_figures, "qlora-gpt-oss*", "tokens_per_second", "peak_gb"),
    "nf4": partial(_figures, "qlora-nf4", "first_loss", "held_out_loss"),
}
