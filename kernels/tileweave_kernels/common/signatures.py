"""The cache of the signatures that both blocks have checked and bound."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from tileweave_plan.cache import PLANS_KEPT

_ALIKE_KEPT = 32


@lru_cache(PLANS_KEPT)
def signatures_for(keywords: Hashable) -> list[Any]:
    """Those that differ only in their tensors, the newest first. Threads may share the list."""
    return []


def remember[T](known: list[T], signature: T) -> T:
    known[:] = [signature, *known[: _ALIKE_KEPT - 1]]
    return signature


def forget_signatures() -> None:
    """Makes later calls bind again. Backwards that are still due keep their forwards' plans."""
    signatures_for.cache_clear()
