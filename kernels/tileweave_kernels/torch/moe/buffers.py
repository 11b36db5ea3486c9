"""A pass's buffers, and the rows that the routing gives each block."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tileweave_kernels.common.link import Link
from tileweave_kernels.common.moe import SCALES_OF, parts_of
from tileweave_kernels.common.packed import expand
from tileweave_plan import Op, Plan, Tile
from tileweave_plan.moe.graph import AXES, layouts

type TaskFunction = Callable[[MoeBuffers, Op, Tile], None]


class MoeBuffers:
    def __init__(
        self,
        plan: Plan[Any],
        buffers: dict[str, Tensor],
        rows_per_expert: list[int],
        accumulate: bool,
        link: Link | None,
    ) -> None:
        self.plan, self.buffers, self.accumulate, self.link = plan, buffers, accumulate, link
        self.shape, self.split = plan.spec.shape, plan.spec.split
        self.ops = {op.name: op for op in plan.ops}
        self.layouts = layouts(self.shape)
        num_routes, routing = buffers["weights"].numel(), buffers["routing"]
        self.row_route = routing[:num_routes]
        self.route_row = routing[num_routes : 2 * num_routes].view(-1, self.shape.top_k)
        bounds = [*itertools.accumulate(rows_per_expert, initial=0)]
        self.expert_rows = [slice(*pair) for pair in itertools.pairwise(bounds)]
        self._blocks = [*enumerate(self.expert_rows)]
        if height := self.split.block_rows:
            self._blocks = [
                (expert, slice(start, min(start + height, rows.stop)))
                for expert, rows in self._blocks
                for start in range(rows.start, rows.stop, height)
            ]
        if plan.direction == "forward" and "z" in buffers:
            buffers["z"][bounds[-1] :] = 0

    def block(self, index: int) -> tuple[int, slice]:
        """Its expert and its rows."""
        return self._blocks[index] if index < len(self._blocks) else (0, slice(0, 0))

    def matrices(self, name: str, expert: int) -> list[Tensor]:
        """An expert's matrix, or both of a (gate, up) pair."""
        matrices = [stack[expert] for stack in parts_of(self.buffers, name)]
        if packing := dict(zip(("w1", "w2"), self.shape.packings, strict=True)).get(name):
            pairs = zip(matrices, parts_of(self.buffers, SCALES_OF[name]), strict=True)
            return [expand(m, s[expert], packing, self.buffers["x"].dtype) for m, s in pairs]
        return matrices

    def read(self, name: str, rows: slice) -> Tensor:
        """A copy of some rows, gathered if the buffer is by token.

        An FP32 BLAS picks its order of summation by its operands' alignment, and a copy's does not
        depend on where its rows lay.
        """
        if AXES[name] == "rows":
            return self.buffers[name][rows].clone()
        return gather(self.buffers[name], name, self.row_route[rows], self.shape.top_k)


def gather(values: Tensor, name: str, routes: Tensor, top_k: int) -> Tensor:
    """What a buffer by token holds for each of `routes`."""
    if name.endswith("weights"):
        return values.view(-1, 1).index_select(0, routes)
    return values.index_select(0, routes // top_k)


def part(index: int, size: int) -> slice:
    return slice(index * size, (index + 1) * size)
