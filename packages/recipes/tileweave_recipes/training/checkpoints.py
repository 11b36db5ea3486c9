"""Checkpoint folders that are whole or absent, and which one a job starts from.

step-00000050/
    state.json      format version, step, data position, the job's config
    rng-<rank>.pt   torch's random state
    <framework>/    weights and optimizer, in the framework's own format
"""

import json
import logging
import os
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tileweave_recipes.config import Config
from tileweave_recipes.trainers import Trainer

_VERSION = 1
_STATE = "state.json"

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class State:
    step: int
    position: int  # Sequences read so far.
    corpus: str  # Its fingerprint.
    config: dict[str, Any]


def checkpoint_dir(config: Config, job_folder: Path) -> Path:
    return Path(config.checkpoint.dir or job_folder / "checkpoints").expanduser().absolute()


def list_checkpoints(root: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def read_state(checkpoint: Path) -> State:
    try:
        fields = json.loads((checkpoint / _STATE).read_text())
        if (version := fields.pop("version")) == _VERSION:
            return State(**fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{checkpoint} is damaged: cannot read {_STATE}: {error}") from error
    raise ValueError(f"{checkpoint} has format version {version}; upgrade Tileweave to read it")


def find_start(config: Config, job_folder: Path) -> Path | None:
    """The job's own newest checkpoint, or else the one that `checkpoint.resume` names."""
    root, resume = checkpoint_dir(config, job_folder), config.checkpoint.resume
    start = next(reversed(list_checkpoints(root)), None)
    if resume and not (start and read_state(start).config["checkpoint"]["resume"] == resume):
        named = _find_named(resume)
        if start and not start.samefile(named):
            raise ValueError(
                f"checkpoint.resume={resume} would mix two runs in {root}, which already holds "
                f"{start.name}; set checkpoint.dir to a new folder"
            )
        start = named
    if start:
        changes = _changes(read_state(start), config, "model")
        changes += _changes(read_state(start), config, "framework", only="name")
        if changes:
            raise ValueError(f"{start} holds another model: {'; '.join(changes)}")
    return start


def save(root: Path, state: State, trainer: Trainer, config: Config, device: torch.device) -> Path:
    """Writes beside the older checkpoints, renames once all is on disk, and only then prunes."""
    final = root / f"step-{state.step:08d}"
    partial = final.with_suffix(".partial")
    if dist.get_rank() == 0:
        for leftover in root.glob("step-*.partial"):
            shutil.rmtree(leftover)
        (partial / config.framework.name).mkdir(parents=True)
    dist.barrier()
    if not partial.is_dir():
        raise ValueError(f"this node cannot see {partial}; put checkpoint.dir on shared storage")
    trainer.save(partial / config.framework.name)
    torch.save(_random_state(device), partial / f"rng-{dist.get_rank()}.pt")
    dist.barrier()
    if dist.get_rank() == 0:
        (partial / _STATE).write_text(json.dumps({"version": _VERSION, **asdict(state)}, indent=1))
        for path in [*partial.rglob("*"), partial]:
            _flush(path)
        partial.rename(final)
        _flush(root)
        for old in list_checkpoints(root)[: -config.checkpoint.keep]:
            shutil.rmtree(old.rename(old.with_suffix(".partial")))
    dist.barrier()
    return final


def load(checkpoint: Path, trainer: Trainer, config: Config, device: torch.device) -> State:
    state = read_state(checkpoint)
    _logger.info("resuming after step %d from %s", state.step, checkpoint)
    for group in ("framework", "layout", "kernels", "data", "train"):
        for change in _changes(state, config, group):
            _logger.info("%s", change)
    trainer.load(checkpoint / config.framework.name)
    # Ranks that the saving job did not have keep their seeded state.
    if (path := checkpoint / f"rng-{dist.get_rank()}.pt").exists():
        saved = torch.load(path)
        torch.set_rng_state(saved["cpu"])
        if device.type != "cpu" and device.type in saved:
            torch.get_device_module(device).set_rng_state(saved[device.type], device)
    return state


def _find_named(resume: str) -> Path:
    path = Path(resume).expanduser().absolute()
    if (path / _STATE).is_file():
        return path
    if found := list_checkpoints(path) or list_checkpoints(path / "checkpoints"):
        return found[-1]
    raise ValueError(f"checkpoint.resume={resume}: there is no complete checkpoint in {path}")


def _changes(state: State, config: Config, group: str, only: str | None = None) -> list[str]:
    saved, current = state.config[group], asdict(getattr(config, group))
    return [
        f"{group}.{key} was {saved[key]} and is now {value}"
        for key, value in current.items()
        if only in (None, key) and saved.get(key, value) != value
    ]


def _random_state(device: torch.device) -> dict[str, torch.Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
