"""The tile functions of blockwise FP8 experts, which the same workers and launches run."""
