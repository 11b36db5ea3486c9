"""A benchmark's results as a table, a JSON file and a chart."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from tabulate import tabulate

from tileweave.backends import select_backend
from tileweave_bench.harness.results import Result, Verdict
from tileweave_recipes.machine.devices import device_name
from tileweave_recipes.machine.files import replace_text
from tileweave_recipes.machine.versions import installed_version

_FORMAT_VERSION = 1


def describe_machine(device: torch.device, packages: Sequence[str] = ()) -> dict[str, str]:
    """Ranks on a CPU share its threads, unless OMP_NUM_THREADS gives each its own."""
    machine = {"device": device_name(device.type), "backend": select_backend("auto", device).name}
    if device.type == "cpu":
        machine["threads"] = str(torch.get_num_threads())
    versions = {package: installed_version(package) for package in ("torch", "triton", *packages)}
    return machine | {key: value for key, value in versions.items() if value}


def markdown(rows: Iterable[Mapping[str, object]]) -> str:
    """A table with a column for each key. Columns that no row fills are left out."""
    cells = [{key: format_figure(value) for key, value in row.items()} for row in rows]
    columns = {key: [row.get(key, "") for row in cells] for each in cells for key in each}
    filled = {key: column for key, column in columns.items() if any(column)}
    return tabulate(filled, "keys", "github", disable_numparse=True)


def format_figure(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value or "")


def format_results(results: Sequence[Result]) -> str:
    names = {name: "" for row in results for name in row.figures}
    return markdown(
        {"case": row.case, "contender": row.contender, **names, **row.figures, "note": row.note}
        for row in results
    )


@dataclass
class Report:
    name: str
    machine: Mapping[str, str]
    results: list[Result] = field(default_factory=list)
    targets: list[Verdict] = field(default_factory=list)
    complete: bool = False
    """False while there are cases that have not run."""

    def save(self, charted: str, folder: Path) -> None:
        """Writes NAME.json, NAME.md and NAME.png, a chart of figure `charted`."""
        document = {"version": _FORMAT_VERSION} | asdict(self)
        replace_text(folder / f"{self.name}.json", json.dumps(document, indent=1) + "\n")
        replace_text(folder / f"{self.name}.md", str(self))
        _draw(self.results, charted, self._heading(), folder / f"{self.name}.png")

    def _heading(self) -> str:
        return ", ".join(v if k == "device" else f"{k} {v}" for k, v in self.machine.items())

    def __str__(self) -> str:
        parts = [self._heading(), format_results(self.results), markdown(map(asdict, self.targets))]
        parts += [] if self.complete else ["The run ended before its last case was done."]
        return "\n\n".join(filter(None, parts)) + "\n"


def _draw(results: Sequence[Result], charted: str, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    drawn = [result for result in results if charted in result.figures]
    cases = list(dict.fromkeys(result.case for result in drawn))
    contenders = list(dict.fromkeys(result.contender for result in drawn))
    figure = Figure((9, 1 + 0.25 * len(drawn) + 0.6 * len(cases)), layout="constrained")
    figure.suptitle(f"{charted}: {title}", fontsize="medium", wrap=True)
    for position, case in enumerate(cases):
        axes = figure.add_subplot(len(cases), 1, position + 1)
        rows = [result for result in reversed(drawn) if result.case == case]
        values = [result.figures[charted] for result in rows]
        colours = [f"C{contenders.index(result.contender)}" for result in rows]
        bars = axes.barh([result.contender for result in rows], values, color=colours)
        axes.bar_label(bars, list(map(format_figure, values)), padding=3)
        axes.set_title(case, loc="left", fontsize="medium")
        axes.margins(x=0.1)
    figure.savefig(path, dpi=110)
