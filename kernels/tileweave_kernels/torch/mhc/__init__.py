"""The mHC boundary's steps as plain PyTorch calls."""
