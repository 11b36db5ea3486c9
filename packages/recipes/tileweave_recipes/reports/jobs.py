"""The jobs under a folder, with the figures that compare them."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from tileweave_recipes.reports.metrics import Row, read_metrics
from tileweave_recipes.reports.outputs import EARLIER, RECORD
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
            name=printable(str(path.relative_to(folder))),
            label=printable(" ".join(word for word in record.overrides if word not in shared)),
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


def printable(text: str) -> str:
    """A file's name may hold control characters, or bytes that are not text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _experiment(job: Job) -> dict[str, Any]:
    """All that must be equal for two jobs' speeds to be compared."""
    config = job.record.config or {}
    return {group: config[group] for group in config if group not in ("kernels", "checkpoint")}
