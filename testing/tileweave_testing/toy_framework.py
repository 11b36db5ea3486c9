"""A small third-party framework, for testing what surrounds a trainer without a real one's cost."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from tileweave_recipes.config import FrameworkConfig
from tileweave_recipes.trainers import Framework, StepResult


def register(folder):
    """Makes `framework=toy` an entry point for processes that have `folder` on their path."""
    info = Path(folder) / "toy-1.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[tileweave.trainers]\ntoy = {__name__}:Toy\n")
    return folder


@dataclass
class ToySettings(FrameworkConfig):
    name: str = "toy"
    nan_at_call: int = 0
    crash_at_call: int = 0
    stall_at_save: int = 0


class Toy(Framework):
    settings = ToySettings
    preload = ("torch._dynamo",)

    def unavailable(self):
        return None

    def build(self, config, device):
        return ToyTrainer(config)


class ToyTrainer:
    """A bigram model. Its dropout makes a resumed run depend on each rank's random state."""

    def __init__(self, config):
        self.config, self.data_rank = config, dist.get_rank() // config.layout.tp
        vocab_size = config.model.vocab_size
        self.model = nn.Sequential(
            nn.Embedding(vocab_size, 16), nn.Dropout(0.1), nn.Linear(16, vocab_size)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.num_calls = self.num_saves = 0
        torch.manual_seed(config.train.seed + self.data_rank)

    def _loss(self, batches):
        tokens, labels = map(torch.cat, zip(*batches, strict=True))
        return nn.functional.cross_entropy(self.model(tokens).flatten(0, 1), labels.flatten())

    def train_step(self, batches, lr):
        self.num_calls += 1
        faults, model = self.config.framework, self.config.model
        is_last = dist.get_rank() == dist.get_world_size() - 1
        if is_last and self.num_calls == faults.crash_at_call:
            os.abort()
        self.optimizer.zero_grad()
        loss = self._loss(batches)
        (loss / dist.get_world_size()).backward()
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        routes = batches[0].tokens.flatten() % model.num_experts
        load = routes.bincount(minlength=model.num_experts).expand(model.num_layers, -1)
        broken = is_last and self.num_calls == faults.nan_at_call
        return StepResult(math.nan if broken else loss.item(), norm.item(), load)

    def evaluate(self, batches):
        self.model.eval()
        loss = self._loss(batches).item()
        self.model.train()
        return loss

    def save(self, folder):
        self.num_saves += 1
        if dist.get_rank() == 0:
            torch.save(self.model.state_dict(), folder / "model.pt")
            if self.num_saves == self.config.framework.stall_at_save:
                time.sleep(600)
            torch.save(self.optimizer.state_dict(), folder / "optimizer.pt")

    def load(self, folder):
        self.model.load_state_dict(torch.load(folder / "model.pt"))
        self.optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))

    def close(self):
        pass
