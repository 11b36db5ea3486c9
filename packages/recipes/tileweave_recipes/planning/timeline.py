"""Draws one rank's timeline: a line for each worker, a colour for each op."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from tileweave_plan.trace import Span


def draw_timeline(spans: Sequence[Span], title: str, path: Path) -> None:
    workers = sorted({(span.queue, span.worker) for span in spans})
    lines = {worker: line for line, worker in enumerate(workers)}
    boxes: dict[str, list[list[tuple[float, float]]]] = {}
    for span in spans:
        left, right, line = span.start * 1e3, span.end * 1e3, lines[span.queue, span.worker]
        corners = [(left, line), (right, line), (right, line + 0.85), (left, line + 0.85)]
        boxes.setdefault(span.task.op, []).append(corners)

    figure = Figure(figsize=(13, min(2.5 + 0.07 * len(workers), 12)))
    axes = figure.add_axes((0.07, 0.2, 0.8, 0.68) if len(workers) < 16 else (0.07, 0.08, 0.8, 0.86))
    palette = colormaps["tab10" if len(boxes) <= 10 else "tab20"]
    for index, (op, polygons) in enumerate(boxes.items()):
        axes.add_collection(PolyCollection(polygons, facecolors=palette(index), label=op, lw=0))
    firsts = {queue: line for (queue, _), line in reversed(lines.items())}
    axes.set_yticks(list(firsts.values()), list(firsts))
    end = max(span.end for span in spans) * 1e3
    axes.set(xlim=(0, end), ylim=(len(workers), 0), xlabel="ms")
    axes.set_title(title, parse_math=False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=110)
