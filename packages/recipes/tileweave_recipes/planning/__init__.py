"""What is worked out before anything runs: plans, memory and the kernels to compile."""
