"""What Megatron's experts compute between their two matmuls."""

import torch.nn.functional as F
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.experts import SequentialMLP

from tileweave import Activation
from tileweave_plan.moe.activation import GATED

_QUICK = (fused_bias_geglu.quick_gelu, activations.quick_gelu)
FUNCTIONS = {
    F.silu: "silu",
    F.gelu: "gelu",
    F.relu: "relu",
    activations.squared_relu: "relu2",
    activations.fast_gelu: "gelu_tanh",
    activations.unfused_fast_gelu: "gelu_tanh",
    **dict.fromkeys(_QUICK, "silu"),
}
"""By identity, as Megatron tells them apart. Running one would start its compiler."""
_WITH_GATE = {function: name for name, function in GATED.items()}


def activation_of(config: TransformerConfig) -> Activation:
    function, gated = FUNCTIONS[config.activation_func], config.gated_linear_unit
    if config.use_te_activation_func:  # Its GELU is the tanh form, and it takes no constants.
        function = "gelu_tanh" if function == "gelu" else function
        return Activation(_WITH_GATE[function] if gated else function)
    alpha = 1.702 if config.activation_func in _QUICK else 1
    if not gated:
        return Activation(function, alpha=alpha, gate_cap=config.activation_func_tanh_clamp_scale)
    return Activation(
        _WITH_GATE[function],
        limit=config.activation_func_clamp_value,
        alpha=alpha,
        offset=config.glu_linear_offset,
        gate_cap=config.activation_func_tanh_clamp_scale,
        up_cap=config.activation_func_tanh_clamp_scale_linear,
    )


def clamps_before_bias(config: TransformerConfig, experts: type) -> bool:
    """Megatron's fused quick_gelu does in SequentialMLP. The kernels clamp after the bias."""
    return (
        experts is SequentialMLP
        and config.bias_activation_fusion
        and config.add_bias_linear
        and config.activation_func in _QUICK
        and config.activation_func_clamp_value is not None
    )
