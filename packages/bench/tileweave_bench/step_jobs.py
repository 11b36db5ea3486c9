"""The jobs that `tileweave bench step` compares, as overrides of `tileweave train`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch

from tileweave_bench.harness.precision import peer_dtypes, training_dtype
from tileweave_bench.harness.targets import IN_MOE_LAYER
from tileweave_recipes.compose import load_config
from tileweave_recipes.config import Config, KernelsConfig
from tileweave_recipes.planning.estimate import estimate
from tileweave_recipes.trainers.megatron import has_transformer_engine, settings_of, uses_fused_mhc

_CPU_JOB = """
    model.num_layers=4 model.hidden_size=512 model.num_heads=8 model.num_kv_heads=2
    model.head_dim=64 model.num_experts=32 model.top_k=4 model.expert_size=256
    model.shared_expert_size=0 train.seq_length=256 train.global_batch_size=8
"""
_ACCELERATOR_JOB = """
    model.num_layers=16 model.hidden_size=1024 model.num_heads=16 model.num_kv_heads=8
    model.head_dim=64 model.num_experts=32 model.top_k=8 model.expert_size=512
    model.shared_expert_size=512 model.vocab_size=49152 train.seq_length=4096
    train.global_batch_size=8 train.micro_batch_size=4
"""

_STOCK = "kernels.backend=stock"


class Contender(NamedTuple):
    case: str
    name: str
    config: Config


def contenders(overrides: Sequence[str]) -> list[Contender]:
    """The benchmark's own model runs without and with mHC, unless the overrides choose."""
    keys = {override.partition("=")[0] for override in overrides}
    jobs = [list(overrides)]
    if not keys & {"model", "recipe", "model.pretrained"}:
        device = load_config([*overrides, "dry_run=true"]).train.device
        own = (_CPU_JOB if device == "cpu" else _ACCELERATOR_JOB).split()
        own.append(_in(training_dtype(torch.device(device))))
        forms = [[]] if "model.mhc" in keys else [["model.mhc=none"], ["model.mhc=classic"]]
        jobs = [[*own, *form, *overrides] for form in forms]
    found = []
    for job in jobs:
        config = load_config(job)
        if config.kernels.stock:
            raise ValueError("kernels=stock is always measured; name the kernels to set beside it")
        dtypes = peer_dtypes(getattr(torch, config.train.dtype), torch.device(config.train.device))
        for (suffix, dtype), (name, changes) in product(dtypes.items(), _variants(config).items()):
            if _STOCK in changes or not suffix:
                changed = load_config([*job, *changes, _in(dtype)])
                found.append(Contender(_describe(config), name + suffix, changed))
    return found


def _in(dtype: torch.dtype) -> str:
    return f"train.dtype={str(dtype).removeprefix('torch.')}"


def is_standard(overrides: Sequence[str]) -> bool:
    """Whether they leave the benchmark's own job, for which the targets are set."""
    keys = {override.partition("=")[0] for override in overrides}
    return keys <= {"framework", "kernels", "model.mhc", "train.device"}


def _variants(config: Config) -> dict[str, list[str]]:
    if config.framework.name == "megatron":
        ours: dict[str, list[str]] = {"Tileweave": []}
        if settings_of(config).dispatch == config.kernels.transport == "auto":
            ours[IN_MOE_LAYER] = ["framework.dispatch=megatron"]
        return _megatron_variants(config) | ours
    if config.framework.name == "deepspeed" and not config.model.pretrained:
        native, autoep = "framework.autoep=false", "framework.autoep=true"
        variants = {
            "DeepSpeed MoE": [_STOCK, native],
            "AutoEP": [_STOCK, autoep],
            "Tileweave": [native],
            "Tileweave in AutoEP": [autoep],
        }
        is_split = config.layout.tp > 1  # AutoEP has no tensor parallelism.
        return {name: row for name, row in variants.items() if not (is_split and autoep in row)}
    return {"stock": [_STOCK], "Tileweave": []}


def _megatron_variants(config: Config) -> dict[str, list[str]]:
    on_gpu = config.train.device == "cuda"
    experts = {"SequentialMLP": [_STOCK, "framework.grouped_gemm=false"]}
    if on_gpu and has_transformer_engine():
        experts["TEGroupedMLP"] = [_STOCK, "framework.grouped_gemm=true"]
    is_fused = uses_fused_mhc(replace(config, kernels=KernelsConfig("stock")))
    suffix = "" if config.model.mhc == "none" else ", fused mHC" if is_fused else ", unfused mHC"
    return {
        f"{name}, {dispatcher}{suffix}": [*changes, f"framework.dispatcher={dispatcher}"]
        for name, changes in experts.items()
        for dispatcher in ("alltoall", "allgather")
    }


def _describe(config: Config) -> str:
    millions = estimate(config).num_parameters / 1e6
    sizes = [f"{name} {size}" for name, size in config.layout.sizes.items() if size > 1]
    mhc = "no" if config.model.mhc == "none" else config.model.mhc
    return ", ".join([config.framework.name, f"{millions:.0f}M", *sizes, f"{mhc} mHC"])
