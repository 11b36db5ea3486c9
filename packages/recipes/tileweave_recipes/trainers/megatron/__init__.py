"""Trains with Megatron-Core's GPTModel, pipeline schedules and distributed optimizer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tileweave_recipes.config import Config, FrameworkConfig
from tileweave_recipes.trainers import Framework, Trainer
from tileweave_recipes.versions import missing_extra

if TYPE_CHECKING:
    import torch


@dataclass
class MegatronConfig(FrameworkConfig):
    name: str = "megatron"


class MegatronFramework(Framework):
    settings = MegatronConfig
    preload = ("tileweave_recipes.trainers.megatron.trainer",)

    def unavailable(self) -> str | None:
        return missing_extra("megatron-core", "megatron")

    def zero_stage(self, config: Config) -> int:
        return 1

    def build(self, config: Config, device: "torch.device") -> Trainer:
        from tileweave_recipes.trainers.megatron.trainer import MegatronTrainer

        return MegatronTrainer(config, device)
