"""`tileweave train`: the Hydra app."""

import os
import sys
from pathlib import Path
from typing import cast

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from tileweave_recipes import sweep
from tileweave_recipes.compose import CONFIG_NAME, config_dir, for_hydra, register_schemas

# Under torchrun every rank runs Hydra. Only the first gets an output folder.
_NO_FOLDER = ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=stdout"]


def main(argv: list[str]) -> int:
    parser = get_args_parser()
    parser.prog = "tileweave train"
    arguments = parser.parse_intermixed_args(argv)
    overrides = for_hydra(arguments.overrides)
    flags = [word for word in argv if word not in arguments.overrides]
    if "LOCAL_RANK" in os.environ:
        if arguments.multirun:
            parser.error("every rank would run the whole sweep; use -m without torchrun")
        if os.environ["RANK"] != "0":
            overrides += _NO_FOLDER
    register_schemas()
    # Hydra reads sys.argv, and takes overrides only as one unbroken run.
    original, sys.argv = sys.argv, [sys.argv[0], *overrides, *flags]
    try:
        hydra.main(str(config_dir()), CONFIG_NAME, version_base="1.3")(_task)()
    except SystemExit as end:
        if isinstance(end.code, str):
            print(f"tileweave train: {end.code}", file=sys.stderr)
            return 1
        return end.code or 0
    finally:
        sys.argv = original
    return 0


def _task(raw: DictConfig) -> None:
    from tileweave_recipes.training.job import run_job

    settings = HydraConfig.get()
    folder = Path(settings.runtime.output_dir)
    overrides = cast(list[str], OmegaConf.to_container(settings.overrides.task))
    record = run_job(raw, folder, overrides, sweep.preload)
    if settings.mode == RunMode.RUN:
        raise SystemExit(record.exit_code)
    if record.status == "interrupted" and "SUBMITIT_EXECUTOR" not in os.environ:
        print(f"to carry on the sweep, repeat it with hydra.sweep.dir={settings.sweep.dir}")
        raise SystemExit(record.exit_code)
