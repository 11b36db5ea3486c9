"""The keywords that an adapter takes from its caller and hands to `mega_moe`."""

from dataclasses import dataclass, field, fields
from typing import Any

import tileweave


@dataclass(frozen=True)
class MoeKeywords:
    backend: str = "auto"
    transport: str = "auto"
    capacity: int | None = None
    timeout: float | None = None
    fp8: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        """A wrong value fails here rather than in the job's first step."""
        tileweave.MegaMoe(1, 1, num_experts=1, top_k=1, device="meta", **self.for_moe())

    def for_moe(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _NAMES}


_NAMES = tuple(each.name for each in fields(MoeKeywords))
