backend: triton
