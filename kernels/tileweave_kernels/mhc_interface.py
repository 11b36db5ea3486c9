"""What a backend provides for the mHC boundary."""

from typing import Protocol


class MhcKernels(Protocol):
    """Runs mHC plans."""
