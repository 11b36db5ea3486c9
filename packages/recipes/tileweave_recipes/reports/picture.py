"""Draws a sweep: loss, speed, speed against stock, peak memory and expert load."""

import textwrap
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tileweave_recipes.reports.jobs import Job


@rc_context({"text.parse_math": False, "text.usetex": False})  # A `$` in a name is not maths.
def draw(jobs: list["Job"], path: Path) -> None:
    figure = Figure(figsize=(14, 8 + 0.1 * len(jobs)), layout="constrained")
    axes = figure.subplot_mosaic([["loss", "loss", "load"], ["speed", "stock", "memory"]])
    palette = colormaps["tab10" if len(jobs) <= 10 else "tab20"]
    colors = [palette(index % palette.N) for index in range(len(jobs))]

    for job, color in zip(jobs, colors, strict=True):
        loss, validation = job.series("loss"), job.series("validation_loss")
        label = textwrap.fill(f"job {job.name}  {job.label}", 80)
        # A stock job's curve lies on its twin's, which shows through the gaps.
        style = "--" if job.is_stock else "-"
        axes["loss"].plot(list(loss), list(loss.values()), style, color=color, label=label)
        axes["loss"].scatter(list(validation), list(validation.values()), color=color, zorder=3)
    axes["loss"].set(title="Loss (dots: validation)", xlabel="step", ylabel="nats a token")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)

    names = [job.name for job in jobs]
    for panel, title, pattern, values in (
        ("speed", "Tokens a second", "{:,.0f}", [job.speed for job in jobs]),
        ("stock", "Speed against stock", "{:.2f}x", [job.against_stock or 0 for job in jobs]),
        ("memory", "Peak memory a rank, GiB", "{:.2f}", [job.peak_memory / 2**30 for job in jobs]),
    ):
        bars = axes[panel].barh(range(len(jobs)), values, color=colors, tick_label=names)
        axes[panel].bar_label(bars, [pattern.format(v) if v else "" for v in values], padding=2)
        axes[panel].set(title=title, ylabel="job", xlim=(0, 1.2 * max(*values, 1e-9)))
        axes[panel].invert_yaxis()
    axes["stock"].set_xlim(0, max(axes["stock"].get_xlim()[1], 1.2))
    axes["stock"].axvline(1, color="black", linewidth=0.8)

    _draw_load(axes["load"], jobs)
    figure.savefig(path, dpi=110)


def _draw_load(axes: Axes, jobs: list["Job"]) -> None:
    loads = [np.mean(list(job.series("expert_load").values()) or [[np.nan]], 0) for job in jobs]
    grid = np.full((len(jobs), max(map(len, loads))), np.nan)
    for row, load in zip(grid, loads, strict=True):
        row[: len(load)] = load * len(load)
    image = axes.imshow(grid, aspect="auto", cmap="coolwarm", vmin=0, vmax=2)
    axes.set(title="Expert load against an even share", xlabel="expert", ylabel="job")
    axes.set_yticks(range(len(jobs)), [job.name for job in jobs])
    axes.figure.colorbar(image, ax=axes, extend="max")
