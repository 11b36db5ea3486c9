"""Without this file, pytest names these `kernels.tests`, which hides Hugging Face's `kernels`."""
