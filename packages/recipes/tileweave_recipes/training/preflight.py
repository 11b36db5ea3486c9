"""Completes a job's config and refuses one that cannot run, before any rank starts."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tileweave.backends import backend_names, select_backend
from tileweave_kernels.triton.tile_table import read_table
from tileweave_plan.moe.spec import FP8_RECIPES, MoeSpec
from tileweave_recipes.config import Config
from tileweave_recipes.data import tokenizers
from tileweave_recipes.machine import devices
from tileweave_recipes.planning.estimate import estimate, format_bytes
from tileweave_recipes.trainers import load_framework
from tileweave_recipes.training import checks


@dataclass(frozen=True)
class Machine:
    """Where a job's ranks will run."""

    num_ranks: int | None = None  # Set when torchrun or Slurm has started them.
    here: bool = True  # False on a login node, whose devices say nothing about the job's.
    trains: bool = True  # False where only the weights are loaded.


def prepare(raw: DictConfig, machine: Machine) -> Config:
    """Raises ValueError with the setting at fault and the way out."""
    config = complete(raw, machine)
    checks.check_fit(config)
    load_framework(config.framework.name).check(config)
    if machine.here and not config.dry_run:
        _check_machine(config, machine)
    return config


def complete(raw: DictConfig, machine: Machine) -> Config:
    """Checks each value and fills in the missing ones. They may not fit each other yet."""
    try:
        return _complete(_typed(raw), machine)
    except OmegaConfBaseException as error:
        raise ValueError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def _typed(raw: DictConfig) -> DictConfig:
    """A copy laid over the schema again, because `+key=value` gets past it the first time."""
    name = raw.framework.name
    framework = load_framework(name)
    if reason := framework.unavailable():
        raise ValueError(f"framework={name} cannot run: {reason}")
    schema = OmegaConf.structured(Config(framework=framework.settings()))
    return cast(DictConfig, OmegaConf.merge(schema, OmegaConf.to_container(raw, resolve=True)))


def _complete(draft: DictConfig, machine: Machine) -> Config:
    model, layout, train = draft.model, draft.layout, draft.train
    checks.check_values(draft)
    for group, key in (
        (model, "pretrained"),
        (draft.data, "tokenizer"),
        (draft.kernels, "tile_table"),
    ):
        if str(group[key]).startswith("~"):  # A shell leaves it alone after `=`.
            group[key] = os.path.expanduser(group[key])
    if train.device == "auto":
        train.device = devices.default_device_type() if machine.here else "cuda"
    if model.pretrained:
        # The settings that are still open have no bearing on what a pretrained model is.
        open_settings = {
            "model": {"vocab_size": 0},
            "layout": {"ep": 1, "dp": 1},
            "train": {"micro_batch_size": 1},
        }
        early = _to_config(OmegaConf.merge(draft, open_settings))
        model.merge_with(load_framework(draft.framework.name).describe_pretrained(early))

    needed = tokenizers.vocab_size(draft.data.tokenizer)
    _fill(model, "vocab_size", math.ceil(needed / 128) * 128)
    if model.vocab_size < needed:
        raise ValueError(
            f"model.vocab_size={model.vocab_size} is below the {needed} tokens of "
            f"data.tokenizer={draft.data.tokenizer}"
        )

    _fill(layout, "ep", _fit_ep(draft, machine))
    _fill(layout, "dp", max((machine.num_ranks or 1) // (layout.ep * layout.tp * layout.pp), 1))
    _fill(train, "micro_batch_size", max(train.global_batch_size // (layout.ep * layout.dp), 1))
    if train.schedule != "constant":  # Now, so that more steps later do not move it.
        train.decay_steps = train.decay_steps or train.steps
    return _to_config(draft)


def _to_config(draft: Any) -> Config:
    return cast(Config, OmegaConf.to_object(draft))


def _fill(group: DictConfig, key: str, value: int) -> None:
    if OmegaConf.is_missing(group, key):
        group[key] = value


def _fit_ep(draft: DictConfig, machine: Machine) -> int:
    """The largest ep that has room and divides the experts and the batch."""
    layout, train = draft.layout, draft.train
    dp = layout.get("dp", 1)
    others = layout.tp * layout.pp * dp
    rounds = max(train.global_batch_size // (train.get("micro_batch_size", 1) * dp), 1)
    limit = math.gcd(draft.model.num_experts, rounds)
    if machine.num_ranks:
        return math.gcd(limit, max(machine.num_ranks // others, 1))
    room = 2 if train.device == "cpu" else devices.count_devices(train.device) // others
    return max(ep for ep in range(1, max(room, 1) + 1) if limit % ep == 0)


def _check_machine(config: Config, machine: Machine) -> None:
    layout, kernels, device_type = config.layout, config.kernels, config.train.device
    needs = (
        f"layout.ep={layout.ep} x tp={layout.tp} x pp={layout.pp} x dp={layout.dp} "
        f"needs {layout.num_ranks} ranks"
    )
    if machine.num_ranks not in (None, layout.num_ranks):
        raise ValueError(f"{needs}, but {machine.num_ranks} were started")
    if device_type != "cpu":
        if not (present := devices.count_devices(device_type)):
            raise ValueError(f"train.device={device_type}, but this machine has no such device")
        if machine.num_ranks is None and layout.num_ranks > present:
            raise ValueError(
                f"{needs}, and this machine has {present} {device_type} device(s); use a smaller "
                "layout, torchrun over several nodes, or train.device=cpu"
            )

    if not kernels.stock:
        if kernels.backend not in ("auto", *backend_names()):
            raise ValueError(
                f"kernels.backend={kernels.backend} is not one of "
                f"{', '.join(['auto', 'stock', *backend_names()])}"
            )
        if kernels.backend != "auto":
            select_backend(kernels.backend, torch.device(device_type))
    if kernels.fp8 is not None:
        if kernels.fp8 not in FP8_RECIPES:
            raise ValueError(f"kernels.fp8={kernels.fp8} is not one of {', '.join(FP8_RECIPES)}")
        if kernels.backend == "stock":
            raise ValueError("kernels.fp8 is not built for backend='stock'; use kernels=auto")
        if kernels.backend != "auto" or device_type == "cuda":
            select_backend(
                kernels.backend, torch.device(device_type), MoeSpec(1, 1, 1, 1, 1, fp8=kernels.fp8)
            )
    if kernels.tile_table:
        if not Path(kernels.tile_table).is_file():
            raise ValueError(f"kernels.tile_table={kernels.tile_table} is not a file")
        read_table(Path(kernels.tile_table))

    sharing = layout.num_ranks if device_type == "cpu" and machine.num_ranks is None else 1
    sizes, total = estimate(config), devices.total_memory(device_type)
    least, what = sizes.state_bytes, "weights, gradients and optimizer state"
    advice = "`tileweave layouts` says what fits"
    if not machine.trains:
        least, what, advice = sizes.weight_bytes, "the weights", "spread them with layout.ep"
    if least * sharing > total:
        raise ValueError(
            f"{what} need {format_bytes(least * sharing)} where the {device_type} has "
            f"{format_bytes(total)}; {advice}"
        )
