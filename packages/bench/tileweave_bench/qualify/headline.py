"""The README's speed section: a chart and a few rows, all of the kernels that ship."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from tileweave_bench.harness.report import markdown
from tileweave_bench.harness.results import OURS, fastest_peer
from tileweave_bench.qualify.results import Record

CHART = "docs/speed.svg"
_MOST_ROWS = 8
_WORKS = {
    "cuda": [
        ("moe-qwen3-30b", "* even", "Qwen3-30B's experts, 8,192 tokens"),
        ("moe-dsv3-ep32", "* even", "Eight of DeepSeek-V3's experts, 4,096 tokens"),
        ("mhc-8192x4096-classic", "*", "mHC, 8,192 tokens of width 4,096"),
        ("step-megatron", "*no mHC", "Megatron-Core step, 1B model, 32,768 tokens"),
    ],
    "cpu": [
        ("moe-granite-1b-2048", "* even", "Granite 1B's experts, 2,048 tokens"),
        ("moe-cpu", "* even", "32 experts of 512 x 256, 1,024 tokens"),
        ("mhc-512x4096-classic", "*", "mHC, 512 tokens of width 4,096"),
        ("step-megatron", "*no mHC", "Megatron-Core step, 53M model, 2,048 tokens"),
        ("step-megatron-mhc", "*", "Megatron-Core step with mHC, 54M model, 2,048 tokens"),
        ("model", "*", "Granite 1B, {case}"),
        ("lora", "*", "Granite 1B, {case}"),
        ("generate", "*", "Granite 1B, {case}"),
        ("moe-granite-1b", "* even", "Granite 1B's experts, 256 tokens"),
        ("ep-2", "*", "MoE layer on two ranks, 1,024 tokens each"),
    ],
}
"""The item, the case and the words of each row. The first that have results are shown."""


class Row(NamedTuple):
    work: str
    peer: str
    speed_up: float
    record: Record


def rows(records: Sequence[Record]) -> list[Row]:
    """For each type of device, from the hardware that has the most current results."""
    found = []
    for device, works in _WORKS.items():
        current = [each for each in reversed(records) if each.device == device and each.is_current]
        for hardware, _ in Counter(each.hardware for each in current).most_common(1):
            by_item = {each.item: each for each in current if each.hardware == hardware}
            for item, pattern, words in works:
                found += _rows_of(by_item[item], pattern, words) if item in by_item else []
    return found[:_MOST_ROWS]


def _rows_of(record: Record, pattern: str, words: str) -> list[Row]:
    found = []
    for case, results in record.cases.items():
        ours, peer = fastest_peer(results, [OURS, OURS.title()]), fastest_peer(results)
        if fnmatch(case, pattern) and ours and peer:
            work = f"{'GPU: ' * (record.device == 'cuda')}{words.format(case=case)}"
            speed_up = peer.figures["step_ms"] / ours.figures["step_ms"]
            found.append(Row(f"{work}, {record.precision}", peer.contender, speed_up, record))
    return found


def section(records: Sequence[Record]) -> str:
    shown = rows(records)
    on = {row.record.device: row.record for row in shown}
    parts = ["The kernels that ship have not been timed yet."] * (not shown)
    if shown:
        cells = [
            {"Work": row.work, "Fastest peer": row.peer, "Speed-up": f"{row.speed_up:.2f}"}
            for row in shown
        ]
        parts += [f"![Each row's speed-up as a bar]({CHART})", markdown(cells)]
    sentences = []
    if cpu := on.get("cpu"):
        sentences.append(f"CPU rows are of {cpu.versions['threads']} threads on an {cpu.hardware}.")
    sentences.append(
        f"GPU rows are of an {on['cuda'].hardware}." if "cuda" in on else _gpu(records)
    )
    return "\n\n".join([*parts, "\n".join(sentences)])


def _gpu(records: Sequence[Record]) -> str:
    """How the GPU stands while it has no current figures."""
    timed = [each for each in records if each.device == "cuda" and each.item.startswith("moe-")]
    ratios = [
        r.figures["vs_best_peer"] for t in timed for r in t.rows if "vs_best_peer" in r.figures
    ]
    earlier = ""
    if ratios:
        earlier = (
            f"; on an {timed[-1].hardware}, earlier MoE kernels ran at {min(ratios):.1f} to "
            f"{max(ratios):.1f} times the speed of the peers that were timed with them"
        )
    return f"The GPU kernels that ship have not been timed{earlier}."


def draw(records: Sequence[Record], path: Path) -> None:
    """The same results give the same bytes."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shown = rows(records)[::-1]
    figure = Figure((8.5, 0.9 + 0.36 * len(shown)), layout="constrained")
    axes = figure.add_subplot()
    colours = ["#2a6fb0" if row.speed_up >= 1 else "#9aa5b1" for row in shown]
    bars = axes.barh([r.work for r in shown], [r.speed_up for r in shown], 0.62, color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=4, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="#333333", linestyle="--", linewidth=1)
    axes.set_xlabel("Speed, with the fastest peer as 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)
    axes.margins(x=0.14)
    with rc_context({"svg.hashsalt": CHART, "svg.fonttype": "path"}):
        figure.savefig(path, metadata={"Date": None})
