"""The table and picture that compare the jobs under a folder."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from tileweave_recipes.planning.estimate import format_bytes
from tileweave_recipes.reports.metrics import Row, read_metrics
from tileweave_recipes.reports.outputs import EARLIER, PICTURE, RECORD, TABLE
from tileweave_recipes.reports.records import JobRecord

_WARM_UP_STEPS = 2


@dataclass
class Job:
    name: str
    label: str
    record: JobRecord
    rows: list[Row]
    against_stock: float | None = None

    @property
    def own_rows(self) -> list[Row]:
        """Those of the steps that were taken with the job's present settings."""
        return [row for row in self.rows if row["step"] > self.record.settings_since] or self.rows

    @property
    def speed(self) -> float:
        """Median tokens a second, without the steps that compile kernels and build plans."""
        rows = self.own_rows
        return median(row["tokens_per_second"] for row in rows[_WARM_UP_STEPS:] or rows)

    @property
    def peak_memory(self) -> int:
        return max(row["peak_memory_bytes"] for row in self.own_rows)

    @property
    def is_stock(self) -> bool:
        config = self.record.config
        return config is not None and config["kernels"]["backend"] == "stock"

    def series(self, name: str) -> dict[int, Any]:
        return {row["step"]: row[name] for row in self.rows if name in row}


def find_jobs(folder: Path) -> list[Path]:
    found = {path.parent for path in folder.rglob(RECORD)}
    found -= {path for path in found if path.parent.name == EARLIER and path.parents[1] in found}
    return sorted(found, key=lambda path: (path.parent, len(path.name), path.name))


def load_jobs(folder: Path) -> list[Job]:
    if not (folders := find_jobs(folder)):
        raise ValueError(f"there is no {RECORD} under {folder}; name a run's or sweep's folder")
    found = {path: JobRecord.read(path) for path in folders}
    shared = set.intersection(*(set(record.overrides) for record in found.values()))
    jobs = [
        Job(
            name=_printable(str(path.relative_to(folder))),
            label=_printable(" ".join(word for word in record.overrides if word not in shared)),
            record=record,
            rows=read_metrics(path),
        )
        for path, record in found.items()
    ]
    finished = [job for job in jobs if job.rows and job.record.status == "finished"]
    for baseline in (job for job in finished if job.is_stock):
        for job in finished:
            if not job.is_stock and _experiment(job) == _experiment(baseline):
                job.against_stock = job.speed / baseline.speed
    return jobs


def write_report(folder: Path) -> None:
    jobs = load_jobs(folder)
    table = format_table(jobs)
    print(table, flush=True)
    (folder / TABLE).write_text(table + "\n", "utf-8")
    if trained := [job for job in jobs if job.rows]:
        from tileweave_recipes.reports.picture import draw

        draw(trained, folder / PICTURE)
        print(f"picture: {folder / PICTURE}")


def format_table(jobs: list[Job]) -> str:
    """Plain columns that keep their width in a log file, then a note for each unfinished job."""
    header = ["job", "settings", "status", "step", "loss", "val. loss", "tokens/s", "vs stock"]
    header += ["peak memory", "expert load"]
    rows = [header] + [[job.name, job.label, job.record.status, *_cells(job)] for job in jobs]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if column < 3 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    lines.append("")
    if any(job.rows for job in jobs):
        lines.append("Expert load is the busiest expert's share of its layer against an even one.")
    for job in jobs:
        if reason := job.record.reason:
            lines += map(_printable, f"job {job.name} {job.record.status}: {reason}".splitlines())
        if since := job.record.settings_since:
            lines.append(
                f"job {job.name} had other settings up to step {since}; see its {EARLIER}/"
            )
    finished = [job for job in jobs if job.rows and job.record.status == "finished"]
    if len(finished) > 1:
        best = max(finished, key=lambda job: job.speed)
        lines.append(f"fastest: job {best.name}, {best.label}")
    return "\n".join(lines)


def _printable(text: str) -> str:
    """A file's name may hold control characters, or bytes that are not text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _cells(job: Job) -> list[str]:
    if not job.rows:
        estimated = job.record.estimated_bytes
        return ["-"] * 5 + [f"about {format_bytes(estimated)}" if estimated else "-", "-"]
    validation = list(job.series("validation_loss").values())
    imbalance = job.series("expert_imbalance").values()
    return [
        str(job.rows[-1]["step"]),
        f"{job.rows[-1]['loss']:.4f}",
        f"{validation[-1]:.4f}" if validation else "-",
        f"{job.speed:,.0f}",
        f"{job.against_stock:.2f}x" if job.against_stock else "-",
        format_bytes(job.peak_memory),
        f"{fmean(imbalance):.2f}x" if imbalance else "-",
    ]


def _experiment(job: Job) -> dict[str, Any]:
    """All that must be equal for two jobs' speeds to be compared."""
    config = job.record.config or {}
    return {group: config[group] for group in config if group not in ("kernels", "checkpoint")}
