"""A checkpoint, and the settings with which this machine can use it. Nothing in it is changed."""

import copy
import math
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from hydra.core.config_store import ConfigStore

from tileweave_recipes.compose import compose
from tileweave_recipes.config import BYTES, Config, DataConfig
from tileweave_recipes.data.corpus import is_tokenized
from tileweave_recipes.reports import outputs
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.reports.report import find_jobs
from tileweave_recipes.trainers import Model, load_framework
from tileweave_recipes.training import checkpoints, ranks
from tileweave_recipes.training.preflight import Machine, prepare

_FREE_GROUPS = ("data.", "layout", "kernels")
_FREE_TRAIN = ("device", "dtype", "seq_length", "global_batch_size", "micro_batch_size")
_FREE_KEYS = [f"train.{key}" for key in (*_FREE_TRAIN, "validation_batches", "timeout_seconds")]


@dataclass
class Run:
    checkpoint: Path
    state: checkpoints.State
    config: Config
    changed: set[str]  # The keys that were overridden.
    own_data: DataConfig

    @classmethod
    def open(cls, path: Path, overrides: Sequence[str], loads: bool = True) -> "Run":
        """On one rank unless `overrides` name a layout. If it `loads`, the machine is checked."""
        changed = {word.partition("=")[0] for word in overrides}
        for key in sorted(changed):
            if not (key.startswith(_FREE_GROUPS) or key in _FREE_KEYS):
                raise ValueError(
                    f"{key} cannot be set for a trained model; only data.*, layout, kernels and "
                    f"{', '.join(_FREE_KEYS)} can"
                )
        checkpoint, job = _find(path.expanduser().absolute())
        state = _open(checkpoint, thorough=False)
        try:
            saved = _settings(state.config, checkpoint, job)
            own_data = DataConfig(**saved["data"])
            kernels = "stock" if state.config["kernels"]["backend"] == "stock" else "auto"
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{checkpoint} is damaged: its state.json lacks {error}") from error
        if "data.path" in changed:
            saved["data"].update(path=None, weights=None)
        ConfigStore.instance().store("_run", saved, "recipe", package="_global_")
        words = [f"framework={saved['framework']['name']}", "recipe=_run"]
        words += [f"kernels={kernels}"] * ("kernels" not in changed)
        words += ["layout=single"] * ("layout" not in changed)
        machine = Machine(ranks.already_started(), here=loads, trains=False)
        config = prepare(compose([*words, *overrides]), machine)
        if "train.micro_batch_size" not in changed:
            share = config.train.global_batch_size // config.layout.num_data_ranks
            config.train.micro_batch_size = math.gcd(
                state.config["train"]["micro_batch_size"], share
            )
        return cls(checkpoint, state, config, changed, own_data)

    @property
    def folder(self) -> Path:
        return self.checkpoint / self.config.framework.name

    def verify(self) -> None:
        """Reads every file."""
        if ranks.is_first():
            _open(self.checkpoint, thorough=True)

    def require_tokenizer(self) -> None:
        is_named = self.config.data.tokenizer != BYTES or "data.tokenizer" in self.changed
        if not is_named and is_tokenized(self.own_data):
            raise ValueError(
                "this run read ready-made tokens; name their tokenizer, as in data.tokenizer=NAME"
            )

    def load(self, device: torch.device) -> Model:
        """Every rank calls it."""
        framework = load_framework(self.config.framework.name)
        with checkpoints.naming_failure("load", self.checkpoint):
            return framework.load_model(self.config, self.folder, device)


def _open(checkpoint: Path, thorough: bool) -> checkpoints.State:
    def how(older: Path, _: object) -> str:
        return f"name {shlex.quote(str(older))}"

    return checkpoints.open_whole(checkpoint, how, thorough, with_exports=True)


def _find(path: Path) -> tuple[Path, Path]:
    """The newest checkpoint, and its job's folder."""
    if not path.is_dir():
        raise ValueError(f"{path} is not a folder; name a job's folder, or one of its checkpoints")
    record, root = JobRecord.find(path), path
    if record and record.config and (elsewhere := record.config["checkpoint"]["dir"]):
        root = Path(_as_then(elsewhere, path)).expanduser()
    if found := checkpoints.find_newest(root):
        return found, path if record else found.parent.parent
    if jobs := [job for job in find_jobs(path) if checkpoints.find_newest(job)]:
        raise ValueError(f"{path} is not one job's folder; name one, such as {jobs[-1]}")
    ending = f"; its job.json says {record.status!r}" if record else ""
    raise ValueError(f"there is no complete checkpoint in {root}{ending}")


def _settings(config: Any, checkpoint: Path, job: Path) -> dict[str, Any]:
    saved = {key: copy.copy(config[key]) for key in ("framework", "model", "data", "train")}
    name, data = saved["framework"]["name"], saved["data"]
    framework = load_framework(name)
    for key in framework.machine_settings:
        saved["framework"].pop(key, None)
    saved["train"].update(device="auto", micro_batch_size=1, recompute=False)

    paths = data["path"] if isinstance(data["path"], list) else [data["path"]]
    data["path"] = [_as_then(path, job) for path in paths]
    if data["tokenizer"] != BYTES:
        data["tokenizer"] = _as_then(data["tokenizer"], job)
    cache = Path(_as_then(data["cache_dir"] or "", job)).expanduser().resolve()
    is_usable = data["cache_dir"] and cache.is_dir() and not cache.is_relative_to(job.resolve())
    data["cache_dir"] = str(cache) if is_usable else None

    if saved["model"]["pretrained"] and framework.pretrained_copy:
        if not (kept := checkpoint / name / framework.pretrained_copy).is_dir():
            raise ValueError(f"{kept} is missing; if it was moved, put it back or link to it")
        is_adapter = (kept / "adapter_config.json").exists()  # It needs the model that it adapts.
        base = _as_then(saved["model"]["pretrained"], job)
        saved["model"]["pretrained"] = base if is_adapter else str(kept)
        if data["tokenizer"] != BYTES:
            data["tokenizer"] = str(kept)
    return saved


def _as_then(setting: Any, job: Path) -> Any:
    """A relative path meant one from where the job was started."""
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        hydra = yaml.safe_load((job / outputs.HYDRA / "hydra.yaml").read_bytes())["hydra"]
        path = os.path.join(hydra["runtime"]["cwd"], str(setting))
        if setting and (os.path.exists(path) or os.path.exists(f"{path}.idx")):
            return path
    return setting
