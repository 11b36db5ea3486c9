"""The table and picture that compare the jobs under a folder."""

from pathlib import Path
from statistics import fmean

from tabulate import tabulate

from tileweave_recipes.planning.estimate import format_bytes
from tileweave_recipes.reports.jobs import Job, load_jobs, printable
from tileweave_recipes.reports.outputs import EARLIER, PICTURE, TABLE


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
    rows = [[job.name, job.label, job.record.status, *_cells(job)] for job in jobs]
    sides = ["left"] * 3 + ["right"] * 7
    lines = [tabulate(rows, header, "plain", disable_numparse=True, colalign=sides), ""]
    if any(job.rows for job in jobs):
        lines.append("Expert load is the busiest expert's share of its layer against an even one.")
    for job in jobs:
        if reason := job.record.reason:
            lines += map(printable, f"job {job.name} {job.record.status}: {reason}".splitlines())
        if since := job.record.settings_since:
            lines.append(
                f"job {job.name} had other settings up to step {since}; see its {EARLIER}/"
            )
    finished = [job for job in jobs if job.rows and job.record.status == "finished"]
    if len(finished) > 1:
        best = max(finished, key=lambda job: job.speed)
        lines.append(f"fastest: job {best.name}, {best.label}")
    return "\n".join(lines)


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
