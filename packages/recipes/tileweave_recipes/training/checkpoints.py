"""Checkpoint folders that are whole or absent, and which one a job starts from.

step-00000050/
    state.json      format version, step, the place in each source, the job's config
    checksums.json  the size and checksum of every other file
    rng-<rank>.pt   torch's random state
    <framework>/    weights and optimizer, in the framework's own format
"""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
import torch.distributed as dist
import yaml

from tileweave_recipes.config import Config
from tileweave_recipes.machine.files import NewerFormat, read_json, write_json
from tileweave_recipes.machine.shell import format_override
from tileweave_recipes.reports.outputs import CHECKPOINTS, HYDRA
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.trainers import Trainer, framework_names, load_framework
from tileweave_recipes.trainers.huggingface.stops import add_stops
from tileweave_recipes.trainers.pickles import describe_error
from tileweave_recipes.training import checksums

# Version 1's config had no router, stages or list of data. Version 2 had only `corpus` of the data.
_VERSION = 3
_STATE = "state.json"

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingState:
    step: int
    position: int  # Sequences read so far.
    config: dict[str, Any]
    sources: list[dict[str, Any]] = field(default_factory=list)  # Each is a `SourceState`.
    overrides: list[str] = field(default_factory=list)  # Of all the commands that led here.
    cwd: str = ""  # What the config's relative paths start from.
    pretrained: str = ""  # The digest of the weights that the run began with.
    corpus: str = ""  # Before version 3, the fingerprint of all tokens.

    @property
    def stops(self) -> set[int]:
        """The tokens at which the data has taught the model to stop."""
        return {token for source in self.sources for token in source["stops"]}


def checkpoint_dir(setting: str | None, job_folder: Path) -> Path:
    return Path(setting or job_folder / CHECKPOINTS).expanduser().absolute()


def list_checkpoints(root: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def read_state(checkpoint: Path) -> TrainingState:
    return read_json(checkpoint / _STATE, _VERSION, TrainingState, "a checkpoint's state")


def find_start(config: Config, job_folder: Path) -> Path | None:
    """The job's own newest checkpoint, or else the one that `checkpoint.resume` names.

    Inside a process group, where every rank calls it, the checkpoint's files are checked too.
    """
    root, resume = checkpoint_dir(config.checkpoint.dir, job_folder), config.checkpoint.resume
    start = next(reversed(list_checkpoints(root)), None)
    state = _open(start, root) if start else None
    if resume and not (state and state.config["checkpoint"]["resume"] == resume):
        if not (named := find_newest(path := Path(resume).expanduser().absolute())):
            raise ValueError(
                f"checkpoint.resume={resume}: there is no complete checkpoint in {path}"
            )
        if not start:
            start, state = named, _open(named, root)
        elif not start.samefile(named):
            raise ValueError(
                f"checkpoint.resume={resume} would mix two runs in {root}, which already holds "
                f"{start.name}; set checkpoint.dir to a new folder"
            )
    if start and state:
        changes = _changes(state, config, "framework", "name")
        saved_as = resolve_saved_path(state.config["model"]["pretrained"], started_in(start, state))
        if not (saved_as and config.model.pretrained):
            changes += _changes(state, config, "model")
        elif not state.pretrained and saved_as != config.model.pretrained:
            changes += _changes(state, config, "model", "pretrained")
        changes = changes or _changes(state, config, "model", "quantize")
        if changes:
            raise ValueError(f"{start} holds another model: {'; '.join(changes)}")
    return start


def save(
    root: Path, state: TrainingState, trainer: Trainer, config: Config, device: torch.device
) -> Path:
    """Writes beside the older checkpoints, renames once all is on disk, and only then prunes."""
    final, name = root / f"step-{state.step:08d}", config.framework.name
    partial, is_first = final.with_suffix(".partial"), dist.get_rank() == 0
    with explain_failure("save", final, probe=root):
        if is_first:
            discard_partial(root)
            (partial / name).mkdir(parents=True)
            write_json(partial / _STATE, _VERSION, asdict(state))
        dist.barrier()
        if not partial.is_dir():
            raise ValueError(
                f"this node cannot see {partial}; put checkpoint.dir on shared storage"
            )
        trainer.save(partial / name)
        if is_first and config.model.pretrained and (copy := load_framework(name).pretrained_copy):
            add_stops(partial / name / copy, state.stops)
        torch.save(_random_state(device), partial / f"rng-{dist.get_rank()}.pt")
        dist.barrier()
        checksums.write_checksums(partial)
    if is_first:
        partial.rename(final)
        checksums.flush(root)
        for old in list_checkpoints(root)[: -config.checkpoint.keep]:
            shutil.rmtree(old.rename(old.with_suffix(".partial")))
    dist.barrier()
    return final


def discard_partial(root: Path) -> None:
    for leftover in root.glob("step-*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


def load(
    checkpoint: Path, state: TrainingState, trainer: Trainer, config: Config, device: torch.device
) -> None:
    _logger.info("resuming after step %d from %s", state.step, checkpoint)
    with explain_failure("load", checkpoint):
        trainer.load(checkpoint / config.framework.name)
        # Ranks that the saving job did not have keep their seeded state.
        if (path := checkpoint / f"rng-{dist.get_rank()}.pt").exists():
            saved = torch.load(path, weights_only=True)
            torch.set_rng_state(saved["cpu"])
            if device.type != "cpu" and device.type in saved:
                torch.get_device_module(device).set_rng_state(saved[device.type], device)
    for group in ("framework", "model", "layout", "kernels", "data", "train"):
        for change in _changes(state, config, group):
            _logger.info("%s", change)


def _open(checkpoint: Path, root: Path) -> TrainingState:
    def how(older: Path, damaged: list[str]) -> str:
        if checkpoint.parent == root:
            return f"move {' and '.join(damaged)} out of {root}, and repeat the command"
        return f"repeat the command with {format_override('checkpoint.resume', older)}"

    return open_verified(checkpoint, how, thorough=dist.is_initialized(), with_exports=False)


def open_verified(
    checkpoint: Path, how: Callable[[Path, list[str]], str], thorough: bool, with_exports: bool
) -> TrainingState:
    """Raises for a damaged checkpoint, with `how(older one, damaged names)` to go on."""
    if not (damage := _damage(checkpoint, thorough, with_exports)):
        if thorough and not (checkpoint / checksums.FILE).exists():
            _logger.warning("%s has no %s, so damage may go unnoticed", checkpoint, checksums.FILE)
        return read_state(checkpoint)
    damaged, beside = [checkpoint.name], list_checkpoints(checkpoint.parent)
    way_out = "No older checkpoint beside it is whole"
    for older in reversed(beside[: beside.index(checkpoint)] if checkpoint in beside else []):
        if not _damage(older, True, with_exports):
            verdict = "is whole" if (older / checksums.FILE).exists() else "has no checksums"
            way_out = f"{older.name} {verdict}; to go on from it, {how(older, damaged)}"
            break
        damaged.append(older.name)
    raise ValueError(f"{checkpoint.name} is damaged: {damage}. {way_out}")


def _damage(checkpoint: Path, thorough: bool, with_exports: bool) -> str | None:
    try:
        name = read_state(checkpoint).config["framework"]["name"]
    except NewerFormat:
        raise
    except ValueError as error:
        return str(error)
    except (KeyError, TypeError):
        return f"{checkpoint / _STATE} names no framework"
    exports = load_framework(name).exports if name in framework_names() and not with_exports else ()
    return checksums.find_damage(checkpoint, [f"{name}/{e}" for e in exports]) if thorough else None


@contextmanager
def explain_failure(verb: str, checkpoint: Path, probe: Path | None = None) -> Iterator[None]:
    """The frameworks' errors name no file, and hide a full disk. A write to `probe` shows one."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # torch's CheckpointException is not an Exception.
        cause = describe_error(error)
        try:
            if probe:
                with TemporaryFile(dir=probe) as stream:
                    stream.write(os.urandom(1 << 20))
                    os.fsync(stream.fileno())
        except OSError as refusal:
            cause = str(refusal.strerror)
        raise RuntimeError(f"cannot {verb} {checkpoint}: {cause}") from error


def find_newest(path: Path) -> Path | None:
    """`path` is a job's folder, a folder of checkpoints, or one checkpoint."""
    if (path / _STATE).is_file() or (path / checksums.FILE).is_file():
        return path
    found = list_checkpoints(checkpoint_dir(recorded_dir(path), path)) or list_checkpoints(path)
    return found[-1] if found else None


def recorded_dir(job_folder: Path) -> str | None:
    """The `checkpoint.dir` of the job that was last in this folder."""
    record = JobRecord.find(job_folder)
    setting = record and record.config and record.config["checkpoint"]["dir"]
    return resolve_saved_path(setting, _hydra_cwd(job_folder)) if setting else None


def started_in(checkpoint: Path, state: TrainingState, job_folder: Path | None = None) -> str:
    """The working folder of the job that saved a checkpoint, or nothing if that is unknown."""
    return state.cwd or _hydra_cwd(job_folder or checkpoint.parent.parent)


def resolve_saved_path(setting: Any, cwd: str) -> Any:
    """A relative path meant one from where the job was started."""
    if setting is None or not cwd or cwd == os.getcwd():
        return setting
    path = os.path.join(cwd, str(setting))
    return path if os.path.exists(path) or os.path.exists(f"{path}.idx") else setting


def _hydra_cwd(job_folder: Path) -> str:
    with suppress(OSError, LookupError, TypeError, yaml.YAMLError):
        hydra = yaml.safe_load((job_folder / HYDRA / "hydra.yaml").read_bytes())["hydra"]
        return hydra["runtime"]["cwd"]
    return ""


def _changes(
    state: TrainingState, config: Config, group: str, only: str | None = None
) -> list[str]:
    """A setting that is younger than the checkpoint was at its default."""
    settings = getattr(config, group)
    saved, current = asdict(type(settings)()) | state.config[group], asdict(settings)
    return [
        f"{group}.{key} was {saved[key]} and is now {value}"
        for key, value in current.items()
        if only in (None, key) and saved[key] != value
    ]


def _random_state(device: torch.device) -> dict[str, torch.Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state
