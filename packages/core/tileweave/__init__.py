"""Planned, tile-level kernels for the routed expert FFN and the mHC residual boundary."""

from tileweave.mhc import MegaMhc, MegaMhcGrad, mega_mhc, mhc_post_mix
from tileweave.moe.functional import mega_moe
from tileweave.moe.module import MegaMoe
from tileweave_kernels.status import check

__all__ = ["MegaMhc", "MegaMhcGrad", "MegaMoe", "check", "mega_mhc", "mega_moe", "mhc_post_mix"]
