"""Where a layout's ranks lie, and so how tokens reach their experts.

Both frameworks number ranks by tp first, then ep, dp and pp, and hosts take consecutive ranks.
"""

from typing import NamedTuple

from tileweave_recipes.config import Config
from tileweave_recipes.trainers import load_framework

_GPUS_PER_HOST = 8


class Placement(NamedTuple):
    crosses_hosts: bool
    """Whether some expert-parallel group does."""
    transport: str
    """One of Tileweave's, the name of the framework if that moves the rows, or "none"."""


def place(config: Config, ranks_per_host: int | None = None) -> Placement:
    """`ranks_per_host` is as in a hardware file. None means eight GPUs, or all other devices."""
    layout, kernels, device = config.layout, config.kernels, config.train.device
    if ranks_per_host is None:
        ranks_per_host = _GPUS_PER_HOST if device == "cuda" else 0
    crosses = layout.ep > 1 and spans_hosts(layout.tp * layout.ep, layout.num_ranks, ranks_per_host)
    if load_framework(config.framework.name).moves_rows(config, crosses):
        return Placement(crosses, config.framework.name)
    if layout.ep == 1:
        return Placement(False, "none")
    if kernels.transport != "auto":
        return Placement(crosses, kernels.transport)
    pushes = device == "cpu" or (device == "cuda" and kernels.backend in ("auto", "triton"))
    return Placement(crosses, "push" if pushes and not crosses else "collective")


def spans_hosts(size: int, num_ranks: int, ranks_per_host: int) -> bool:
    """Whether a host ends inside one of the blocks of `size` consecutive ranks."""
    return 0 < ranks_per_host < num_ranks and ranks_per_host % size > 0
