"""One rank of a DeepSpeed job."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import groups
from torch import Tensor, nn

import tileweave
from tileweave_deepspeed import cpu
from tileweave_recipes.config import Config
from tileweave_recipes.trainers import Batch, StepResult
from tileweave_recipes.trainers.attention import run_lengths
from tileweave_recipes.trainers.deepspeed import EXPORT, settings_of
from tileweave_recipes.trainers.deepspeed.checkpoint import (
    TAG,
    check_sharding,
    only_deepspeed_classes,
    read_weights,
    write_sharding,
)
from tileweave_recipes.trainers.deepspeed.decoder import Decoder
from tileweave_recipes.trainers.deepspeed.engine import build_engine
from tileweave_recipes.trainers.deepspeed.grid import Grid, forget_groups
from tileweave_recipes.trainers.deepspeed.idle import IdleWeights
from tileweave_recipes.trainers.deepspeed.router import move_biases
from tileweave_recipes.trainers.huggingface.original import Original
from tileweave_recipes.trainers.labels import labels_per_batch, mean_loss

_ADAM_KEYS = ("betas", "eps", "weight_decay")


class DeepSpeedModel:
    """With the weights in the checkpoint `saved`; or without one, initial ones and an optimizer."""

    def __init__(self, config: Config, device: torch.device, saved: Path | None = None) -> None:
        self.config, tp = config, config.layout.tp
        self.data_rank, tp_rank = divmod(dist.get_rank(), tp)
        cpu.enable()
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
        # Set now, because replace_moe runs a sharded expert before there is an engine.
        grid = self.grid = groups.mpu = Grid(tp) if tp > 1 else None
        self._forward: Callable[[Batch], tuple[Tensor, Tensor, Tensor]]
        if config.model.pretrained:
            from tileweave_recipes.trainers.deepspeed import pretrained

            model = pretrained.load(config, saved, device)
            self._stock_keys = [*model.state_dict()]
            self._trim = pretrained.without_padding
            self.engine = build_engine(config, model, grid, trains=not saved)
            self._forward = partial(pretrained.forward, config, self.engine)
            self.generate = model.generate
        else:
            weights = read_weights(saved, config.model) if saved else None
            model = Decoder(config, self.data_rank, tp_rank, weights).to(device)
            self.engine = build_engine(config, model, grid, trains=not saved)
            self._forward = lambda batch: self.engine(batch.tokens, run_lengths(batch))

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Batch]) -> float | None:
        self.engine.eval()
        return mean_loss([self._losses(batch)[0] for batch in batches], batches)

    @torch.no_grad()
    def logits(self, tokens: Tensor) -> Tensor:
        self.engine.eval()
        return self._forward(Batch(tokens, tokens))[0]

    def close(self) -> None:
        self.engine.destroy()
        tileweave.close()
        forget_groups()
        if self.grid:
            self.grid.close()

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        batch = self._trim(batch) if self.config.model.pretrained else batch
        logits, balancing_loss, load = self._forward(batch)
        logits, labels = logits.flatten(0, 1).float(), batch.labels.flatten()
        return nn.functional.cross_entropy(logits, labels, reduction="sum"), balancing_loss, load


class DeepSpeedTrainer(DeepSpeedModel):
    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        name, module = config.model.pretrained, self.engine.module
        self._idle = IdleWeights(module) if name and config.train.weight_decay else None
        self._original = None
        if settings_of(config).lora_rank:
            module.register_state_dict_post_hook(_drop_frozen_twins)
        elif name and dist.get_rank() == 0:
            self._original = Original(name)

    def train_step(self, batches: Sequence[Batch], lr: float) -> StepResult:
        self.engine.train()
        for group in self.engine.optimizer.param_groups:
            group["lr"] = lr
        losses, loads, divisor = [], [], labels_per_batch(batches)
        for batch in batches:
            loss, balancing_loss, load = self._losses(batch)
            self.engine.backward(
                loss / divisor + self.config.model.aux_loss_weight * balancing_loss
            )
            with self._idle.unchanged() if self._idle and batch is batches[-1] else nullcontext():
                self.engine.step()
            losses.append(loss.detach())
            loads.append(load)
        is_skipped = self.engine.fp16_enabled() and not self.engine.was_step_applied()
        grad_norm = None if is_skipped else float(self.engine.get_global_grad_norm())
        load = torch.stack(loads).sum(0)
        if router := self.config.model.sigmoid_router:
            move_biases(self.engine.module, load, router.bias_rate)
        return StepResult(mean_loss(losses, batches), grad_norm, load)

    def save(self, folder: Path) -> None:
        has_lora = bool(settings_of(self.config).lora_rank)
        self.engine.save_checkpoint(str(folder), TAG, exclude_frozen_parameters=has_lora)
        if dist.get_rank() == 0:
            write_sharding(folder, self.config)
        if self.config.model.pretrained:
            from tileweave_recipes.trainers.deepspeed.tuned import save_tuned

            keys = [key for key in self._stock_keys if not has_lora or ".lora_" in key]
            save_tuned(self.config, self.engine.module, keys, self._original, folder / EXPORT)

    def load(self, folder: Path) -> None:
        check_sharding(folder, self.config)
        optimizer = self.engine.optimizer
        wanted = [{key: group[key] for key in _ADAM_KEYS} for group in optimizer.param_groups]
        # DeepSpeed reads `run[1]` in a path as a pattern, so it gets a link.
        with TemporaryDirectory() as plain, only_deepspeed_classes():
            (link := Path(plain, "checkpoint")).symlink_to(folder.absolute())
            path, _ = self.engine.load_checkpoint(
                str(link), TAG, load_module_strict=not settings_of(self.config).lora_rank
            )
        if path is None:
            raise ValueError(f"{folder} is damaged: DeepSpeed finds no checkpoint in it")
        # The load has put the saving job's settings in place of this one's.
        for group, settings in zip(optimizer.param_groups, wanted, strict=True):
            group.update(settings)
        optimizer.clip_grad = self.config.train.clip_grad_norm


def _drop_frozen_twins(model: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """DeepSpeed leaves a frozen weight out of a checkpoint only under the first of its names."""
    first = dict(model.named_parameters())
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name not in first and not weight.requires_grad:
            state.pop(prefix + name, None)
