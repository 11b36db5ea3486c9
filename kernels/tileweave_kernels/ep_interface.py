"""What a backend provides to move rows through symmetric memory.

P ranks, L experts each, E = P·L. `tileweave_plan.moe_ep` describes the rows and the tasks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from tileweave_kernels.moe_interface import MoeInputs, WeightGrads
from tileweave_kernels.peer_error import Wait
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe_ep import OneSided

Poll = Callable[[], tuple[int, list[int]]]
"""Returns an event's count, and the ranks that still owe it a signal."""


class Window(NamedTuple):
    """One rank's buffers, which every rank can address. The first three are int32."""

    arrivals: Tensor
    """[P + 1]: how many barriers each rank has reached. A kernel's barrier uses it."""
    counts: Tensor
    """[P, E + 2]: each rank's rows per expert, then whether it has a bad id, and which."""
    counters: Tensor
    """[events, P]. A rank signals in its own column, so a wait knows whose signals it lacks."""
    x_rows: Tensor
    dy_rows: Tensor
    row_weights: Tensor
    returned: Tensor
    returned_dweights: Tensor
    published_x: Tensor
    published_dy: Tensor
    published_weights: Tensor
    """[routes]"""
    published_routes: Tensor
    """[routes] int32: the route of each of the source's rows."""


class Link(NamedTuple):
    """What one call's passes run over."""

    shape: MoeSpec
    num_rows: int
    """The most rows that a rank may receive in this call."""
    transport: OneSided
    rank: int
    windows: Sequence[Window]
    addresses: Tensor
    """[P] int64, on the windows' device: the bytes from this rank's window to each rank's."""
    timeout: float
    wait: Callable[[Poll, Wait, float], None]
    """Waits on the host. Raises `PeerError` when the time is up or a rank that owes has gone."""


class OneSidedKernels(Protocol):
    counts_on_device: bool
    """Whether `route` can do without `counts`, so that the host reads nothing."""

    def route(self, link: Link, topk_ids: Tensor, counts: np.ndarray | None) -> Tensor:
        """The routing table of both passes. `counts` is [P, E], and the ids behind it are valid."""

    def forward(self, link: Link, inputs: MoeInputs, z: Tensor | None) -> Tensor: ...

    def backward(
        self, link: Link, inputs: MoeInputs, z: Tensor, dy: Tensor, weight_grads: WeightGrads | None
    ) -> tuple[Tensor, Tensor]: ...


def overflow(rank: int, num_rows: int, capacity: int) -> ValueError:
    return ValueError(
        f"rank {rank} of ep_group would receive {num_rows} rows, over capacity={capacity}; "
        "raise it, or use capacity=None to let the buffers grow"
    )
