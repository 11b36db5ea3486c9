"""How close a result must be to its FP64 reference."""

import torch

from tileweave_kernels.reference.accuracy import FP8_TOLERANCE, TOLERANCE, relative_error

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKENDS = ["torch", "triton", *["native"] * (DEVICE.type == "cpu")]
"""Those that run on `DEVICE`."""
"""Where Triton kernels run in tests: the GPU, or the CPU under the interpreter."""


def assert_matches(actual, expected, dtype=torch.float32, name="result", fp8=None):
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
    error = relative_error(actual, expected)
    limit = FP8_TOLERANCE[actual.device.type] if fp8 else TOLERANCE[dtype]
    assert error < limit, f"{name}: relative error {error:.3g} in {dtype}"
