"""The manual's tables, made from the results. A page marks one as `<!-- table: NAME -->`."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from tileweave_bench.moe import LAUNCHES
from tileweave_bench.qualify.items import ITEMS
from tileweave_bench.qualify.results import Record
from tileweave_bench.report import format_figure, markdown
from tileweave_bench.roster import FLOOR, OURS

_Case = Mapping[str, Mapping[str, float]]
"""Each contender's figures."""

_MARKED = re.compile(r"^<!-- table: (.+) -->\n(?s:.*?)^<!-- end -->", re.MULTILINE)
_DEVICES = {"cuda": "NVIDIA GPUs", "cpu": "CPUs", "npu": "Ascend NPUs"}
_DTYPES = {"bfloat16": "BF16", "float16": "FP16", "float32": "FP32"}

# The README's rows: what to call each, its item, and the start of its case.
_HEADLINES = [
    ("Qwen3-30B's experts", "moe-qwen3-30b", "qwen3-30b even"),
    ("DeepSeek-V3's experts", "moe-dsv3-ep32", "dsv3-ep32 even"),
    ("Qwen3-30B's experts, 512 tokens", "moe-small-batch", "small-batch even"),
    ("An mHC boundary", "mhc-8192x4096-classic", ""),
    ("Small experts", "moe-cpu", "cpu even"),
    ("Small experts", "moe-cpu-fp32", "cpu even"),
    ("An mHC boundary", "mhc-1024x512-classic", ""),
    ("A Megatron-Core step", "step-megatron", ""),
    ("A Megatron-Core step with mHC", "step-megatron-mhc", ""),
    ("A Megatron-Core step", "step-megatron-fp32", ""),
    ("A DeepSpeed step", "step-deepspeed", ""),
    ("Granite 1B, a fine-tuning step", "model", "fine-tuning"),
    ("Granite 1B, generating", "model", "generating"),
    ("Granite 1B, a LoRA step", "lora", ""),
]


def pages(root: Path, records: Sequence[Record]) -> dict[Path, str]:
    """The text that each page with such tables should have."""

    def fill(marked: re.Match[str]) -> str:
        return f"<!-- table: {marked[1]} -->\n{_TABLES[marked[1]](records)}\n<!-- end -->"

    texts = {page: page.read_text() for page in [root / "README.md", *root.glob("docs/*.md")]}
    return {page: _MARKED.sub(fill, text) for page, text in texts.items() if _MARKED.search(text)}


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Without the columns that no row fills."""
    used = [number for number in range(len(header)) if any(row[number] for row in rows)]
    return markdown([[row[number] for number in used] for row in (header, *rows)])


def _age(record: Record) -> str:
    return "" if record.is_current else ", older kernels"


def _grouped[Key](
    records: Sequence[Record], key: Callable[[Record], Key]
) -> dict[Key, list[Record]]:
    groups: dict[Key, list[Record]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return groups


def _runs(records: Sequence[Record]) -> str:
    rows = []
    for shows in dict.fromkeys(item.shows for item in ITEMS):
        cells = []
        for device in _DEVICES:
            names = [item.name for item in ITEMS if item.shows == shows and device in item.devices]
            found = [each for each in records if each.device == device and each.item in names]
            states = [
                f"{hardware}: {_states(group, len(names))}"
                for hardware, group in _grouped(found, lambda each: each.hardware).items()
            ]
            cells.append("; ".join(states) or ("not run" if names else ""))
        rows.append([shows, *cells])
    details = dict.fromkeys(f"- {each.hardware}: {each.detail}" for each in records if each.detail)
    return "\n".join([_table(["Check", *_DEVICES.values()], rows), "", *details]).strip()


def _states(records: Sequence[Record], total: int) -> str:
    counts = Counter(record.outcome + _age(record) for record in records)
    return " and ".join(f"{n} of {total} " * (n < total) + state for state, n in counts.items())


def _cases(record: Record) -> Mapping[str, _Case]:
    cases: dict[str, dict[str, Mapping[str, float]]] = {}
    for row in record.rows:
        if row.figures:
            name = re.sub(r", \w+ mHC$", "", row.contender)
            cases.setdefault(row.case, {})[name] = row.figures
    return cases


def _sides(case: _Case) -> tuple[list[str], str | None]:
    """Our contenders, with the default or else the fastest first; and the fastest peer."""
    timed = sorted((n for n in case if "step_ms" in case[n]), key=lambda n: case[n]["step_ms"])
    ours = [name for name in timed if name.lower().startswith(OURS)]
    peers = [name for name in timed if name not in (*ours, FLOOR)]
    return sorted(ours, key=lambda name: name.lower() != OURS), next(iter(peers), None)


def _ratio(case: _Case, name: str, other: str) -> float:
    """The recorded one, if there is one: it was taken before the times were rounded."""
    recorded = case[name].get("of_floor" if other == FLOOR else "vs_best_peer")
    return recorded or case[other]["step_ms"] / case[name]["step_ms"]


def _verdict(record: Record, name: str) -> str:
    targets = [each for each in record.targets if each.case == name]
    unmet = [
        f"`{each.target}` "
        + (f"missed at {each.value:.3g}" if each.verdict == "missed" else each.verdict)
        for each in targets
        if each.verdict != "met"
    ]
    return ", ".join(unmet) or ("met" if targets else "")


def _caption(record: Record) -> str:
    versions = [f"{name} {version}" for name, version in record.versions.items()]
    facts = [f"backend `{record.backend}`", *versions, f"commit {record.commit or 'unknown'}"]
    return f"**{record.hardware}{_age(record)}:** {', '.join(facts)}."


def _figures(
    pattern: str, first: str, second: str, summary: bool, records: Sequence[Record]
) -> str:
    """A table for each machine: a row a case, a column a contender, and `second` in brackets."""
    chosen = [record for record in records if fnmatch(record.item, pattern)]
    parts = []
    for caption, group in _grouped(chosen, _caption).items():
        rows = [row for record in group for row in _rows(record, first, second, summary)]
        last = ["Speed-up", "Of the floor's speed", "Targets"]
        header = [*dict.fromkeys(name for row in rows for name in row if name not in last), *last]
        notes = dict.fromkeys(
            f"- {row.contender}: {row.note}"
            for record in group
            for row in record.rows
            if summary and row.note and "time_ratio" not in row.figures
            if row.contender != FLOOR or FLOOR in header
        )
        if rows:
            cells = [[row.get(name, "") for name in header] for row in rows]
            parts += [caption, _table(header, cells), "\n".join(notes)]
    return "\n\n".join(filter(None, parts)) or "Not measured."


def _rows(record: Record, first: str, second: str, summary: bool) -> Iterator[dict[str, str]]:
    for name, case in _cases(record).items():
        is_scaling = any("time_ratio" in figures for figures in case.values())
        cells = {
            contender: format_figure(figures[first])
            + (f" ({format_figure(figures[second])})" if second in figures else "")
            for contender, figures in case.items()
            if first in figures
        }
        if not cells or is_scaling != (first == "time_ratio"):
            continue
        ours, peer = _sides(case)
        if summary and ours and peer:
            cells["Speed-up"] = f"{_ratio(case, ours[0], peer):.2f}"
        if summary and ours and FLOOR in case:
            cells["Of the floor's speed"] = f"{_ratio(case, ours[0], FLOOR):.0%}"
        cells["Targets"] = _verdict(record, name) if summary else ""
        dtype = "" if record.dtype in name else f", {_DTYPES[record.dtype]}"
        yield {"Case": name + dtype} | cells


def _headline(records: Sequence[Record]) -> str:
    """Results of older kernels stand only where there are no current ones."""
    rows = []
    for work, item, start in _HEADLINES:
        found = [record for record in records if record.item == item]
        for record in [each for each in found if each.is_current] or found:
            case = next((c for name, c in _cases(record).items() if name.startswith(start)), {})
            ours, peer = _sides(case)
            if ours and (peer or FLOOR in case):
                ratios = {name: f"{_ratio(case, name, peer or FLOOR):.2f}" for name in ours}
                modes = [f"{ratios[f'{OURS} {m}']} {m}" for m in LAUNCHES if f"{OURS} {m}" in ours]
                setting = [f"{work}, {_DTYPES[record.dtype]}", record.hardware + _age(record)]
                against = peer or "none; against the floor"
                rows.append([*setting, against, ", ".join(modes) or ratios[ours[0]]])
    return _table(["Work", "Hardware", "Fastest peer measured", "Speed-up"], rows)


_TABLES: dict[str, Callable[[Sequence[Record]], str]] = {
    "headline": _headline,
    "runs": _runs,
    "moe": partial(_figures, "moe-*", "step_ms", "forward_ms", True),
    "moe memory": partial(_figures, "moe-*", "kept_mib", "peak_mib", False),
    "moe scaling": partial(_figures, "moe-*", "time_ratio", "peak_ratio", True),
    "other experts": partial(_figures, "experts*", "step_ms", "", True),
    "moe ops": partial(_figures, "ops-moe", "us", "", False),
    "fp8": partial(_figures, "fp8-*", "step_ms", "forward_ms", True),
    "mhc": partial(_figures, "mhc-*", "step_ms", "forward_ms", True),
    "mhc ops": partial(_figures, "ops-mhc", "us", "tb_per_second", False),
    "ep": partial(_figures, "ep-*", "step_ms", "", True),
    "megatron": partial(_figures, "step-megatron*", "step_ms", "peak_mib", True),
    "deepspeed": partial(_figures, "step-deepspeed*", "step_ms", "peak_mib", True),
    "model": partial(_figures, "model", "step_ms", "", True),
    "lora": partial(_figures, "lora", "step_ms", "peak_mib", True),
}
