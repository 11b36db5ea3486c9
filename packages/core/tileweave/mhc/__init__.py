"""The mHC residual boundary."""

from tileweave.mhc.functional import MegaMhcGrad, mega_mhc, mhc_post_mix
from tileweave.mhc.module import MegaMhc

__all__ = ["MegaMhc", "MegaMhcGrad", "mega_mhc", "mhc_post_mix"]
