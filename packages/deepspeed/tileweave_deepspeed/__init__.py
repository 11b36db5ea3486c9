"""MegaMoe in DeepSpeed's MoE layer and in its AutoEP layers."""

import deepspeed

from tileweave_adapters.version import check_version

check_version("DeepSpeed", deepspeed.__version__, "0.20", "deepspeed>=0.20.3,<0.21")

from tileweave_deepspeed.autoep import replace_autoep  # noqa: E402
from tileweave_deepspeed.moe import MoE, replace_moe  # noqa: E402

__all__ = ["MoE", "replace_autoep", "replace_moe"]
