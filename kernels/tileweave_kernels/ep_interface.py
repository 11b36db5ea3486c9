"""What a backend provides to move rows between ranks.

P ranks, L experts each, E = P·L. `tileweave_plan.moe_ep` describes the rows and the tasks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tileweave_kernels.moe_interface import Experts, WeightGrads
from tileweave_kernels.peer_error import Wait
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe_ep import OneSided

Poll = Callable[[], tuple[int, list[int]]]
"""Returns an event's count, and the ranks that still owe it a signal."""


class Window(NamedTuple):
    """One rank's buffers, which every rank can address. The first three are int32."""

    arrivals: Tensor
    """[P + 2], for a kernel's barrier: each rank's latest turn, this rank's own, and its health."""
    counts: Tensor
    """[2, P, E + 3], for the message that each rank's kernel sends at that barrier."""
    counters: Tensor
    """[events, P + 1]. A rank signals in its own column, so that a wait knows whose signals it
    lacks. Kernels also keep the total, in the last."""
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


class Operands(NamedTuple):
    tokens: Tensor
    """[T, H], contiguous: x in the forward, and the gradient of y in the backward."""
    weights: Tensor
    """[T, K] FP32, contiguous"""
    experts: Experts
    swiglu_limit: float | None


class RankSpec(NamedTuple):
    """What a program is built for."""

    shape: MoeSpec
    num_ranks: int
    num_rows: int
    """The most rows that a rank may receive."""
    transport: OneSided
    rank: int
    device: torch.device


class Link(NamedTuple):
    """What a pass runs over. The buffers may have grown between a forward and its backward."""

    windows: Sequence[Window]
    addresses: Tensor
    """[P] int64, on the windows' device: the bytes from this rank's window to each rank's."""
    timeout: float
    wait: Callable[[Poll, Wait, float], None]
    """Waits on the host. Raises `PeerError` when the time is up or a rank that owes has gone."""


class OneSidedProgram(Protocol):
    """A backend's push or pull plans for one spec. It keeps nothing from call to call."""

    def rows_kept(self, counts: np.ndarray | None) -> int:
        """The height of z."""

    def route(self, link: Link, topk_ids: Tensor, counts: np.ndarray | None) -> Sequence[Tensor]:
        """The tables of both passes. `counts` is [P, E], and vouches for the ids."""

    def forward(
        self, link: Link, inputs: Operands, tables: Sequence[Tensor], z: Tensor | None
    ) -> Tensor:
        """Returns y. Fills `z`, if one is given."""

    def backward(
        self,
        link: Link,
        inputs: Operands,
        tables: Sequence[Tensor],
        x: Tensor,
        z: Tensor,
        weight_grads: WeightGrads | None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of x and of the routing weights."""


class ExchangeKernels(Protocol):
    counts_on_device: bool
    """Whether `route` can do without `counts`, so that the host reads nothing."""

    def program(self, spec: RankSpec) -> OneSidedProgram: ...

    def sum_routes(self, rows: Tensor, route_row: Tensor, weights: Tensor | None) -> Tensor:
        """The arithmetic of the programs' reduce, for rows that came by all-to-all."""


def overflow(rank: int, num_rows: int, capacity: int) -> ValueError:
    return ValueError(
        f"rank {rank} of ep_group would receive {num_rows} rows, over capacity={capacity}; "
        "raise it, or use capacity=None to let the buffers grow"
    )
