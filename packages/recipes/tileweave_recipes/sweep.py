"""What happens before and after the jobs of `tileweave train -m`."""

import logging
from pathlib import Path
from typing import Any, cast

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from tileweave_recipes.compose import CONFIG_NAME
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.reports.report import find_jobs, write_report
from tileweave_recipes.trainers import load_framework

preload: list[str] = []
"""Slow imports of every framework in the sweep, which its CPU ranks then share."""

_logger = logging.getLogger(__name__)


class Sweep(Callback):
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Says which jobs cannot run. Each is refused again, and recorded, when its turn comes."""
        from tileweave_recipes.training.preflight import Machine, prepare

        launcher = config.hydra.launcher
        num_tasks = launcher.get("nodes", 1) * launcher.get("tasks_per_node", 1)
        machine = Machine(num_tasks if num_tasks > 1 else None, "Slurm" not in launcher._target_)
        jobs = _list_jobs(config)
        refusals, folders = [], []
        for number, overrides in enumerate(jobs):
            try:
                job = prepare(hydra.compose(CONFIG_NAME, overrides), machine)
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
        code = max((JobRecord.read(job).exit_code for job in find_jobs(folder)), default=1)
        try:
            write_report(folder)
        except Exception:
            _logger.exception("could not draw the report of %s", folder)
            code = code or 1
        raise SystemExit(code)


def _list_jobs(config: DictConfig) -> list[list[str]]:
    """Each job's overrides. Other sweepers choose theirs as they go."""
    sweeper = config.hydra.sweeper
    if not sweeper._target_.endswith("BasicSweeper"):
        return []
    words = [f"{key}={values}" for key, values in (sweeper.params or {}).items()]
    words += cast(list[str], OmegaConf.to_container(config.hydra.overrides.task))
    [jobs] = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(words), None)
    return jobs
