"""Planned, tile-level kernels for the routed expert FFN and the mHC residual boundary."""

from tileweave.diagnostics.dump import dump
from tileweave.diagnostics.profiler import profile
from tileweave.mhc import MegaMhc, MegaMhcGrad, mega_mhc, mhc_post_mix
from tileweave.moe.delayed import DelayedGrads
from tileweave.moe.functional import Lora, grouped_experts, mega_moe
from tileweave.moe.module import MegaMoe
from tileweave.moe.packed import Packed
from tileweave.transports.session import close
from tileweave_kernels.common.peer_error import PeerError
from tileweave_kernels.common.status import check
from tileweave_kernels.triton.tile_table import use_tile_table
from tileweave_plan.moe import Activation

__all__ = [
    "Activation",
    "DelayedGrads",
    "Lora",
    "MegaMhc",
    "MegaMhcGrad",
    "MegaMoe",
    "Packed",
    "PeerError",
    "check",
    "close",
    "dump",
    "grouped_experts",
    "mega_mhc",
    "mega_moe",
    "mhc_post_mix",
    "profile",
    "use_tile_table",
]
