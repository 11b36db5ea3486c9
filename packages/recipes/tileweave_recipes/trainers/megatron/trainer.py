"""One rank of a Megatron-Core job."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # On import, Megatron lists every optional package it lacks.
    from megatron.core import parallel_state
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.optimizer import get_megatron_optimizer, get_standard_config_overrides
    from megatron.core.optimizer.optimizer_config import OptimizerConfig, ParamKey, ParamPredicate
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer.experimental_attention_variant.dsa import (
        DSAIndexerLossLoggingHelper,
    )
    from megatron.core.transformer.module import Float16Module
    from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker
    from megatron.core.transformer.moe.router import TopKRouter
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    from tileweave_megatron import cpu, dsv4
    from tileweave_recipes.trainers.megatron import PRETRAINED, checkpoint
    from tileweave_recipes.trainers.megatron.model import build_model, idle_weights
    from tileweave_recipes.trainers.megatron.weights import (
        copy_pretrained,
        draw_matrices,
        read_pretrained,
    )

import tileweave
from tileweave_recipes.config import Config
from tileweave_recipes.trainers import NO_LABEL, Batch, StepResult
from tileweave_recipes.trainers.attention import run_lengths
from tileweave_recipes.trainers.labels import labels_per_batch, mean_loss


class MegatronModel:
    """With the weights in the checkpoint `saved`, or else a job's first ones."""

    def __init__(self, config: Config, device: torch.device, saved: Path | None = None) -> None:
        self.config = config
        # Read first: transformers builds on the meta device, which the CPU stand-ins hide.
        source = read_pretrained(config) if config.model.pretrained and not saved else None
        if device.type == "cpu":
            cpu.enable(force=True)
        self._stand_ins = ExitStack()
        if config.model.deepseek_v4:
            self._stand_ins.enter_context(dsv4.stand_ins())
        _silence_advice()
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=config.layout.tp,
            pipeline_model_parallel_size=config.layout.pp,
            expert_model_parallel_size=config.layout.ep,
            distributed_timeout_minutes=config.train.timeout_seconds / 60,
        )
        model_parallel_cuda_manual_seed(config.train.seed)
        self.data_rank = parallel_state.get_data_parallel_rank()

        self.model = build_model(config, device)
        settings = self.model.config
        self.parallel_model: Any = self.model
        if settings.bf16 or settings.fp16:  # First, as its cast would round the routers' biases.
            self.parallel_model = Float16Module(settings, self.model)
        if saved:
            checkpoint.load_weights(self.model, saved)
        elif source:
            copy_pretrained(self.model, config, source)
            self._keep_source = source.keeper()
        else:
            draw_matrices(self.model, config)

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Batch]) -> float | None:
        return mean_loss(self._run(batches, partial(self._forward, 1), training=False), batches)

    @torch.no_grad()
    def logits(self, tokens: Tensor) -> Tensor | None:
        return next(iter(self._run([Batch(tokens, tokens)], self._predict, training=False)), None)

    def _forward(
        self, divisor: Tensor | int, batches: Iterator[Batch], model: Any
    ) -> tuple[Tensor, Any]:
        tokens, labels = batch = next(batches)

        def loss(token_losses: Tensor) -> tuple[Tensor, Tensor]:
            total = token_losses.float().masked_fill(labels == NO_LABEL, 0).sum()
            return total / divisor, total.detach()

        inputs = self._inputs(batch)
        if (v4 := self.config.model.deepseek_v4) and inputs["compute_mtp_loss"]:
            # Megatron divides the prediction's loss by the mask's sum, or by 1 if that is less.
            # With so small a mask, every label has the same weight however a step is split.
            inputs["loss_mask"] = (labels != NO_LABEL) / labels.numel()
            scale = v4.prediction_loss_weight * labels.numel() / divisor
            self.model.config.mtp_loss_scaling_factor = scale
        return model(tokens, labels=labels.clamp(min=0), **inputs), loss

    def _predict(self, batches: Iterator[Batch], model: Any) -> tuple[Tensor, Any]:
        batch = next(batches)
        output = model(batch.tokens, runtime_gather_output=True, **self._inputs(batch))
        return output, lambda logits: (logits.new_zeros(()), logits)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        inputs = {"position_ids": None, "attention_mask": run_lengths(batch)}
        if not self.config.model.deepseek_v4:
            return inputs
        positions = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
        return inputs | {
            "position_ids": positions.expand_as(batch.tokens),
            "compute_mtp_loss": self.model.training,
        }

    def _run(
        self, batches: Sequence[Batch], forward: Callable[..., Any], training: bool
    ) -> list[Tensor]:
        if self.model.training != training:
            self.parallel_model.train(training)
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(batches),
            model=self.parallel_model,
            num_microbatches=len(batches),
            seq_length=batches[0].tokens.shape[1],
            micro_batch_size=len(batches[0].tokens),
            forward_only=not training,
        )

    def close(self) -> None:
        tileweave.close()
        destroy_moe_metrics_tracker()
        DSAIndexerLossLoggingHelper.tracker.clear()
        MTPLossLoggingHelper.tracker.clear()
        parallel_state.destroy_model_parallel()
        self._stand_ins.close()
        cpu.disable()


class MegatronTrainer(MegatronModel):
    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        settings = self.model.config
        reduction = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True
        )
        self.parallel_model = DistributedDataParallel(settings, reduction, self.parallel_model)
        self.optimizer = _build_optimizer(config, self.parallel_model)
        settings.finalize_model_grads_func = finalize_model_grads
        settings.grad_scale_func = self.optimizer.scale_loss

        shape = (config.model.num_layers, config.model.num_experts)
        self.expert_load = torch.zeros(shape, dtype=torch.int64, device=device)
        for module in self.model.modules():
            if isinstance(module, TopKRouter) and not module.is_mtp_layer:
                module.register_forward_hook(self._count_routes)

    def _count_routes(self, router: TopKRouter, _: Any, result: tuple[Tensor, Tensor]) -> None:
        if torch.is_grad_enabled():  # Once for a recomputed layer too, and never in evaluation.
            per_layer = router.config.num_layers // len(self.expert_load)  # 2 in a HybridModel.
            self.expert_load[(router.layer_number - 1) // per_layer] += result[1].sum(0)

    def train_step(self, batches: Sequence[Batch], lr: float) -> StepResult:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.expert_load = torch.zeros_like(self.expert_load)
        self.parallel_model.zero_grad_buffer()
        self.optimizer.zero_grad()
        sums = self._run(batches, partial(self._forward, labels_per_batch(batches)), training=True)
        stepped, grad_norm, _ = self.optimizer.step()
        if not stepped:
            _share_loss_scale(self.optimizer)
        loss = mean_loss(sums, batches)
        return StepResult(loss, float(grad_norm) if stepped else None, self.expert_load)

    # The model has no dropout, so there is no random state to keep.
    def save(self, folder: Path) -> None:
        checkpoint.save(self.model, self.optimizer, folder)
        if self.config.model.pretrained and torch.distributed.get_rank() == 0:
            from tileweave_recipes.trainers.huggingface.weights import copy_tokenizer

            (kept := folder / PRETRAINED).mkdir()
            copy_tokenizer(self.config, kept)
            self._keep_source(kept)

    def load(self, folder: Path) -> None:
        checkpoint.load(self.model, self.optimizer, folder)


def _build_optimizer(config: Config, model: DistributedDataParallel) -> Any:
    train, settings = config.train, model.config
    adam = OptimizerConfig(
        lr=train.lr,
        weight_decay=train.weight_decay,
        adam_beta1=train.beta1,
        adam_beta2=train.beta2,
        adam_eps=train.adam_eps,
        clip_grad=train.clip_grad_norm,
        bf16=settings.bf16,
        fp16=settings.fp16,
        params_dtype=settings.params_dtype,
        initial_loss_scale=2.0**16,
        use_distributed_optimizer=True,
    )
    is_idle = ParamKey(predicate=ParamPredicate("idle", idle_weights(model, config).__contains__))
    overrides = get_standard_config_overrides(adam) | {is_idle: {"wd_mult": 0.0}}
    optimizer = get_megatron_optimizer(adam, [model], overrides)
    for group in optimizer.param_groups:
        group["weight_decay"] = train.weight_decay * group["wd_mult"]
    # Without Transformer Engine or Apex, Megatron falls back to torch's Adam and leaves it unfused.
    if isinstance(optimizer.chained_optimizers[0].optimizer, torch.optim.Adam):
        for group in optimizer.param_groups:
            group["fused"] = True
        checkpoint.start_adam_state(optimizer)
    return optimizer


def _share_loss_scale(optimizer: Any) -> None:
    """Under expert parallelism the experts have a scaler of their own, and an overflow lowers only
    the scaler whose gradients had it. All must unscale by what the loss was multiplied with.
    """
    scalers = [part.grad_scaler for part in optimizer.chained_optimizers]
    states = [scaler.state_dict() for scaler in scalers]
    lowest = min(states, key=lambda s: (s["scale"], s["hysteresis_tracker"], s["growth_tracker"]))
    for scaler in scalers:
        scaler.load_state_dict(copy.deepcopy(lowest))


def _silence_advice() -> None:
    """Megatron's warnings are about choices that a job's settings cannot change."""
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"megatron\.|torch\.distributed\.checkpoint\.")
