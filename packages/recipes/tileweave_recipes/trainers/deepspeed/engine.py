"""A job's settings as a DeepSpeed engine."""

import io
from contextlib import redirect_stdout
from typing import Any

import deepspeed
import torch
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn

import tileweave_deepspeed
from tileweave_recipes.config import Config
from tileweave_recipes.trainers.deepspeed import LARGEST_BUCKET, settings_of, uses_autoep
from tileweave_recipes.trainers.deepspeed.feed_forward import autoep_settings
from tileweave_recipes.trainers.deepspeed.grid import Grid


def build_engine(config: Config, model: nn.Module, grid: Grid | None, trains: bool) -> Any:
    kernels: dict[str, Any] = {
        "backend": config.kernels.backend,
        "transport": config.kernels.transport,
        "fp8": config.kernels.fp8,
    }
    has_experts = config.model.num_dense_layers < config.model.num_layers
    replaces, autoep = has_experts and not config.kernels.stock, has_experts and uses_autoep(config)
    if not (trains or config.model.pretrained):  # The engine's own cast comes with an optimizer.
        for weight in model.parameters():
            weight.data = weight.data.to(getattr(torch, config.train.dtype))
    if replaces and not (autoep or config.model.pretrained):
        tileweave_deepspeed.replace_moe(model, **kernels)
    # ZeRO 1 and 2 cast every weight, also a frozen one that transformers keeps in FP32.
    kept = {
        w: w.data for w in model.parameters() if w.dtype == torch.float32 and not w.requires_grad
    }
    with redirect_stdout(io.StringIO()):  # DeepSpeed announces each process group on every rank.
        engine, *_ = deepspeed.initialize(
            model=model,
            # A function, because AutoEP replaces parameters before the optimizer is built.
            optimizer=(lambda _: _optimizer(config, model)) if trains else None,
            mpu=grid,
            config=_engine_config(config, model, autoep, trains),
        )
    for weight, data in kept.items():
        if not hasattr(weight, "ds_id") and weight.dtype != data.dtype:
            weight.data = data.to(weight.device)
    if replaces and autoep:
        tileweave_deepspeed.replace_autoep(engine, **kernels)
    return engine


def _optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    train = config.train
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    is_matrix = {w: len(getattr(w, "ds_shape", w.shape)) > 1 for w in weights}
    groups = [
        {"name": "matrices", "params": [w for w in weights if is_matrix[w]]},
        {"name": "vectors", "params": [w for w in weights if not is_matrix[w]], "weight_decay": 0},
    ]
    # One group for all experts keeps each layer's weights side by side in ZeRO's flat buffer.
    groups = split_params_into_different_moe_groups_for_optimizer(groups, max_group_size=None)
    return torch.optim.AdamW(
        [group for group in groups if group["params"]],
        lr=train.lr,
        betas=(train.beta1, train.beta2),
        eps=train.adam_eps,
        weight_decay=train.weight_decay,
        fused=True,
    )


def _engine_config(config: Config, model: nn.Module, autoep: bool, trains: bool) -> dict[str, Any]:
    train, stage = config.train, settings_of(config).zero_stage if trains else 0
    bucket_size = min(sum(weight.numel() for weight in model.parameters()), LARGEST_BUCKET)
    settings: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": train.micro_batch_size,
        "gradient_accumulation_steps": config.num_micro_batches,
        "gradient_clipping": train.clip_grad_norm,
        "bf16": {"enabled": trains and train.dtype == "bfloat16"},
        "fp16": {"enabled": trains and train.dtype == "float16"},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": bucket_size},
    }
    if autoep:
        routing = {} if config.model.pretrained else autoep_settings(config.model)
        settings["expert_parallel"] = {"enabled": True, "autoep_size": config.layout.ep, **routing}
    return settings
