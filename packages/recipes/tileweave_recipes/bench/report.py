"""A benchmark's results as a table, a JSON file and a chart."""

import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from tileweave_recipes.versions import installed_version

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """One contender on one case. `figures` are named with their unit, as in `forward_ms`."""

    case: str
    contender: str
    figures: Mapping[str, float] = field(default_factory=dict)
    note: str = ""
    """Why there are no figures, or anything else that a reader must know."""


def describe_machine(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{_processor()}, {torch.get_num_threads()} threads a process"
    versions = {package: installed_version(package) for package in ("torch", "triton")}
    return {"device": name} | {key: value for key, value in versions.items() if value}


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def format_table(results: Sequence[Result]) -> str:
    """A Markdown table that also reads well in a terminal."""
    names = list(dict.fromkeys(name for result in results for name in result.figures))
    rows = [["case", "contender", *names, "note"]]
    for result in results:
        cells = [_figure(result.figures[name]) if name in result.figures else "" for name in names]
        rows.append([result.case, result.contender, *cells, result.note])
    if not any(result.note for result in results):
        rows = [row[:-1] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def write_report(
    name: str, results: Sequence[Result], charted: str, device: torch.device, folder: Path
) -> None:
    """Prints the table and writes NAME.md, NAME.json and NAME.png, a chart of figure `charted`."""
    machine = describe_machine(device)
    heading = ", ".join([machine["device"], *(f"{k} {v}" for k, v in list(machine.items())[1:])])
    table = f"{heading}\n\n{format_table(results)}\n"
    print(table)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(table)
    document = {"version": FORMAT_VERSION, "machine": machine, "results": [*map(asdict, results)]}
    (folder / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")
    _draw(results, charted, heading, folder / f"{name}.png")
    print(f"Wrote {name}.md, {name}.json and {name}.png to {folder}")


def _draw(results: Sequence[Result], charted: str, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    drawn = [result for result in results if charted in result.figures]
    cases = list(dict.fromkeys(result.case for result in drawn))
    contenders = list(dict.fromkeys(result.contender for result in drawn))
    figure = Figure((9, 1 + 0.25 * len(drawn) + 0.6 * len(cases)), layout="constrained")
    figure.suptitle(f"{charted}: {title}", fontsize="medium")
    for position, case in enumerate(cases):
        axes = figure.add_subplot(len(cases), 1, position + 1)
        rows = [result for result in reversed(drawn) if result.case == case]
        values = [result.figures[charted] for result in rows]
        colours = [f"C{contenders.index(result.contender)}" for result in rows]
        bars = axes.barh([result.contender for result in rows], values, color=colours)
        axes.bar_label(bars, list(map(_figure, values)), padding=3)
        axes.set_title(case, loc="left", fontsize="medium")
        axes.margins(x=0.1)
    figure.savefig(path, dpi=110)
