"""What the shifted form adds: carrying `pre` in Megatron's one tensor, and marking checkpoints."""

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from tileweave_megatron import packing

_KEYS = {False: "mapping_proj.weight", True: "shifted_mapping_proj.weight"}


def widen_pipeline_messages(config: TransformerConfig) -> None:
    """Megatron expects n*H values a token, unless its stages tell each other their shapes."""
    if config.pipeline_model_parallel_size > 1:
        config.variable_seq_lengths = True


def unpack(hidden: Tensor, num_streams: int, hidden_size: int) -> tuple[Tensor, Tensor]:
    """The streams and their mix. Those without one open the chain, reading the first stream."""
    width = num_streams * hidden_size
    if hidden.shape[-1] == width:
        pre_mix = hidden.new_zeros(*hidden.shape[:-1], num_streams, dtype=torch.float32)
        pre_mix[..., 0] = 1
        return hidden, pre_mix
    hidden, pre_mix = packing.unpack(hidden, width)
    return hidden.contiguous(), pre_mix


def close(hidden: Tensor, pre_mix: Tensor) -> Tensor:
    """The pre-weighted sum in every stream, since Megatron goes on to average them."""
    streams = hidden.unflatten(-1, (pre_mix.shape[-1], -1))
    total = (streams * pre_mix.float().unsqueeze(-1)).sum(-2).to(hidden.dtype)
    return total.repeat(1, 1, pre_mix.shape[-1])


def mark(module: nn.Module) -> None:
    """Renames the projection, so that no loader, even Megatron's, takes one form for the other."""
    module.shifted_mapping_proj = module.mapping_proj
    del module.mapping_proj


def check_form(state_dict: dict, prefix: str, is_shifted: bool) -> None:
    """Also refuses a lenient load, which would leave the projection at its initial value."""
    if prefix + "bias" in state_dict and prefix + _KEYS[is_shifted] not in state_dict:
        ours, theirs = ("shifted", "classic") if is_shifted else ("classic", "shifted")
        raise ValueError(
            f"this model has {ours} mHC and the checkpoint has {theirs} mHC (it lacks "
            f"{prefix}{_KEYS[is_shifted]}). They are different models: build this one with "
            f"shifted={not is_shifted}"
        )
