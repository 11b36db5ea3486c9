"""One Hydra job: check it, run its ranks, and record how it ended."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import torch
import torch.distributed as dist
from omegaconf import DictConfig
from tqdm.contrib.logging import logging_redirect_tqdm

from tileweave_recipes.config import Config
from tileweave_recipes.data.batches import Batches
from tileweave_recipes.machine import launch, signals
from tileweave_recipes.planning.estimate import describe, estimate
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.trainers import load_framework
from tileweave_recipes.training import checkpoints, folder_lock, loop
from tileweave_recipes.training.preflight import Machine, prepare

_logger = logging.getLogger(__name__)


def run_job(
    raw: DictConfig, folder: Path, overrides: Sequence[str], preload: Sequence[str] = ()
) -> JobRecord:
    """Never raises for a job that fails, so that a sweep carries on."""
    machine = Machine(num_ranks=_ranks_already_started())
    is_first = machine.num_ranks is None or os.environ["RANK"] == "0"
    record = JobRecord(list(overrides))
    owns_folder = False
    with ExitStack() as locks:
        try:
            if is_first:
                locks.enter_context(folder_lock.hold(folder, "hydra.run.dir"))
                owns_folder = True
            with signals.on_stop_signal(signals.interrupt):
                config = prepare(raw, machine)
                if config.dry_run:
                    record.status, record.config = "dry run", asdict(config)
                    record.estimated_bytes = estimate(config).total_bytes
                    if is_first:
                        print(describe(config), flush=True)
                else:
                    batches = Batches(config)
                    if is_first:
                        _begin(config, batches, folder, record, locks)
                    record.config = asdict(config)
                    _run_ranks(config, folder, machine, preload)
                    record.status = "finished"
        except signals.Interrupted as stop:
            record.status, record.reason = "interrupted", stop.signal.name
        except Exception as error:
            _note_failure(error, record, folder if owns_folder else None)
        signals.drop_closed_output()
        if owns_folder:
            record.write(folder)
            _conclude(record, folder)
    if record.reason == signals.REQUEUE.name:
        signal.raise_signal(signals.REQUEUE)
    return record


def _ranks_already_started() -> int | None:
    """The size of the torchrun or Slurm job that this process is one rank of."""
    if executor := os.environ.get("SUBMITIT_EXECUTOR"):
        import submitit

        if submitit.JobEnvironment().num_tasks > 1:
            environment = submitit.helpers.TorchDistributedEnvironment()
            if executor == "local":
                environment.master_addr = "127.0.0.1"
            environment.export(set_cuda_visible_devices=False, overwrite=True)
    # Cluster operators set RANK and WORLD_SIZE for whole nodes too, but not LOCAL_RANK.
    return int(os.environ["WORLD_SIZE"]) if "LOCAL_RANK" in os.environ else None


def _run_ranks(config: Config, folder: Path, machine: Machine, preload: Sequence[str]) -> None:
    device_type, timeout = config.train.device, config.train.timeout_seconds
    if device_type == "cpu":
        # Frameworks wrap small functions in torch.compile, which takes a minute to warm up here.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    if machine.num_ranks is None:
        modules = [__name__, *preload, *load_framework(config.framework.name).preload]
        stop, *_ = launch.launch(
            config.layout.num_ranks,
            device_type,
            _train_rank,
            config,
            folder,
            preload=modules,
            timeout_seconds=timeout,
        )
    else:
        device = launch.join_ranks(device_type, timeout)
        # Each rank has run Hydra by itself. The first rank's folder is the job's.
        folders = [folder]
        dist.broadcast_object_list(folders)
        stop = _train_rank(device, config, folders[0])
        launch.leave_ranks()
    if stop:
        raise signals.Interrupted(stop)


def _train_rank(device: torch.device, config: Config, folder: Path) -> int | None:
    loggers = [logging.getLogger(name) for name in ("tileweave", "tileweave_recipes")]
    is_first = dist.get_rank() == 0
    for logger in loggers:
        logger.propagate = False
        logger.setLevel(logging.INFO if is_first else logging.ERROR)
        logger.handlers = [logging.StreamHandler(sys.stdout)]
        if is_first:
            logger.addHandler(logging.FileHandler(folder / "train.log"))
    with logging_redirect_tqdm(loggers):
        return loop.train(config, folder, device)


def _begin(
    config: Config, batches: Batches, folder: Path, record: JobRecord, locks: ExitStack
) -> None:
    """What only the first process does before the ranks train."""
    checkpoints.find_start(config, folder)
    root = checkpoints.checkpoint_dir(config, folder)
    if config.checkpoint.dir and root.resolve() != folder.resolve():
        locks.enter_context(folder_lock.hold(root, "checkpoint.dir"))
    replace(record, config=asdict(config)).write(folder)
    layout = config.layout
    _logger.info(
        f"{config.framework.name} with kernels={config.kernels.backend} on {layout.num_ranks} "
        f"{config.train.device} rank(s): ep {layout.ep}, tp {layout.tp}, pp {layout.pp}, "
        f"dp {layout.dp}; {estimate(config).num_parameters:,} parameters; "
        f"{len(batches.corpus):,} tokens of {batches.corpus.name}"
    )
    _logger.info("writing to %s", folder)


def _note_failure(error: Exception, record: JobRecord, folder: Path | None) -> None:
    record.status = "failed" if record.config else "refused"
    record.reason = str(error) or repr(error)
    _logger.error("%s: %s", record.status, record.reason)
    if record.status == "refused" and isinstance(error, ValueError | OSError):
        return  # A mistake in the settings, which its message names.
    text = getattr(error, "details", "") or traceback.format_exc()
    if folder is None or os.environ.get("HYDRA_FULL_ERROR") == "1":
        print(text, file=sys.stderr)
    if folder:
        (folder / "traceback.txt").write_text(text)
        _logger.error("the traceback is in %s", folder / "traceback.txt")


def _conclude(record: JobRecord, folder: Path) -> None:
    rows = read_metrics(folder)
    if record.status == "finished" and rows:
        last = rows[-1]
        held_out = last.get("validation_loss")
        validation = "" if held_out is None else f", validation loss {held_out:.3f}"
        _logger.info(
            "step %d: loss %.3f%s, in nats a token", last["step"], last["loss"], validation
        )
    elif record.status == "interrupted":
        _logger.info("interrupted by %s", record.reason)
        if record.config and rows:
            root = record.config["checkpoint"]["dir"] or folder
            _logger.info("to carry on, repeat the command with checkpoint.resume=%s", root)
