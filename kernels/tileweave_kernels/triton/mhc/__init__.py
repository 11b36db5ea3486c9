"""The mHC boundary as Triton kernels, one for each op of an `sm90` plan."""
