"""Planned, tile-level kernels for the routed expert FFN and the mHC residual boundary."""

from tileweave.mhc import MegaMhc, MegaMhcGrad, mega_mhc, mhc_post_mix

__all__ = ["MegaMhc", "MegaMhcGrad", "mega_mhc", "mhc_post_mix"]
