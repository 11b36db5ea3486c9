"""Tells transformers that a model's experts are packed, through its quantiser hooks."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tileweave import Packed
from tileweave_transformers import experts
from tileweave_transformers.packed import nf4


@register_quantization_config(experts.NAME)
class PackedConfig(QuantizationConfigMixin):
    """For one load, and never saved. The stacks in `to_quantize` become NF4."""

    def __init__(
        self, value_bytes: Mapping[str, float] | None = None, to_quantize: Collection[str] = ()
    ) -> None:
        self.quant_method = experts.NAME
        self.value_bytes, self.to_quantize = dict(value_bytes or {}), [*to_quantize]


class _ToNf4(ConversionOps):
    def convert(self, input_dict: dict[str, Any], model: Any, **_: Any) -> dict[str, Tensor]:
        stacks = {}
        for name, value in input_dict.items():
            stack = value[0] if isinstance(value, list) else value
            if stack.shape != (wanted := model.get_parameter(name).shape):
                raise ValueError(f"{name} has shape {(*stack.shape,)}, and needs {(*wanted,)}")
            # Codes that run along the inputs are the faster form for few tokens.
            turned = experts.is_transposed(model.get_submodule(name.rpartition(".")[0]))
            stacks[name] = nf4.quantize(stack.mT).mT if turned else nf4.quantize(stack)
        return stacks


@register_quantizer(experts.NAME)
class PackedQuantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = {*map(str, device_map.values())} if isinstance(device_map, dict) else set()
        if "disk" in places or places > {"cpu"}:
            raise ValueError(
                f"device_map spreads the model over {sorted(places)}, and accelerate cannot "
                "offload packed experts; pass one device and offload_experts=True"
            )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.quantization_config.to_quantize

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.quantization_config.value_bytes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> ConversionOps:
        return _ToNf4()

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """The config stays that of the 16-bit model, which is all that can be saved."""
        self.remove_quantization_config(model)
        for weight in model.parameters():
            weight.requires_grad &= not isinstance(weight, Packed)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        if not getattr(model, "_hf_peft_config_loaded", False):  # Then only the adapter is saved.
            _check_no_other_quantiser(model, "saved")
            if name := next(iter(_packed_parameters(model)), None):
                raise ValueError(
                    f"{name} is packed, and save_pretrained writes 16-bit experts. Save the "
                    "adapter alone; or expand them first, with merge_and_unload() if there is a "
                    "LoRA on both matrices, and otherwise with dequantize()"
                )
        return None, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        _check_no_other_quantiser(model, "expanded")
        expand_experts(model)
        return model


def expand_experts(model: Any) -> None:
    for name in _packed_parameters(model):
        trains = model.get_input_embeddings().weight.requires_grad  # Not under an adapter.
        owner, _, weight = name.rpartition(".")
        stack = model.get_parameter(name).dequantize()
        setattr(model.get_submodule(owner), weight, nn.Parameter(stack, trains))


def attach(model: Any) -> None:
    """If the model has packed weights. `Trainer` then asks for an adapter, as on any such model."""
    if _packed_parameters(model):
        model.hf_quantizer, model.is_quantized = PackedQuantizer(PackedConfig()), True


def _packed_parameters(model: nn.Module) -> list[str]:
    return [name for name, weight in model.named_parameters() if isinstance(weight, Packed)]


def _check_no_other_quantiser(model: Any, verb: str) -> None:
    if getattr(model.config, "quantization_config", None):
        raise ValueError(
            f"this model cannot be {verb}: apply has packed its experts, and its other layers are "
            "in transformers' quantised form. Save the adapter alone, or load the model with "
            "tileweave_transformers.from_pretrained"
        )
