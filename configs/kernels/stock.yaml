# The framework's own layers, from the same weights: the baseline for parity and speed.
backend: stock
