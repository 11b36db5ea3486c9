"""MegaMoe in DeepSpeed's MoE layer and in its AutoEP layers."""

import deepspeed

if deepspeed.__version__.split(".")[:2] != ["0", "20"]:
    raise ImportError(
        f"tileweave_deepspeed supports DeepSpeed 0.20, and {deepspeed.__version__} is installed: "
        "pip install 'deepspeed>=0.20.3,<0.21'"
    )

from tileweave_deepspeed.autoep import replace_autoep
from tileweave_deepspeed.moe import MoE, replace_moe

__all__ = ["MoE", "replace_autoep", "replace_moe"]
