"""Trains with Megatron-Core's GPTModel, pipeline schedules and distributed optimizer."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tileweave_recipes.config import Config, FrameworkConfig
from tileweave_recipes.machine.versions import missing_extra
from tileweave_recipes.trainers import Framework, KernelUse, Trainer

if TYPE_CHECKING:
    import torch


@dataclass
class MegatronConfig(FrameworkConfig):
    name: str = "megatron"

    # Megatron's own implementations, for kernels=stock.
    dispatcher: str = "alltoall"  # Or allgather.
    grouped_gemm: bool = False  # Transformer Engine's TEGroupedMLP in place of SequentialMLP.
    fused_mhc: bool = False  # Megatron's fused mHC kernels, on a GPU.


def settings_of(config: Config) -> MegatronConfig:
    assert isinstance(config.framework, MegatronConfig)
    return config.framework


def has_transformer_engine() -> bool:
    return find_spec("transformer_engine") is not None


class MegatronFramework(Framework):
    settings = MegatronConfig
    preload = ("tileweave_recipes.trainers.megatron.trainer",)

    def unavailable(self) -> str | None:
        return missing_extra("megatron-core", "megatron")

    def check(self, config: Config) -> None:
        settings, model = settings_of(config), config.model
        if settings.dispatcher not in ("alltoall", "allgather"):
            raise ValueError(
                f"framework.dispatcher={settings.dispatcher} is not alltoall or allgather"
            )
        for name in ("grouped_gemm", "fused_mhc"):
            if getattr(settings, name) and config.train.device != "cuda":
                raise ValueError(f"framework.{name}=true needs train.device=cuda")
        if settings.grouped_gemm and not has_transformer_engine():
            raise ValueError("framework.grouped_gemm=true needs Transformer Engine; install it")
        if config.kernels.stock and model.mhc == "shifted":
            raise ValueError(
                "Megatron's own layers have no model.mhc=shifted; use model.mhc=classic, "
                "kernels=auto or framework=deepspeed"
            )
        names = ("vocab_size", "num_kv_heads", "dense_size", "expert_size", "shared_expert_size")
        config.require_divides("layout.tp", *(f"model.{n}" for n in names), "train.seq_length")

    def zero_stage(self, config: Config) -> int:
        return 1

    def kernel_use(self, config: Config) -> KernelUse:
        maths = {"projection_eps": 1e-6, "eps_inside_sqrt": False, "round_mixes": True}
        return KernelUse(main_grads=True, mhc_keywords=maths)

    def build(self, config: Config, device: "torch.device") -> Trainer:
        if device.type == "npu":  # Megatron calls torch.cuda, which this module redirects.
            import_module("torch_npu.contrib.transfer_to_npu")
        from tileweave_recipes.trainers.megatron.trainer import MegatronTrainer

        return MegatronTrainer(config, device)
