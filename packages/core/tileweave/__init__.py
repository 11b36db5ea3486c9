"""Planned, tile-level kernels for the routed expert FFN and the mHC residual boundary."""
