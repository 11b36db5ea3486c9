"""A benchmark's results as a table, a JSON file and a chart."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from tileweave.backends import select_backend
from tileweave_recipes.machine.devices import device_name
from tileweave_recipes.machine.versions import installed_version

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """One contender on one case. `figures` are named with their unit, as in `forward_ms`."""

    case: str
    contender: str
    figures: Mapping[str, float] = field(default_factory=dict)
    note: str = ""
    """Why there are no figures, or anything else that a reader must know."""


@dataclass(frozen=True)
class Verdict:
    """One target on one case."""

    case: str
    target: str
    value: float | None
    verdict: str
    """One of "met", "missed" or "not shown"."""
    note: str = ""


def describe_machine(device: torch.device, packages: Sequence[str] = ()) -> dict[str, str]:
    """Ranks on a CPU share its threads, unless OMP_NUM_THREADS gives each its own."""
    machine = {"device": device_name(device.type), "backend": select_backend("auto", device).name}
    if device.type == "cpu":
        machine["threads"] = str(torch.get_num_threads())
    versions = {package: installed_version(package) for package in ("torch", "triton", *packages)}
    return machine | {key: value for key, value in versions.items() if value}


def format_table(results: Sequence[Result]) -> str:
    """A Markdown table that also reads well in a terminal."""
    names = list(dict.fromkeys(name for result in results for name in result.figures))
    rows = [["case", "contender", *names, "note"]]
    for result in results:
        cells = [
            format_figure(result.figures[name]) if name in result.figures else "" for name in names
        ]
        rows.append([result.case, result.contender, *cells, result.note])
    if not any(result.note for result in results):
        rows = [row[:-1] for row in rows]
    return markdown(rows)


def _format_verdicts(verdicts: Sequence[Verdict]) -> str:
    rows = [["case", "target", "value", "verdict", "note"]]
    for each in verdicts:
        value = "" if each.value is None else f"{each.value:.4g}"
        rows.append([each.case, each.target, value, each.verdict, each.note])
    return markdown(rows)


def markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def format_figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Report:
    name: str
    machine: Mapping[str, str]
    results: Sequence[Result]
    verdicts: Sequence[Verdict] = ()
    complete: bool = True
    """False while there are cases that have not run."""

    def save(self, charted: str, folder: Path) -> None:
        """Writes NAME.json, NAME.md and NAME.png, a chart of figure `charted`."""
        document = {
            "version": FORMAT_VERSION,
            "machine": self.machine,
            "results": [*map(asdict, self.results)],
            "targets": [*map(asdict, self.verdicts)],
            "complete": self.complete,
        }
        folder.mkdir(parents=True, exist_ok=True)
        replace_text(folder / f"{self.name}.json", json.dumps(document, indent=1) + "\n")
        replace_text(folder / f"{self.name}.md", self._text())
        _draw(self.results, charted, self._heading(), folder / f"{self.name}.png")

    def show(self, folder: Path) -> None:
        print(self._text())
        print(f"Wrote {self.name}.md, {self.name}.json and {self.name}.png to {folder}")

    def _heading(self) -> str:
        return ", ".join(v if k == "device" else f"{k} {v}" for k, v in self.machine.items())

    def _text(self) -> str:
        parts = [self._heading(), format_table(self.results)]
        if self.verdicts:
            parts.append(_format_verdicts(self.verdicts))
        if not self.complete:
            parts.append("The run ended before its last case was done.")
        return "\n\n".join(parts) + "\n"


def replace_text(path: Path, text: str) -> None:
    """A run that is killed meanwhile leaves the earlier text whole."""
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(text)
    draft.replace(path)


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
