"""Which of the norms after a hyper-connection `mega_mhc` can compute."""

from typing import Any

from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from tileweave_adapters.modules import why_not_plain
from tileweave_adapters.report import warn_once


def is_rms_norm(norm: nn.Module) -> bool:
    """Torch's or Transformer Engine's own class. A subclass may compute something else."""
    kind = type(norm)
    from_engine = kind.__module__.startswith("transformer_engine.") and kind.__name__ == "RMSNorm"
    is_known = kind is nn.RMSNorm or from_engine
    return is_known and norm.weight is not None and norm.eps is not None


def can_fuse(norm: nn.Module) -> bool:
    """Otherwise the norm is called, after the hyper-connection."""
    if type(norm) is IdentityOp:
        return False
    name = "a norm after a hyper-connection"
    if not is_rms_norm(norm):
        warn_once(f"{name} is a {type(norm).__name__}")
        return False
    if reason := why_not_plain(name, norm, type(norm)):
        warn_once(reason)
    return reason is None


def weight_of(norm: Any) -> Tensor:
    ensure_params_ready((norm.weight,))
    return norm.weight.float() + 1 if getattr(norm, "zero_centered_gamma", False) else norm.weight
