"""A checkpoint, and the settings with which this machine can use it. Nothing in it is changed."""

import copy
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from hydra.core.config_store import ConfigStore

from tileweave_recipes.compose import compose
from tileweave_recipes.config import BYTES, Config, DataConfig
from tileweave_recipes.data import tokenizers
from tileweave_recipes.data.corpus import is_tokenized
from tileweave_recipes.reports.jobs import find_jobs
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.trainers import Model, load_framework
from tileweave_recipes.training import checkpoints, ranks, resume
from tileweave_recipes.training.preflight import Machine, prepare

_FREE_GROUPS = ("data.", "layout", "kernels")
_FREE_TRAIN = ("device", "dtype", "seq_length", "global_batch_size", "micro_batch_size")
_FREE_KEYS = [f"train.{key}" for key in (*_FREE_TRAIN, "validation_batches", "timeout_seconds")]
_FREE_KEYS += ["model.pretrained", "framework.offload_experts"]  # Of an adapter.


@dataclass
class Run:
    checkpoint: Path
    state: checkpoints.TrainingState
    config: Config
    changed: set[str]  # The keys that were overridden.
    own_data: DataConfig
    source: str | None  # The `model.pretrained` that it began with.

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
            settings = resume.saved_settings(checkpoint, state, job)
            saved = _for_use(settings, checkpoint, job)
            own_data = DataConfig(**saved["data"])
            kernels = "stock" if state.config["kernels"]["backend"] == "stock" else "auto"
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{checkpoint} is damaged: its state.json lacks {error}") from error
        if "model.pretrained" in changed and not saved["framework"].get("lora_rank"):
            raise ValueError("model.pretrained cannot be set for a run that is not an adapter's")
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
        return cls(checkpoint, state, config, changed, own_data, settings["model"]["pretrained"])

    @property
    def folder(self) -> Path:
        return self.checkpoint / self.config.framework.name

    def verify(self) -> None:
        """Reads every file."""
        if ranks.is_first():
            _open(self.checkpoint, thorough=True)
            if getattr(self.config.framework, "lora_rank", 0):
                resume.check_pretrained(self.config, self.state)

    def taught_stops(self) -> set[int]:
        """Checkpoints before version 3 do not list them, so the tokenizer is asked."""
        name = self.config.data.tokenizer
        if self.state.sources and "data.tokenizer" not in self.changed:
            return self.state.stops
        stops = {*tokenizers.end_of_text(name)}
        if tokenizers.has_template(name) and (stop := tokenizers.load_template(name).stop):
            stops.add(tokenizers.load(name).convert_tokens_to_ids(stop))
        return stops

    def require_tokenizer(self) -> None:
        is_named = self.config.data.tokenizer != BYTES or "data.tokenizer" in self.changed
        if not is_named and is_tokenized(self.own_data):
            raise ValueError(
                "this run read ready-made tokens; name their tokenizer, as in data.tokenizer=NAME"
            )

    def load(self, device: torch.device) -> Model:
        """Every rank calls it."""
        framework = load_framework(self.config.framework.name)
        with checkpoints.explain_failure("load", self.checkpoint):
            return framework.load_model(self.config, self.folder, device)


def _open(checkpoint: Path, thorough: bool) -> checkpoints.TrainingState:
    def how(older: Path, _: object) -> str:
        return f"name {shlex.quote(str(older))}"

    return checkpoints.open_verified(checkpoint, how, thorough, with_exports=True)


def _find(path: Path) -> tuple[Path, Path]:
    """The newest checkpoint, and its job's folder."""
    if not path.is_dir():
        raise ValueError(f"{path} is not a folder; name a job's folder, or one of its checkpoints")
    record = JobRecord.find(path)
    if found := checkpoints.find_newest(path):
        return found, path if record else found.parent.parent
    if jobs := [job for job in find_jobs(path) if checkpoints.find_newest(job)]:
        raise ValueError(f"{path} is not one job's folder; name one, such as {jobs[-1]}")
    ending = f"; its job.json says {record.status!r}" if record else ""
    root = checkpoints.recorded_dir(path) or path
    raise ValueError(f"there is no complete checkpoint in {root}{ending}")


def _for_use(settings: dict[str, Any], checkpoint: Path, job: Path) -> dict[str, Any]:
    saved = {key: copy.copy(settings[key]) for key in ("framework", "model", "data", "train")}
    name, data = saved["framework"]["name"], saved["data"]
    framework = load_framework(name)
    for key in framework.machine_settings:
        saved["framework"].pop(key, None)
    saved["train"].update(device="auto", micro_batch_size=1, recompute=False)

    cache = Path(data["cache_dir"] or "").expanduser().resolve()
    is_usable = data["cache_dir"] and cache.is_dir() and not cache.is_relative_to(job.resolve())
    data["cache_dir"] = str(cache) if is_usable else None

    if saved["model"]["pretrained"] and framework.pretrained_copy:
        if not (kept := checkpoint / name / framework.pretrained_copy).is_dir():
            raise ValueError(f"{kept} is missing; if it was moved, put it back or link to it")
        if not (kept / "adapter_config.json").exists():  # That needs the model that it adapts.
            saved["model"]["pretrained"] = str(kept)
        if data["tokenizer"] != BYTES:
            data["tokenizer"] = str(kept)
    return saved
