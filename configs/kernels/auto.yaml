# Triton on a CUDA device, the npu backend on Ascend, and torch elsewhere.
backend: auto
