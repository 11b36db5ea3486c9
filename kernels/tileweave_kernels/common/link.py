"""What a backend's plans run over between ranks.

P ranks, L experts each, E = P·L. `tileweave_plan.moe.schedule` describes the rows and the tasks.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tileweave_kernels.common.peer_error import Poll, Wait
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe.graph import layouts
from tileweave_plan.moe.spec import BLOCK_ROWS

_EVENTS_PER_BLOCK = 8


class Place(NamedTuple):
    """A rank's place in its group."""

    rank: int
    num_ranks: int
    num_rows: int
    """The most rows that a rank may receive by push or pull."""
    transport: Any


class Link(NamedTuple):
    """What a pass runs over. The windows may have grown between a forward and its backward."""

    place: Place
    group: Any
    timeout: float
    counts: np.ndarray | None
    """[P, E]: each rank's routes to each expert. They vouch for the ids."""
    num_rows: int = 0
    """The rows that this rank receives, or without `counts` the most that it may."""
    windows: Sequence[dict[str, Tensor]] = ()
    """For push and pull: each rank's `window_fields`, which every rank can address. Beside them are
    "addresses", the int64 bytes from this rank's window to each rank's, and "watchdog", an int32 in
    host memory that kernels can read: 0, or one more than a rank that has gone."""
    wait: Callable[[Poll, Wait, float], None] | None = None
    """Waits on the host. Raises `PeerError` when the time is up or a rank that owes has gone."""
    spare_sms: int = 0
    """Multiprocessors that a kernel which waits for peers leaves to other streams."""
    before_launch: Callable[[], object] | None = None
    """Called once a pass's kernels are compiled and loaded."""


def window_fields(
    spec: MoeSpec, num_ranks: int, pulls: bool, num_tokens: int, num_rows: int
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """A window with room to send `num_tokens` tokens and to receive `num_rows` rows.

    Beside the graph's buffers it holds:

        arrivals          for a kernel's barrier: each rank's latest turn, this rank's, its health
        counts            the message that each rank's kernel sends at that barrier
        counters          a column for each rank's signals, so that a wait knows whose it lacks,
                          and one for the total
        published_routes  the route of each of the source's rows
    """
    num_experts = num_ranks * spec.num_experts
    # Triton pads each expert's rows, on the source and on the owner.
    num_routes = num_tokens * spec.top_k + num_experts * min(BLOCK_ROWS)
    num_blocks = num_rows // min(BLOCK_ROWS) + spec.num_experts
    entries = {
        "tokens": num_tokens if pulls else 1,
        "routes": num_routes,
        "rows": num_rows + spec.num_experts * max(BLOCK_ROWS),
    }
    signals = {
        "arrivals": (num_ranks + 2,),
        "counts": (2, num_ranks, num_experts + 3),
        "counters": (_EVENTS_PER_BLOCK * (num_blocks + 2), num_ranks + 1),
        "published_routes": (num_routes if pulls else 1,),
    }
    return {name: (shape, torch.int32) for name, shape in signals.items()} | {
        name: ((entries[layout.axis], layout.width), getattr(torch, layout.dtype))
        for name, layout in layouts(spec).items()
        if name in ("x_rows", "dy_rows", "row_weights")
        or name.startswith(("returned", "published"))
    }


def overflow(rank: int, num_rows: int, capacity: int) -> ValueError:
    return ValueError(
        f"rank {rank} of ep_group would receive {num_rows} rows, over capacity={capacity}; "
        "raise it, or use capacity=None to let the buffers grow"
    )
