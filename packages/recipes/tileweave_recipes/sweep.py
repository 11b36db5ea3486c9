"""What happens before and after the jobs of `tileweave train -m`."""

import logging
from itertools import count
from pathlib import Path
from typing import Any, cast

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from tileweave_recipes.compose import CONFIG_NAME, FOLDER_RESOLVER
from tileweave_recipes.reports.outputs import has_results
from tileweave_recipes.reports.records import RESUMABLE_KEYS, JobRecord
from tileweave_recipes.reports.report import write_report
from tileweave_recipes.trainers import load_framework

preload: list[str] = []
"""Slow imports of every framework in the sweep, which its CPU ranks then share."""

FAILED = ".failed"
"""Left in the sweep's folder by a job that did not finish. It may run on another machine, and
leaves its `job.json` alone if that describes earlier results."""

_logger = logging.getLogger(__name__)


class Sweep(Callback):
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Says which jobs cannot run. Each is refused again, and recorded, when its turn comes."""
        from tileweave_recipes.training.preflight import Machine, prepare
        from tileweave_recipes.training.resume import inherit

        launcher = config.hydra.launcher
        num_tasks = launcher.get("nodes", 1) * launcher.get("tasks_per_node", 1)
        machine = Machine(num_tasks if num_tasks > 1 else None, "Slurm" not in launcher._target_)
        jobs = _list_jobs(config)
        folder = Path(config.hydra.sweep.dir)
        (folder / FAILED).unlink(missing_ok=True)
        numbers, unused = _choose_folders(folder, jobs)
        OmegaConf.register_new_resolver(
            FOLDER_RESOLVER, lambda job: numbers.get(job, unused + job), replace=True
        )
        refusals, folders = [], []
        for number, overrides in zip(numbers.values(), jobs, strict=True):
            try:
                raw = hydra.compose(CONFIG_NAME, overrides)
                job = prepare(inherit(raw, overrides, folder / str(number), machine), machine)
            except HydraException:
                return  # Hydra says so itself, and starts nothing.
            except ValueError as error:
                refusals.append(f"job {number} cannot run ({' '.join(overrides)}):\n    {error}")
            else:
                preload.extend(load_framework(job.framework.name).preload)
                folders += [job.checkpoint.dir] if job.checkpoint.dir else []
        for refusal in refusals:
            _logger.warning("%s", refusal)
        if jobs and len(refusals) == len(jobs):
            raise SystemExit("no job of this sweep can run")
        if len(set(folders)) < len(folders):
            raise SystemExit(
                "the jobs of this sweep would share checkpoint.dir and resume each other; "
                "leave it unset, and choose the sweep's folder with hydra.sweep.dir"
            )

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        code = int((folder / FAILED).exists())
        (folder / FAILED).unlink(missing_ok=True)
        try:
            write_report(folder)
        except Exception as error:
            is_named = isinstance(error, ValueError | OSError)
            _logger.error("could not draw the report: %s", error, exc_info=not is_named)
            code = 1
        raise SystemExit(code)


def _choose_folders(folder: Path, jobs: list[list[str]]) -> tuple[dict[int, int], int]:
    """Each job's folder: its own from an earlier sweep, or else the lowest without results.

    Also a number above all those with results, for jobs that are not known yet.
    """
    used = (path for path in folder.glob("*") if path.name.isdecimal() and has_results(path))
    earlier = {int(path.name): JobRecord.find(path) for path in used}
    taken, records = set(earlier), [JobRecord(overrides) for overrides in jobs]
    words = [record.identity(ignored=()) for record in records]
    swept = {word.partition("=")[0] for job in words for word in job ^ words[0]}
    ignored, free = RESUMABLE_KEYS - swept, (number for number in count() if number not in taken)
    numbers = {}
    for job, record in enumerate(records):
        wanted = record.identity(ignored)
        own = [n for n, other in earlier.items() if other and other.identity(ignored) == wanted]
        numbers[job] = min(own) if own else next(free)
        earlier.pop(numbers[job], None)
    return numbers, max(taken, default=-1) + 1


def _list_jobs(config: DictConfig) -> list[list[str]]:
    """Each job's overrides. Other sweepers choose theirs as they go."""
    sweeper = config.hydra.sweeper
    if not sweeper._target_.endswith("BasicSweeper"):
        return []
    words = [f"{key}={values}" for key, values in (sweeper.params or {}).items()]
    words += cast(list[str], OmegaConf.to_container(config.hydra.overrides.task))
    [jobs] = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(words), None)
    return jobs
