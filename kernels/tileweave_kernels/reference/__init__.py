"""The blocks as plain, differentiable PyTorch in any dtype. Slow, and easy to check by eye."""
