"""One Hydra job: check it, run its ranks, and record how it ended."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from omegaconf import DictConfig
from tqdm.contrib.logging import logging_redirect_tqdm

from tileweave_recipes.config import Config
from tileweave_recipes.data.batches import Batches
from tileweave_recipes.data.preview import preview
from tileweave_recipes.machine import signals
from tileweave_recipes.machine.shell import format_override
from tileweave_recipes.planning.estimate import describe, estimate
from tileweave_recipes.reports import outputs
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.training import checkpoints, data_state, loop, ranks, resume
from tileweave_recipes.training.folder import JobFolder, lock_folder
from tileweave_recipes.training.preflight import Machine, prepare

_logger = logging.getLogger(__name__)


def run_job(
    raw: DictConfig,
    folder: JobFolder,
    overrides: Sequence[str],
    preload: Sequence[str] = (),
    in_sweep: bool = False,
) -> JobRecord:
    """Never raises for a job that fails, so that a sweep carries on."""
    machine = Machine(num_ranks=ranks.already_started())
    # On a full disk, closing the log raises.
    with suppress(OSError), ExitStack() as stack:
        job = _Job(folder, JobRecord(list(overrides)), machine, stack)
        try:
            with signals.on_stop_signal(signals.interrupt):
                job.run(raw, preload, in_sweep)
        except signals.Interrupted as stop:
            job.record.status, job.record.reason = "interrupted", stop.signal.name
        except Exception as error:
            job.note_failure(error)
        signals.drop_closed_output()
        job.conclude()
    if job.record.reason == signals.REQUEUE.name:
        signal.raise_signal(signals.REQUEUE)
    return job.record


class _Job:
    def __init__(
        self, folder: JobFolder, record: JobRecord, machine: Machine, stack: ExitStack
    ) -> None:
        self.folder, self.path, self.record = folder, folder.path, record
        self.machine, self.stack = machine, stack
        self.is_first = ranks.is_first()
        # In a folder with results, nothing is written until the job has passed its checks.
        self.writes = False

    def run(self, raw: DictConfig, preload: Sequence[str], in_sweep: bool) -> None:
        record = self.record
        if self.is_first:
            self._enter(in_sweep)
        config = prepare(
            resume.inherit(raw, record.overrides, self.path, self.machine), self.machine
        )
        if config.dry_run:
            if self.is_first:
                print(describe(config), "", *preview(config.data), sep="\n", flush=True)
            record.status, record.config = "dry run", asdict(config)
            record.estimated_bytes = estimate(config).total_bytes
            return
        batches = Batches(config)
        if self.is_first:
            self._begin(config, batches)
        record.config = asdict(config)
        if stop := ranks.run(config, _train_rank, batches, self.folder, record, preload=preload):
            raise signals.Interrupted(stop)
        record.status = "finished"

    def _enter(self, in_sweep: bool) -> None:
        self.stack.enter_context(lock_folder(self.path, "hydra.run.dir"))
        if not outputs.has_results(self.path):
            self.folder.begin(self.record)
            self._open_log()
        elif in_sweep:
            other = JobRecord.find(self.path) or self.record
            if differences := other.identity() ^ self.record.identity():
                raise ValueError(
                    f"{self.path} holds another job ({' '.join(sorted(differences))}); "
                    "choose another hydra.sweep.dir, or leave hydra.sweep.subdir unset"
                )

    def _open_log(self) -> None:
        if not self.writes:
            logging.root.addHandler(handler := _log_file(self.path))
            self.stack.callback(handler.close)
            self.stack.callback(logging.root.removeHandler, handler)
            self.writes = True

    def _begin(self, config: Config, batches: Batches) -> None:
        """What only the first process does before the ranks train."""
        # Files are hashed now, because a save that a signal asks for must be quick.
        data_state.source_states(batches, config)
        resume.pretrained_digest(config)
        if start := checkpoints.find_start(config, self.path):
            resume.check_pretrained(config, state := checkpoints.read_state(start))
            place = data_state.find_position(batches, config, state)
            batches.seek(place.position, place.marks, place.cursors)
        batches.check_size()
        read_metrics(self.path)
        root = checkpoints.checkpoint_dir(config.checkpoint.dir, self.path)
        if config.checkpoint.dir and root.resolve() != self.path.resolve():
            self.stack.enter_context(lock_folder(root, "checkpoint.dir"))
        self._open_log()
        self.folder.end(replace(self.record, config=asdict(config)))
        layout = config.layout
        _logger.info(
            f"{config.framework.name} with kernels={config.kernels.backend} on {layout.num_ranks} "
            f"{config.train.device} rank(s): ep {layout.ep}, tp {layout.tp}, pp {layout.pp}, "
            f"dp {layout.dp}; {estimate(config).num_parameters:,} parameters; "
            f"{sum(source.num_tokens for source in batches.sources):,} tokens of {batches.name}"
        )
        for remark in batches.remarks():
            _logger.warning("%s", remark)
        _logger.info("writing to %s", self.path)

    def note_failure(self, error: Exception) -> None:
        record, text = self.record, getattr(error, "details", "") or traceback.format_exc()
        record.status = "failed" if record.config else "refused"
        record.reason = str(error) or repr(error)
        if self.writes and record.config:  # First, because it may have filled the disk.
            root = checkpoints.checkpoint_dir(record.config["checkpoint"]["dir"], self.path)
            checkpoints.discard_partial(root)
        _logger.error("%s: %s", record.status, record.reason)
        if record.status == "refused" and isinstance(error, ValueError | OSError):
            return  # A mistake in the settings, which its message names.
        is_kept = False
        if self.writes:
            with suppress(OSError):
                with (self.path / outputs.TRACEBACK).open("a", errors="backslashreplace") as stream:
                    stream.write(text)
                is_kept = True
                _logger.error("the traceback is in %s", self.path / outputs.TRACEBACK)
        if not is_kept or os.environ.get("HYDRA_FULL_ERROR") == "1":
            print(text, file=sys.stderr)

    def conclude(self) -> None:
        record = self.record
        if record.status == "interrupted" and self.is_first:
            _logger.info("interrupted by %s", record.reason)
        if not self.writes:
            return
        try:
            self.folder.end(record)
        except OSError as error:
            _logger.error("cannot write %s: %s", self.path / outputs.RECORD, error.strerror)
        if record.status == "finished" and (rows := read_metrics(self.path)):
            last = rows[-1]
            held_out = last.get("validation_loss")
            validation = "" if held_out is None else f", validation loss {held_out:.3f}"
            _logger.info(
                "step %d: loss %.3f%s, in nats a token", last["step"], last["loss"], validation
            )
        elif record.status == "interrupted" and record.config and outputs.has_results(self.path):
            resume = format_override(
                "checkpoint.resume", record.config["checkpoint"]["dir"] or self.path
            )
            _logger.info("to carry on, repeat the command with %s", resume)


def _train_rank(
    device: torch.device, config: Config, batches: Batches, folder: JobFolder, record: JobRecord
) -> int | None:
    # Under torchrun each rank has run Hydra by itself. The first rank's folder is the job's.
    dist.broadcast_object_list(folders := [folder])
    folder = folders[0]
    loggers = [logging.getLogger(name) for name in ("tileweave", "tileweave_recipes")]
    is_first = dist.get_rank() == 0
    for logger in loggers:
        logger.propagate = False
        logger.setLevel(logging.INFO if is_first else logging.ERROR)
        logger.handlers = [logging.StreamHandler(sys.stdout)]
        if is_first:
            logger.addHandler(_log_file(folder.path))
    with logging_redirect_tqdm(loggers):
        return loop.train(
            config, folder.path, device, batches, partial(folder.begin, record), record.overrides
        )


def _log_file(folder: Path) -> logging.Handler:
    return logging.FileHandler(folder / outputs.LOG, encoding="utf-8", errors="backslashreplace")
