"""Draws a sweep: loss, speed, speed against stock, peak memory and expert load."""

import math
import textwrap
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure, SubFigure

from tileweave_recipes.reports.jobs import Job

_LOAD_COLUMNS = 4


@rc_context({"text.parse_math": False, "text.usetex": False})  # A `$` in a name is not maths.
def draw(jobs: list[Job], path: Path) -> None:
    routed = [job for job in jobs if job.series("expert_load")]
    num_rows = math.ceil(len(routed) / _LOAD_COLUMNS)
    heights = [7.5 + 0.2 * len(jobs), 2.6 * num_rows + 0.4]
    figure = Figure(figsize=(14, sum(heights)), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]
    axes = top.subplot_mosaic([["loss"] * 3, ["speed", "stock", "memory"]])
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
    top.legend(loc="outside lower center", ncols=2, frameon=False)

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

    if routed:
        _draw_loads(bottom, routed, num_rows)
    figure.savefig(path, dpi=110)


def _draw_loads(figure: SubFigure, jobs: list[Job], num_rows: int) -> None:
    """A panel for each job, with a row for each layer. Dense layers stay blank."""
    panels = figure.subplots(num_rows, min(len(jobs), _LOAD_COLUMNS), squeeze=False).ravel()
    for job, axes in zip(jobs, panels, strict=False):
        by_layer = job.series("expert_load_by_layer")
        # Metrics of earlier releases have only the mean over the layers.
        records = by_layer or {step: [load] for step, load in job.series("expert_load").items()}
        layers = records[step := max(records)]
        count = max(len(shares or ()) for shares in layers)
        grid = count * np.array([shares or [np.nan] * count for shares in layers])
        image = axes.imshow(
            grid, aspect="auto", interpolation="nearest", cmap="coolwarm", vmin=0, vmax=2
        )
        axes.set(title=textwrap.fill(f"job {job.name}, step {step}", 36), xlabel="expert")
        axes.set_ylabel("layer" if by_layer else "mean of the layers")
        axes.locator_params(integer=True, min_n_ticks=1)
        axes.tick_params(left=bool(by_layer), labelleft=bool(by_layer))
    for axes in panels[len(jobs) :]:
        axes.set_axis_off()
    figure.suptitle("Expert load against an even share")
    figure.colorbar(image, ax=panels, extend="max", aspect=12 * num_rows, pad=0.02)
