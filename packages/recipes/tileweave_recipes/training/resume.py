"""A resumed job's settings: its checkpoint's, but for those that the command names."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from tileweave_recipes.config import BYTES, MISSING, NAME_KEYS, Config
from tileweave_recipes.data.cache import cache_folder, digest_files
from tileweave_recipes.reports.records import JobRecord
from tileweave_recipes.trainers import load_framework
from tileweave_recipes.trainers.huggingface.source import weight_files
from tileweave_recipes.training import checkpoints
from tileweave_recipes.training.checkpoints import TrainingState
from tileweave_recipes.training.preflight import Machine, complete

_GROUPS = ("framework", "model", "attention", "router", "layout", "kernels", "data", "recipe")


def saved_settings(
    checkpoint: Path, state: TrainingState, job_folder: Path | None = None
) -> dict[str, Any]:
    """The checkpoint's config as this release has it, with paths that hold from here."""
    saved = copy.deepcopy(state.config)
    if "${" in str(saved):  # A job saves values. Hydra would run this, and could read a secret.
        raise ValueError(f"{checkpoint} is damaged: its state.json holds an interpolation")
    cwd = checkpoints.started_in(checkpoint, state, job_folder)
    for group, name in (
        key.split(".") for key in NAME_KEYS - {"data.text_field"} if key.count(".") == 1
    ):
        if isinstance(value := saved[group].get(name), list):
            saved[group][name] = [checkpoints.resolve_saved_path(entry, cwd) for entry in value]
        elif value is not None and (name, value) != ("tokenizer", BYTES):
            saved[group][name] = checkpoints.resolve_saved_path(value, cwd)
    saved["data"]["accept_changes"] = saved["dry_run"] = False
    if saved["train"]["schedule"] != "constant":
        saved["train"]["decay_steps"] = saved["train"]["decay_steps"] or saved["train"]["steps"]
    if saved["framework"]["name"] == "deepspeed" and saved["model"]["pretrained"]:
        saved["framework"].setdefault("text_only", True)  # The only way there was.
    return saved


def inherit(
    raw: DictConfig, overrides: Sequence[str], job_folder: Path, machine: Machine
) -> DictConfig:
    """`raw` itself, unless the job has a checkpoint to start from."""
    given: Any = OmegaConf.to_container(raw)
    setting, resume = (
        raw.checkpoint.dir or checkpoints.recorded_dir(job_folder),
        raw.checkpoint.resume,
    )
    own = checkpoints.list_checkpoints(checkpoints.checkpoint_dir(setting, job_folder))
    start = own[-1] if own else resume and checkpoints.find_newest(Path(resume).expanduser())
    if not start:
        return raw
    try:
        state = checkpoints.read_state(start := start.absolute())
    except ValueError:  # `find_start` names the damage, and the way out.
        given["checkpoint"]["dir"] = setting if own else raw.checkpoint.dir
        return OmegaConf.create(given)
    try:
        saved = saved_settings(start, state, job_folder if own else None)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{start} is damaged: its state.json lacks {error}") from error
    # Where the checkpoints go belongs to a folder, and not to the run.
    saved["checkpoint"]["dir"] = setting if own else None
    saved["checkpoint"]["resume"] = state.config["checkpoint"]["resume"] if own else None

    named = _named_keys(overrides, earlier_overrides(start, state), given["framework"]["name"])
    if "framework.name" in named and given["framework"]["name"] != saved["framework"]["name"]:
        raise ValueError(
            f"{start} holds another model: framework.name was {saved['framework']['name']} and is "
            f"now {given['framework']['name']}"
        )
    for key in sorted(named):
        _copy(given, saved, key.split("."))
    layout = saved["layout"]
    if machine.num_ranks and "layout.dp" not in named:
        layout["dp"] = MISSING
    if "layout.stages" not in named and len(layout.get("stages") or ()) != layout["pp"]:
        layout["stages"] = None
    if "train.micro_batch_size" not in named:
        size, saved["train"]["micro_batch_size"] = saved["train"]["micro_batch_size"], MISSING
        share = complete(OmegaConf.create(saved), machine).train.micro_batch_size
        saved["train"]["micro_batch_size"] = math.gcd(size, share)
    return OmegaConf.create(saved)


def earlier_overrides(checkpoint: Path, state: TrainingState) -> list[str]:
    record = JobRecord.find(checkpoint.parent.parent) if state.corpus else None
    return record.overrides if record else state.overrides


def joined_overrides(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
    """The last of each key."""
    return [*{_key(word): word for word in [*earlier, *later]}.values()]


def pretrained_digest(config: Config) -> str:
    if not config.model.pretrained:
        return ""
    return digest_files(weight_files(config.model.pretrained), cache_folder(config.data))


def check_pretrained(config: Config, state: TrainingState) -> None:
    """An adapter, and what an export adds to the trained weights, belong to one model."""
    if state.pretrained and state.pretrained != pretrained_digest(config):
        raise ValueError(
            f"model.pretrained={config.model.pretrained} has other weights than this run began "
            "with; set model.pretrained to a copy of those"
        )


def _key(word: str) -> str:
    return word.lstrip("+~").partition("=")[0]


def _is_group(word: str) -> bool:
    return "." not in (key := _key(word)) and key != "dry_run" and "={" not in word


def _named_keys(overrides: Sequence[str], earlier: Sequence[str], framework: str) -> set[str]:
    """A group's option names all that its file sets. If the run has had that option before, the
    keys that were then set on top of it stay as they were."""
    named = {_key(word) for word in overrides if not _is_group(word)}
    kept = {_key(word) for word in earlier}
    defaults = asdict(load_framework(framework).settings())
    ConfigStore.instance().store("_no_defaults", {"defaults": [{g: None} for g in _GROUPS]})
    for word in (word for word in overrides if _is_group(word) and not word.startswith("~")):
        keys = {
            key
            for key, value in _leaves(OmegaConf.to_container(hydra.compose("_no_defaults", [word])))
            if key == "framework.name"
            or not key.startswith("framework.")
            or value != defaults.get(key.removeprefix("framework."))
        }
        if word in earlier:
            named |= keys - kept
        else:  # A layout's option leaves out the sizes that are to be fitted.
            named |= keys | ({"layout", "layout.dp"} if _key(word) == "layout" else set())
    return named


def _leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _copy(given: dict[str, Any], saved: dict[str, Any], path: list[str]) -> None:
    name, *rest = path
    if rest and isinstance(given.get(name), dict) and isinstance(saved.get(name), dict):
        _copy(given[name], saved[name], rest)
    elif name in given:
        saved[name] = given[name]
    else:
        saved.pop(name, None)
