"""Loads a model through transformers, from tensors that are read and packed one at a time."""

import copy
from typing import Any

import torch
from transformers import AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping

from tileweave_transformers.packed import formats, nf4
from tileweave_transformers.packed.checkpoint import Checkpoint
from tileweave_transformers.packed.quantizer import PackedConfig
from tileweave_transformers.packed.stacks import lazy_state, stacks_of

_HUB_KEYWORDS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)
_NOT_PACKED = ("distributed_config", "tp_plan", "tp_size")
_CHECKED = {"output_loading_info": True, "ignore_mismatched_sizes": True}


def load(name: str, quantize: str | None, model_class: Any, keywords: dict[str, Any]) -> Any:
    """Raises ValueError with a reason that reads on from the model's name."""
    hub = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}
    config, rest = _read_config(name, keywords)
    settings = formats.settings_of(config)
    checkpoint = Checkpoint(name, settings, rest.pop("variant", None), **hub)
    if not (settings or quantize or checkpoint.quantised):
        return _whole(model_class, name, **keywords, trust_remote_code=False)
    if not checkpoint.dtypes:
        raise ValueError("it has no model.safetensors, and no index of such shards")
    if checkpoint.find("adapter_config.json"):
        raise ValueError("it also holds an adapter; keep that in a folder of its own")
    if given := [key for key in _NOT_PACKED if keywords.get(key) is not None]:
        raise ValueError(f"{given[0]} cannot shard packed experts; leave it out")

    for owner in (config, config.get_text_config(decoder=True)):
        vars(owner).pop("quantization_config", None)
    with torch.device("meta"):
        build = getattr(model_class, "from_config", None)
        empty = build(config, trust_remote_code=False) if build else _build(model_class, config)
    conversions = get_model_conversion_mapping(empty, rest.get("key_mapping"))
    state, packed = lazy_state(checkpoint, empty, conversions)
    if quantize and packed and settings.get("quant_method", "bitsandbytes") != "bitsandbytes":
        raise ValueError(
            f"its experts are already quantised, by {settings['quant_method']}; leave out "
            f"quantize={quantize!r}"
        )
    to_quantize = stacks_of(empty).keys() - packed if quantize else set()
    sizes = dict.fromkeys(packed | to_quantize, value_bytes({} if quantize else settings))
    if empty.can_generate() and checkpoint.find("generation_config.json"):
        kind = type(empty.generation_config)
        rest.setdefault("generation_config", kind.from_pretrained(name, **hub))
    dtype = keywords.get("dtype") or keywords.get("torch_dtype") or "auto"
    rest["dtype"] = config.dtype or torch.bfloat16 if dtype == "auto" else dtype
    rest |= {"state_dict": state, "quantization_config": PackedConfig(sizes, to_quantize)}
    model = _whole(type(empty), None, **rest | {"config": empty.config})
    model.name_or_path = model.config.name_or_path = name
    # So that the model, once expanded, is saved under the checkpoint's own names.
    model._weight_conversions = [each for each in conversions if each.was_used()]
    return model


def value_bytes(settings: formats.Settings) -> float:
    """Of a packed value with its share of a scale. Without settings, it is in NF4."""
    match settings.get("quant_method"):
        case "fp8" if settings.get("expert_dtype") != "fp4":
            return 1.0
        case "fp8" | "mxfp4":
            return 1 / 2 + 1 / 32
        case "compressed-tensors":
            sizes = [
                group["weights"].get("group_size") for group in settings["config_groups"].values()
            ]
            return 1 / 2 + max(2 / size if (size or 0) > 0 else 0 for size in sizes)
    return 1 / 2 + 4 / nf4.BLOCK


def _read_config(name: str, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the keywords that are not settings of the config."""
    rest = {k: v for k, v in keywords.items() if k not in ("config", "dtype", "torch_dtype")}
    if not isinstance(given := keywords.get("config") or name, str):
        return copy.deepcopy(given), rest
    try:
        config, unused = AutoConfig.from_pretrained(
            given, return_unused_kwargs=True, trust_remote_code=False, **rest
        )
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise ValueError("it needs code of its own, which Tileweave never runs") from None
        raise
    return config, {key: value for key, value in rest.items() if key in unused}


def _build(kind: Any, config: Any) -> Any:
    return kind(config if isinstance(config, kind.config_class) else config.get_text_config())


def _whole(kind: Any, name: str | None, **keywords: Any) -> Any:
    """transformers would fill a missing weight with random values."""
    try:
        model, report = kind.from_pretrained(name, **keywords | _CHECKED)
    except RuntimeError as error:
        if "above report" not in str(error):
            raise
        raise ValueError("weights do not fit its config; transformers lists them above") from error
    for key, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"{key} has shape {(*found,)}, and its config needs {(*wanted,)}")
    if missing := sorted(report["missing_keys"]):
        others = f" and {len(missing) - 1} more" * (len(missing) > 1)
        raise ValueError(f"it has no weights for {missing[0]}{others}")
    return model
