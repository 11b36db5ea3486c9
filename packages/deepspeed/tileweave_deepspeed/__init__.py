"""MegaMoe in DeepSpeed's MoE layer and in its AutoEP layers."""

from tileweave_deepspeed.autoep import replace_autoep
from tileweave_deepspeed.moe import MoE, replace_moe

__all__ = ["MoE", "replace_autoep", "replace_moe"]
