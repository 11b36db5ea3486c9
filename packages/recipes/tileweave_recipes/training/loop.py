"""The training loop that every framework shares. It runs on every rank."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import tileweave
from tileweave_recipes.config import Config, TrainConfig
from tileweave_recipes.data.batches import Batches
from tileweave_recipes.machine import signals
from tileweave_recipes.machine.devices import claim_device, peak_memory
from tileweave_recipes.reports import metrics
from tileweave_recipes.trainers import StepResult, Trainer, load_framework
from tileweave_recipes.training import checkpoints, data_state, losses, resume

_logger = logging.getLogger(__name__)


def learning_rate(train: TrainConfig, step: int) -> float:
    """The rate of `step`, counted from 1."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    length = max((train.decay_steps or train.steps) - train.warmup_steps, 1)
    progress = min((step - train.warmup_steps) / length, 1)
    decayed = {"constant": 0, "linear": progress, "cosine": (1 - math.cos(math.pi * progress)) / 2}
    return train.lr * (1 - (1 - train.min_lr_ratio) * decayed[train.schedule])


def train(
    config: Config,
    folder: Path | str,
    device: torch.device | None = None,
    batches: Batches | None = None,
    on_start: Callable[[Path | None, int], None] | None = None,
    overrides: Sequence[str] = (),
) -> int | None:
    """Trains on the default process group. Returns the signal that ended it early, if one did.

    Before anything is written, the first rank calls `on_start(checkpoint loaded, steps done)`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    device = device or claim_device(config.train.device, dist.get_rank())
    batches = batches or Batches(config)
    start = checkpoints.find_start(config, folder)
    state = checkpoints.read_state(start) if start else None
    if state and state.step >= config.train.steps:
        _logger.info(
            "train.steps=%d is already reached by %s; nothing is trained", config.train.steps, start
        )
        return None
    if config.kernels.tile_table:
        tileweave.use_tile_table(config.kernels.tile_table)
    torch.manual_seed(config.train.seed)
    with closing(load_framework(config.framework.name).build(config, device)) as trainer:
        run = _Run(config, folder, device, batches, trainer, overrides)
        if start and state:
            run.resume(start, state)
        batches.check_size()
        if on_start and dist.get_rank() == 0:
            on_start(start, run.step)
        return run.finish()


def _rounded(shares: torch.Tensor) -> list[float]:
    return [round(share, 5) for share in shares.tolist()]


class _Run:
    def __init__(
        self,
        config: Config,
        folder: Path,
        device: torch.device,
        batches: Batches,
        trainer: Trainer,
        overrides: Sequence[str],
    ) -> None:
        self.config, self.folder, self.device = config, folder, device
        self.batches, self.trainer = batches, trainer
        self.step, self.overrides = 0, [*overrides]
        self.unused_sources: list[dict[str, Any]] = []
        self.pretrained = resume.pretrained_digest(config) if dist.get_rank() == 0 else ""
        self.received: list[int] = []

    def resume(self, checkpoint: Path, state: checkpoints.TrainingState) -> None:
        checkpoints.load(checkpoint, state, self.trainer, self.config, self.device)
        # One rank reads the files to know them again.
        found: list[Any] = [
            dist.get_rank() or data_state.find_position(self.batches, self.config, state)
        ]
        dist.broadcast_object_list(found)
        place, train = found[0], self.config.train
        self.batches.seek(place.position, place.marks, place.cursors)
        self.step, self.unused_sources = state.step, place.unused
        earlier = resume.earlier_overrides(checkpoint, state)
        self.overrides = resume.joined_overrides(earlier, self.overrides)
        for remark in place.remarks:
            _logger.warning("%s", remark)
        if train.schedule != "constant" and train.decay_steps not in (None, train.steps):
            _logger.info("the rate reaches its floor at train.decay_steps=%d", train.decay_steps)

    def finish(self) -> int | None:
        train, saving = self.config.train, self.config.checkpoint
        with ExitStack() as stack:
            stack.enter_context(signals.on_stop_signal(self.received.append))
            record = None
            if dist.get_rank() == 0:
                record = stack.enter_context(metrics.recorder(self.folder, train, self.step))
            while self.step < train.steps:
                row, stop = self._train_step()
                last = self.step == train.steps
                if train.validate_every and (last or self.step % train.validate_every == 0):
                    row |= self._validate()
                signals.drop_closed_output()
                if record:
                    record(row)
                if stop and not last:
                    _logger.info("stopping; Ctrl-\\ abandons the save")
                    self._save()
                    return stop
                if (last and saving.at_end) or (saving.every and self.step % saving.every == 0):
                    self._save()
        return None

    def _train_step(self) -> tuple[metrics.Row, int]:
        """The step's metrics, and a signal that any rank has received, or 0."""
        train = self.config.train
        began = time.perf_counter()
        self.step += 1
        rate = learning_rate(train, self.step)
        batches = self.batches.training(self.trainer.data_rank, self.device)
        result = self.trainer.train_step(batches, rate)
        tileweave.check()
        stop = self.received[0] if self.received else 0
        peaks, stops = losses.gather(self.device, peak_memory(self.device), stop)
        if not (loss := losses.combine(self.config, result.loss, batches)).num_labels:
            _logger.warning("step %d has no token of the assistant's, so its loss is 0", self.step)
        tokens = train.global_batch_size * train.seq_length
        row = {
            "step": self.step,
            "loss": self._finite("loss", loss.mean),
            "grad_norm": result.grad_norm and self._finite("gradient norm", result.grad_norm),
            "tokens_per_second": tokens / (time.perf_counter() - began),
            "lr": rate,
            "peak_memory_bytes": int(max(peaks)),
            **self._expert_load(result),
        }
        return row, int(max(stops))

    def _validate(self) -> metrics.Row:
        loss = losses.validate(self.config, self.trainer, self.batches, self.device)
        if not loss.num_labels:
            return {}
        return {"validation_loss": self._finite("validation loss", loss.mean)}

    def _save(self) -> None:
        is_first = dist.get_rank() == 0
        sources = data_state.source_states(self.batches, self.config) if is_first else []
        state = checkpoints.TrainingState(
            self.step,
            self.batches.position,
            asdict(self.config),
            sources + self.unused_sources,
            self.overrides,
            str(Path.cwd()),
            self.pretrained,
        )
        root = checkpoints.checkpoint_dir(self.config.checkpoint.dir, self.folder)
        saved = checkpoints.save(root, state, self.trainer, self.config, self.device)
        _logger.info("saved %s", saved)

    def _expert_load(self, result: StepResult) -> metrics.Row:
        """Shares of the routes: over all layers, in each, and the busiest against an even one."""
        model = self.config.model
        counts = torch.zeros(model.num_layers, model.num_experts, device=self.device)
        if result.expert_load is not None:
            counts += result.expert_load.to(self.device)
        dist.all_reduce(counts)
        if not (is_routed := counts.sum(1) > 0).any():
            return {}
        shares = counts / counts.sum(1, keepdim=True)
        row: metrics.Row = {
            "expert_imbalance": shares[is_routed].max().item() * model.num_experts,
            "expert_load": _rounded(shares[is_routed].mean(0)),
        }
        # At every step, a large model's would add up to gigabytes. So steps 1 to 100 have them,
        # then every tenth to 1,000, and so on.
        if len(str(self.step).rstrip("0")) <= 2 or self.step == self.config.train.steps:
            layers = zip(shares.cpu(), is_routed.tolist(), strict=True)
            row["expert_load_by_layer"] = [_rounded(s) if routed else None for s, routed in layers]
        return row

    def _finite(self, name: str, value: float) -> float:
        if not math.isfinite(value):
            raise FloatingPointError(
                f"the {name} is {value} at step {self.step}; this step is not saved. "
                "Lower train.lr, or use a wider train.dtype"
            )
        return value
