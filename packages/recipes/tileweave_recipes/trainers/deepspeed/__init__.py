"""Trains with DeepSpeed's engine: a decoder of our own, or a pretrained Hugging Face model."""

import math
import os
import shutil
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tileweave_plan.moe import Addition
from tileweave_recipes.config import Config, FrameworkConfig
from tileweave_recipes.machine.versions import missing_extra
from tileweave_recipes.trainers import Framework, KernelUse, MemoryUse, Model, Trainer
from tileweave_recipes.trainers.huggingface import families, source

if TYPE_CHECKING:
    import torch

EXPORT = "huggingface"
LARGEST_BUCKET = 2**25  # DeepSpeed's default is 500 million values, however small the model.


@dataclass
class DeepSpeedConfig(FrameworkConfig):
    name: str = "deepspeed"
    zero_stage: int = 1  # 1, 2, or 3 with autoep or a pretrained model.
    autoep: bool = False  # AutoEP's layers in place of deepspeed.moe.layer.MoE.
    trainable: str | None = None  # A regular expression. Pretrained weights without it are frozen.
    lora_rank: int = 0  # Above 0, only a LoRA on the pretrained experts is trained.
    lora_alpha: float | None = None  # Its scale is lora_alpha / lora_rank. None makes that 1.
    lora_layers: str | None = None  # A regular expression for linear layers that get LoRA too.
    text_only: bool = False  # Loads `AutoModelForCausalLM`'s class in place of the published one.
    offload_experts: bool = False  # Under a LoRA, the experts stay and run in host memory.


def settings_of(config: Config) -> DeepSpeedConfig:
    assert isinstance(config.framework, DeepSpeedConfig)
    return config.framework


def uses_autoep(config: Config) -> bool:
    """AutoEP is the only way to spread a pretrained model's experts over ranks."""
    return settings_of(config).autoep or bool(config.model.pretrained and config.layout.ep > 1)


def loads_text_only(config: Config) -> bool:
    """AutoEP takes no multimodal class. The towers still come back, from the source's files."""
    return settings_of(config).text_only or uses_autoep(config)


def keeps_packed(config: Config) -> bool:
    """Quantised experts are expanded to be trained, and for the stock layers."""
    return bool(settings_of(config).lora_rank) and not config.kernels.stock


class DeepSpeedFramework(Framework):
    settings = DeepSpeedConfig
    preload = ("tileweave_recipes.trainers.deepspeed._cpu_preload",)
    exports = (EXPORT,)
    pretrained_copy = EXPORT

    def unavailable(self) -> str | None:
        return missing_extra("deepspeed", "deepspeed")

    def describe_pretrained(self, config: Config) -> dict[str, object]:
        source.read_config(str(config.model.pretrained))  # It says what to install.
        return _sizes().measure(str(config.model.pretrained), loads_text_only(config)).fields

    def count_parameters(self, config: Config) -> tuple[int, int] | None:
        name = config.model.pretrained
        return _sizes().measure(name, loads_text_only(config))[1:3] if name else None

    def packs_conversations(self, config: Config) -> bool:
        return not config.model.pretrained or _sizes().can_pack(config.model.pretrained)

    def check(self, config: Config) -> None:
        settings, model, layout = settings_of(config), config.model, config.layout
        if model.deepseek_v4:
            raise ValueError(
                "model.deepseek_v4 needs framework=megatron; to fine-tune a DeepSeek-V4 with "
                "DeepSpeed, name it in model.pretrained alone"
            )
        if layout.pp > 1:
            raise ValueError(f"layout.pp={layout.pp} needs framework=megatron")
        if settings.zero_stage not in (1, 2, 3):
            raise ValueError(f"framework.zero_stage={settings.zero_stage} is not 1, 2 or 3")
        if settings.zero_stage == 3 and not (settings.autoep or model.pretrained):
            raise ValueError(
                "framework.zero_stage=3 does not work with DeepSpeed's MoE layer; "
                "set framework.autoep=true"
            )
        if layout.tp > 1 and (settings.autoep or model.pretrained):
            raise ValueError(
                f"layout.tp={layout.tp} does not work with framework.autoep or model.pretrained; "
                "use layout.ep and framework.zero_stage to spread the model"
            )
        if settings.autoep and model.scores_per_group not in (None, 2):
            raise ValueError(
                "AutoEP ranks a group of experts by its two best; set framework.autoep=false, or "
                f"model.sigmoid_router.groups_per_token to half of model.top_k={model.top_k}"
            )
        if model.pretrained and model.sigmoid_router:
            raise ValueError("model.pretrained brings its own router; unset model.sigmoid_router")
        names = ("num_kv_heads", "dense_size", "expert_size", "shared_expert_size")
        config.require_divides("layout.tp", *(f"model.{name}" for name in names))
        for key in ("trainable", "lora_layers"):
            if getattr(settings, key) == "":
                raise ValueError(
                    f"framework.{key} has an empty value; give it one, or leave it unset"
                )
        _check_lora(config)
        _check_offloading(config)
        self.trained_share(config)
        if model.pretrained:
            _sizes().packed_bytes(model.pretrained, model.quantize)  # It refuses other schemes.
        if model.pretrained and uses_autoep(config):
            from tileweave_recipes.trainers.deepspeed.pretrained import check_autoep

            check_autoep(model.pretrained, layout.ep)

    def zero_stage(self, config: Config) -> int:
        return settings_of(config).zero_stage

    def trained_share(self, config: Config) -> float:
        settings = settings_of(config)
        if (trainable := settings.trainable) is None and not config.model.pretrained:
            return 1.0
        if not config.model.pretrained:
            raise ValueError(
                f"framework.trainable={trainable} would freeze random weights; set model.pretrained"
            )
        from tileweave_recipes.trainers.deepspeed.pretrained import trained_share

        return trained_share(
            config.model.pretrained,
            trainable,
            settings.lora_rank,
            settings.lora_layers,
            loads_text_only(config),
        )

    def memory_use(self, config: Config) -> MemoryUse:
        # DeepSpeed's MoE layer pads every expert to the busiest one's load. The power is fitted to
        # untrained routers.
        name = config.model.pretrained
        pads = not (uses_autoep(config) or name)
        return MemoryUse(
            splits_sequences=False,
            bucket_size=LARGEST_BUCKET,
            ffn_values=4,
            route_rows=2,
            padding=(config.model.num_experts / config.model.top_k) ** 0.4 if pads else 1,
            plain_autograd=True,
            eager_attention=bool(name) and _sizes().measure(name, loads_text_only(config)).is_eager,
            held_expert_bytes=_held_expert_bytes(config),
        )

    def kernel_use(self, config: Config) -> KernelUse:
        if uses_autoep(config):
            return KernelUse("paired")
        if rank := settings_of(config).lora_rank:
            scale = (settings_of(config).lora_alpha or rank) / rank
            return KernelUse(lora=Addition(rank=rank, scale=scale))
        return KernelUse("stacked" if config.model.pretrained else "interleaved")

    def build(self, config: Config, device: "torch.device") -> Trainer:
        return _trainer_module(device).DeepSpeedTrainer(config, device)

    def load_model(self, config: Config, folder: Path, device: "torch.device") -> Model:
        return _trainer_module(device).DeepSpeedModel(config, device, folder)

    def export_class(self, config: Config) -> str:
        if config.model.pretrained:
            return source.read_config(config.model.pretrained).model_type
        return families.family_of(config.model)

    def export(self, config: Config, folder: Path, target: Path) -> None:
        if settings_of(config).lora_rank:
            from tileweave_recipes.trainers.huggingface.lora import export_merged

            export_merged(config, loads_text_only(config), folder / EXPORT, target)
            return
        if config.model.pretrained:
            shutil.copytree(folder / EXPORT, target, dirs_exist_ok=True)
            return
        from tileweave_recipes.trainers.deepspeed.export import export_decoder

        export_decoder(config, folder, target)


def _check_lora(config: Config) -> None:
    settings = settings_of(config)
    rank, alpha = settings.lora_rank, settings.lora_alpha
    if not rank and alpha is None and settings.lora_layers is None:
        return
    conflicts = {
        "must be 1 or more for LoRA; or unset framework.lora_alpha and lora_layers": rank < 1,
        f"needs a positive framework.lora_alpha, not {alpha}": (
            alpha is not None and not 0 < alpha < math.inf
        ),
        "adapts a pretrained model; set model.pretrained": not config.model.pretrained,
        "trains only the adapter; unset framework.trainable": settings.trainable is not None,
        "does not work with FP8; unset kernels.fp8": config.kernels.fp8 is not None,
        "does not work with AutoEP; set layout.ep=1 framework.autoep=false, and scale with "
        "layout.dp": uses_autoep(config),
    }
    for reason, applies in conflicts.items():
        if applies:
            raise ValueError(f"framework.lora_rank={rank} {reason}")
    if missing := missing_extra("peft", "lora"):
        raise ValueError(missing)


def _check_offloading(config: Config) -> None:
    if not settings_of(config).offload_experts:
        return
    if not settings_of(config).lora_rank:
        raise ValueError("framework.offload_experts is for frozen experts; set framework.lora_rank")
    if (backend := config.kernels.backend) in ("stock", "triton", "npu"):
        raise ValueError(
            f"framework.offload_experts runs them on the host, which kernels={backend} cannot; "
            "use kernels=auto"
        )


def _held_expert_bytes(config: Config) -> float | None:
    if not keeps_packed(config):
        return None
    if settings_of(config).offload_experts and config.train.device != "cpu":
        return 0
    return _sizes().packed_bytes(config.model.pretrained, config.model.quantize)


def _sizes() -> Any:
    """It imports transformers."""
    return import_module("tileweave_recipes.trainers.huggingface.sizes")


def _trainer_module(device: "torch.device") -> Any:
    # DeepSpeed reads this when it is imported, and otherwise takes any GPU that it finds.
    os.environ["DS_ACCELERATOR"] = device.type
    return import_module("tileweave_recipes.trainers.deepspeed.trainer")
