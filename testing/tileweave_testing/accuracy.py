"""How close a result must be to its FP64 reference."""

import torch

from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKENDS = ["torch", "triton", *["native"] * (DEVICE.type == "cpu")]
"""Those that run on `DEVICE`."""
"""Where Triton kernels run in tests: the GPU, or the CPU under the interpreter."""


def assert_matches(actual, expected, dtype=torch.float32, name="result"):
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
    error = relative_error(actual, expected)
    assert error < TOLERANCE[dtype], f"{name}: relative error {error:.3g} in {dtype}"
