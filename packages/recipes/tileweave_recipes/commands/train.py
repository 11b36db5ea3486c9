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
from tileweave_recipes.machine import config_folder
from tileweave_recipes.machine.shell import format_override

# Under torchrun every rank runs Hydra. Only the first gets an output folder.
_NO_FOLDER = "hydra.run.dir=."


def main(argv: list[str]) -> int:
    parser = get_args_parser()
    parser.prog = "tileweave train"
    arguments = parser.parse_intermixed_args(argv)
    sweeps = arguments.multirun or "hydra.mode=MULTIRUN" in argv
    flags = [word for word in argv if word not in arguments.overrides]
    overrides = for_hydra(arguments.overrides, sweeps)
    if arguments.config_dir:
        config_folder.register(Path(arguments.config_dir), config_dir())
        flags += ["--config-dir", str(config_dir())]  # So that Hydra does not read it again.
    if "LOCAL_RANK" in os.environ:
        if arguments.multirun:
            parser.error("every rank would run the whole sweep; use -m without torchrun")
        if os.environ["RANK"] != "0":
            overrides.append(_NO_FOLDER)
    register_schemas()
    # Hydra reads sys.argv, and takes overrides only as one unbroken run.
    original, sys.argv = sys.argv, [sys.argv[0], *overrides, *flags]
    try:
        hydra.main(str(config_dir()), CONFIG_NAME, version_base="1.3")(_task)()
    except SystemExit as end:
        if isinstance(end.code, str):
            raise ValueError(end.code) from None
        return end.code or 0
    finally:
        sys.argv = original
    return 0


def _task(raw: DictConfig) -> None:
    from tileweave_recipes.training.folder import JobFolder
    from tileweave_recipes.training.job import run_job

    settings = HydraConfig.get()
    configs = {"config": raw, "hydra": {"hydra": settings}, "overrides": settings.overrides.task}
    texts = {f"{name}.yaml": OmegaConf.to_yaml(config) for name, config in configs.items()}
    folder = JobFolder(Path(settings.runtime.output_dir), texts)
    overrides = cast(list[str], OmegaConf.to_container(settings.overrides.task))
    if os.environ.get("RANK", "0") != "0" and _NO_FOLDER in (own := [*settings.overrides.hydra]):
        # It still takes its settings from the checkpoints in the first rank's folder.
        own.remove(_NO_FOLDER)
        first = hydra.compose(settings.job.config_name, own + overrides, return_hydra_config=True)
        folder.path = Path(first.hydra.run.dir).absolute()
    in_sweep = settings.mode != RunMode.RUN
    record = run_job(raw, folder, overrides, sweep.preload, in_sweep)
    if not in_sweep:
        raise SystemExit(record.exit_code)
    if record.status == "interrupted" and "SUBMITIT_EXECUTOR" not in os.environ:
        setting = format_override("hydra.sweep.dir", settings.sweep.dir)
        print(f"to carry on the sweep, repeat it with {setting}")
        raise SystemExit(record.exit_code)
    if record.exit_code:
        Path(settings.runtime.cwd, settings.sweep.dir, sweep.FAILED).touch()
