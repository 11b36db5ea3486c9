"""The measure of error used by tests, benchmarks and self-checks."""

import math

import torch

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
"""The largest `relative_error` against an FP64 reference, by activation dtype."""
FP8_TOLERANCE = {"cpu": 2e-3, "cuda": 2e-2}
"""The same against `fp8_reference`, by device. The error is that of the few values that round to
the other side in a later cast. FP8 tensor cores sum with fewer bits than FP32, so more do there."""


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """‖actual - expected‖ / ‖expected‖. Infinite for NaN, or if a zero reference is missed."""
    expected = expected.detach().to(actual.device, torch.float64)
    distance = (actual.detach().double() - expected).norm().item()
    if distance == 0:
        return 0.0
    scale = expected.norm().item()
    return distance / scale if scale > 0 and math.isfinite(distance) else math.inf
