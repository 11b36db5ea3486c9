# Triton on a CUDA device, native on a CPU, npu on Ascend, and torch elsewhere.
backend: auto
