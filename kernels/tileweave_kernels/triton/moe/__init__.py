"""The MoE kernels. `launch` is the way in, and `tiling` can be imported without Triton."""
