"""The values that each setting takes, and the settings that must fit each other."""

import codecs
import math
from collections.abc import Callable

from omegaconf import DictConfig, OmegaConf

from tileweave_recipes.config import Config, DataConfig, SigmoidRouterConfig
from tileweave_recipes.machine.devices import COMMUNICATION

_CHOICES = {
    "model.mhc": ("classic", "shifted", "none"),
    "kernels.transport": ("auto", "collective", "push", "pull"),
    "train.dtype": ("float32", "bfloat16", "float16"),
    "train.device": ("auto", *COMMUNICATION),
    "train.schedule": ("constant", "linear", "cosine"),
}

# A number that is not named here must be positive.
_RANGES: dict[str, tuple[Callable[[float], bool], tuple[str, ...]]] = {
    "zero or more": (
        lambda value: value >= 0,
        (
            "model.num_dense_layers",
            "model.shared_expert_size",
            "model.aux_loss_weight",
            "model.sigmoid_router.bias_rate",
            "model.deepseek_v4.index_loss_weight",
            "model.deepseek_v4.num_hash_layers",
            "model.deepseek_v4.bias_rate",
            "model.deepseek_v4.num_prediction_layers",
            "model.deepseek_v4.prediction_loss_weight",
            "train.lr",
            "train.warmup_steps",
            "train.weight_decay",
            "train.clip_grad_norm",
            "train.validate_every",
            "checkpoint.every",
        ),
    ),
    "at least 0 and below 1": (
        lambda value: 0 <= value < 1,
        ("data.validation_fraction", "train.beta1", "train.beta2"),
    ),
    "at least 0 and below 2^31": (lambda value: 0 <= value < 2**31, ("train.seed",)),
    "even and positive": (
        lambda value: value > 0 and value % 2 == 0,
        ("model.head_dim", "model.latent_attention.rope_dim", "model.deepseek_v4.rope_dim"),
    ),
    "from 0 to 1": (lambda value: 0 <= value <= 1, ("train.min_lr_ratio",)),
}


def check_values(draft: DictConfig) -> None:
    for key, choices in _CHOICES.items():
        if (value := OmegaConf.select(draft, key)) not in choices:
            raise ValueError(f"{key}={value} is not one of {', '.join(choices)}")
    parts = ("model.latent_attention", "model.sigmoid_router", "model.deepseek_v4")
    for group in ("model", *parts, "layout", "kernels", "data", "train", "checkpoint"):
        for name in OmegaConf.select(draft, group) or ():
            key = f"{group}.{name}"
            value = OmegaConf.select(draft, key)
            if value == "" or (OmegaConf.is_list(value) and "" in value):
                raise ValueError(f"{key} has an empty value; give it one, or leave it unset")
            if type(value) in (int, float):
                _check_number(key, value)
    if encoding := draft.data.encoding:
        try:
            codecs.lookup(encoding)
        except LookupError:
            raise ValueError(f"data.encoding={encoding} is not an encoding Python knows") from None


def _check_number(key: str, value: float) -> None:
    named = ((words, rule) for words, (rule, keys) in _RANGES.items() if key in keys)
    words, allowed = next(named, ("positive", lambda value: value > 0))
    if not (math.isfinite(value) and allowed(value)):
        raise ValueError(f"{key}={value} must be finite and {words}")


def check_fit(config: Config) -> None:
    model = config.model
    _check_quantize(config)
    for part, whole in (("top_k", "num_experts"), ("num_dense_layers", "num_layers")):
        if getattr(model, part) > getattr(model, whole):
            raise ValueError(
                f"model.{part}={getattr(model, part)} exceeds model.{whole}={getattr(model, whole)}"
            )
    config.require_divides("layout.ep", "model.num_experts")
    _check_stages(config)
    _check_mix(config.data)
    if model.sigmoid_router:
        _check_groups(config, model.sigmoid_router)
    config.require_divides("layout.tp", "model.num_heads")
    config.require_divides("model.num_kv_heads", "model.num_heads")
    per_round = "layout.ep x layout.dp x train.micro_batch_size"
    config.require_divides(per_round, "train.global_batch_size")


def _check_quantize(config: Config) -> None:
    if (quantize := config.model.quantize) not in (None, "nf4"):
        raise ValueError(f"model.quantize={quantize} is unknown; use nf4, or leave it unset")
    if quantize and not getattr(config.framework, "lora_rank", 0):
        raise ValueError(
            f"model.quantize={quantize} freezes the experts, so it needs a LoRA on them; use "
            "recipe=finetune framework.lora_rank=16"
        )


def _check_stages(config: Config) -> None:
    pp, stages, num_layers = config.layout.pp, config.layout.stages, config.model.num_layers
    if pp > num_layers:
        raise ValueError(f"layout.pp={pp} exceeds model.num_layers={num_layers}")
    if stages is not None and (len(stages) != pp or sum(stages) != num_layers or min(stages) < 1):
        raise ValueError(
            f"layout.stages={stages} must be layout.pp={pp} positive numbers that add up to "
            f"model.num_layers={num_layers}"
        )


def _check_mix(data: DataConfig) -> None:
    entries = data.path if isinstance(data.path, list) else [data.path]
    if not entries or any(isinstance(entry, list | dict) for entry in entries):
        raise ValueError(
            f"data.path={data.path} is not a path or a list of paths; for a mix, write "
            "data.path=[a.txt,b.jsonl] data.weights=[3,1]"
        )
    if (weights := data.weights) is not None and not (
        len(weights) == len(entries) and any(weights) and all(0 <= w < math.inf for w in weights)
    ):
        raise ValueError(
            f"data.weights={weights} must have a number for each of the {len(entries)} path(s) of "
            "data.path: finite, not negative, and not all zero"
        )


def _check_groups(config: Config, router: SigmoidRouterConfig) -> None:
    model, chosen = config.model, router.groups_per_token
    config.require_divides("model.sigmoid_router.num_groups", "model.num_experts")
    least = math.ceil(model.top_k * router.num_groups / model.num_experts)
    most = min(router.num_groups, model.top_k)
    if chosen != router.num_groups and not least <= chosen <= most:
        raise ValueError(
            f"model.sigmoid_router.groups_per_token={chosen} does not suit model.top_k="
            f"{model.top_k} of {model.num_experts} experts in {router.num_groups} group(s); use "
            f"{', '.join(map(str, sorted({*range(least, most + 1), router.num_groups})))}"
        )
