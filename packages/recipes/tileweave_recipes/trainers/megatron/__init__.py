"""Trains with Megatron-Core's models, pipeline schedules and distributed optimizer."""

from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tileweave_recipes.config import Config, FrameworkConfig
from tileweave_recipes.machine.versions import missing_extra
from tileweave_recipes.trainers import Framework, KernelUse, Model, Trainer
from tileweave_recipes.trainers.huggingface import deepseek_v4, families, source
from tileweave_recipes.trainers.megatron import v4_settings
from tileweave_recipes.trainers.megatron.pretrained import extra_settings

if TYPE_CHECKING:
    import torch

PRETRAINED = "pretrained"


@dataclass
class MegatronConfig(FrameworkConfig):
    name: str = "megatron"

    dispatch: str = "auto"  # Whose dispatcher feeds Tileweave's experts: tileweave or megatron.

    # Megatron's own implementations, for kernels=stock. dispatch=megatron uses the first too.
    dispatcher: str = "alltoall"  # Or allgather.
    # None turns these two on for kernels=stock on a GPU, wherever they can run.
    grouped_gemm: bool | None = None  # Transformer Engine's TEGroupedMLP in place of SequentialMLP.
    fused_mhc: bool | None = None  # Megatron's fused mHC kernels.

    fused_attention: bool = False  # Megatron's cuDNN kernels for DeepSeek-V4's attention.


def settings_of(config: Config) -> MegatronConfig:
    assert isinstance(config.framework, MegatronConfig)
    return config.framework


def has_transformer_engine() -> bool:
    return find_spec("transformer_engine") is not None


def uses_grouped_gemm(config: Config) -> bool:
    if (named := settings_of(config).grouped_gemm) is not None:
        return named
    return config.kernels.stock and config.train.device == "cuda" and has_transformer_engine()


def uses_fused_mhc(config: Config) -> bool:
    model = config.model
    if (named := settings_of(config).fused_mhc) is None:
        # Its Triton kernels need a power of two, and lack DeepSeek-V4's form of the norm.
        can_run = model.num_streams.bit_count() == 1 and not model.deepseek_v4
        named = config.kernels.stock and config.train.device == "cuda" and can_run
    return named and model.mhc != "none"


class MegatronFramework(Framework):
    settings = MegatronConfig
    preload = ("tileweave_recipes.trainers.megatron.trainer",)
    pretrained_copy = PRETRAINED
    machine_settings = ("grouped_gemm", "fused_mhc", "fused_attention")

    def unavailable(self) -> str | None:
        return missing_extra("megatron-core", "megatron")

    def describe_pretrained(self, config: Config) -> dict[str, object]:
        name = str(config.model.pretrained)
        if source.read_config(name).model_type == deepseek_v4.MODEL_TYPE:
            return deepseek_v4.read_model(name, config.model.deepseek_v4)
        fields = families.read_model(name, extra_settings(config)) | {"deepseek_v4": None}
        if fields["sigmoid_router"] and config.model.sigmoid_router:
            fields["sigmoid_router"].bias_rate = config.model.sigmoid_router.bias_rate
        return fields

    def check(self, config: Config) -> None:
        settings, model = settings_of(config), config.model
        if settings.dispatcher not in ("alltoall", "allgather"):
            raise ValueError(
                f"framework.dispatcher={settings.dispatcher} is not alltoall or allgather"
            )
        if settings.dispatch not in ("auto", "tileweave", "megatron"):
            raise ValueError(
                f"framework.dispatch={settings.dispatch} is not auto, tileweave or megatron"
            )
        if settings.dispatch == "megatron" and config.kernels.transport != "auto":
            raise ValueError(
                f"kernels.transport={config.kernels.transport} is for Tileweave's dispatch; leave "
                "it or framework.dispatch=megatron out"
            )
        for name in self.machine_settings:
            if getattr(settings, name) and config.train.device != "cuda":
                raise ValueError(f"framework.{name}=true needs train.device=cuda")
        if settings.grouped_gemm and not has_transformer_engine():
            raise ValueError("framework.grouped_gemm=true needs Transformer Engine; install it")
        if model.deepseek_v4:
            v4_settings.check(config, model.deepseek_v4)
            if settings.fused_mhc:
                raise ValueError("framework.fused_mhc=true lacks DeepSeek-V4's mHC; leave it out")
        if settings.fused_attention and not (
            model.deepseek_v4 and config.train.dtype == "bfloat16"
        ):
            raise ValueError(
                "framework.fused_attention=true needs DeepSeek-V4 and train.dtype=bfloat16"
            )
        if config.kernels.stock and model.mhc == "shifted":
            raise ValueError(
                "Megatron's own layers have no model.mhc=shifted; use model.mhc=classic, "
                "kernels=auto or framework=deepspeed"
            )
        names = ("vocab_size", "num_kv_heads", "dense_size", "expert_size", "shared_expert_size")
        config.require_divides("layout.tp", *(f"model.{n}" for n in names), "train.seq_length")

    def packs_conversations(self, config: Config) -> bool:
        return not config.model.deepseek_v4  # Its attention takes no mask.

    def zero_stage(self, config: Config) -> int:
        return 1

    def moves_rows(self, config: Config, crosses_hosts: bool) -> bool:
        dispatch, kernels = settings_of(config).dispatch, config.kernels
        is_open = dispatch == kernels.transport == "auto"
        return kernels.stock or dispatch == "megatron" or (is_open and crosses_hosts)

    def kernel_use(self, config: Config) -> KernelUse:
        is_v4 = config.model.deepseek_v4 is not None
        maths = {"projection_eps": 1e-6, "eps_inside_sqrt": is_v4, "round_mixes": not is_v4}
        use, settings = KernelUse(main_grads=True, mhc_keywords=maths), settings_of(config)
        if settings.dispatch != "megatron":
            return use
        is_grouped = uses_grouped_gemm(config)
        return replace(use, experts="stacked" if is_grouped else "interleaved", sorted_rows=True)

    def build(self, config: Config, device: "torch.device") -> Trainer:
        return _trainer_module(device).MegatronTrainer(config, device)

    def load_model(self, config: Config, folder: Path, device: "torch.device") -> Model:
        return _trainer_module(device).MegatronModel(config, device, folder)

    def export_class(self, config: Config) -> str:
        if config.model.deepseek_v4:
            return deepseek_v4.MODEL_TYPE
        if config.model.pretrained:
            return source.read_config(config.model.pretrained).model_type
        return families.family_of(_as_built(config).model)

    def export(self, config: Config, folder: Path, target: Path) -> None:
        from tileweave_recipes.trainers.megatron import export, v4_weights

        if v4 := config.model.deepseek_v4:
            v4_weights.export(config, v4, folder, target)
        else:
            export.export(_as_built(config), folder, target)


def _as_built(config: Config) -> Config:
    """Megatron's latent attention always has its norms."""
    qk_norm = config.model.qk_norm or config.model.latent_attention is not None
    return replace(config, model=replace(config.model, qk_norm=qk_norm))


def _trainer_module(device: "torch.device") -> Any:
    if device.type == "npu":  # Megatron calls torch.cuda, which this module redirects.
        import_module("torch_npu.contrib.transfer_to_npu")
    return import_module("tileweave_recipes.trainers.megatron.trainer")
