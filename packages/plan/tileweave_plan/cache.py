"""How plans are shared between calls whose token counts differ."""

PLANS_KEPT = 128
"""Bound of each planner's cache. Whoever still uses an evicted plan keeps it alive."""

SMALLEST_BUCKET = 16


def token_bucket(num_tokens: int) -> int:
    """The power of two whose plan serves `num_tokens` tokens."""
    return max(SMALLEST_BUCKET, 1 << max(num_tokens - 1, 0).bit_length())
