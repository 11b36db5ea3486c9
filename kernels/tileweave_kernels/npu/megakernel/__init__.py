"""What the single-launch kernels of both blocks share on the host. `csrc/` is their C++."""
