"""Runs a push or pull plan as its rank's only worker, over shared host memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tileweave_kernels import observe
from tileweave_kernels.ep_interface import Link, OneSidedProgram, Operands, RankSpec, Window
from tileweave_kernels.fence import fence
from tileweave_kernels.moe_interface import MoeInputs, WeightGrads
from tileweave_kernels.peer_error import Wait, name_experts
from tileweave_kernels.torch.moe_math import padded_count, sum_routes
from tileweave_kernels.torch.moe_passes import BackwardPass, ForwardPass
from tileweave_kernels.torch.moe_routing import build_routing, read_routing
from tileweave_plan import Direction, Task, Tile
from tileweave_plan.moe import cpu_split, plan_moe
from tileweave_plan.moe_ep import ParallelMoe, plan_parallel_moe, remote_events

_MATMULS = frozenset({"up_proj", "down_proj", "act_grad", "gate_grad", "w1_grad", "w2_grad"})
_SIGNALS_ONLY = frozenset({"announce", "release", "finish"})


def _array(tensor: Tensor) -> np.ndarray:
    """The same bits. Segments are small, and NumPy slices them several times faster."""
    return tensor.detach().view(torch.int16 if tensor.itemsize == 2 else torch.int32).numpy()


def _starts(counts: np.ndarray) -> np.ndarray:
    """Where each entry of [rank, a, b] begins, with a rank's entries laid end to end."""
    return counts.reshape(len(counts), -1).cumsum(1).reshape(counts.shape) - counts


def _padded(arriving: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """Adds a last source to [owner, expert, source]: zero rows that spare the matmuls a copy."""
    totals = arriving.sum(2, keepdims=True)
    padded = [padded_count(total, dtype) for total in totals.ravel().tolist()]
    return np.concatenate([arriving, np.reshape(padded, totals.shape) - totals], 2)


class _Arrays(dict[str, list[np.ndarray]]):
    """Each rank's buffer of a name, converted when it is first needed."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows = windows

    def __missing__(self, name: str) -> list[np.ndarray]:
        self[name] = [_array(getattr(window, name)) for window in self._windows]
        return self[name]


class _Pass:
    """The link tasks of one pass. The one-rank pass in `experts` runs the matmuls."""

    experts: ForwardPass | BackwardPass

    def __init__(
        self,
        spec: RankSpec,
        link: Link,
        inputs: MoeInputs,
        counts_table: Tensor,
        direction: Direction,
    ) -> None:
        shape, num_ranks, self.rank = spec.shape, spec.num_ranks, spec.rank
        problem = ParallelMoe(shape, cpu_split(shape), num_ranks, spec.num_rows, spec.transport)
        self.plan = plan_parallel_moe(problem, direction, self.rank)
        self.remote_events = remote_events(self.plan)
        self.owner_plan = plan_moe(*problem.owner, direction)
        self.spec, self.link, self.inputs, self.home = spec, link, inputs, link.windows[self.rank]
        self.arrays = _Arrays(link.windows)
        self.counters = [counters[:, :num_ranks] for counters in self.arrays["counters"]]

        self.routing = read_routing(inputs.routing, len(inputs.x), shape.top_k, None)
        self.row_route, self.row_token = map(_array, self.routing[:2])
        self.x = _array(inputs.x)
        counts = counts_table.numpy().reshape(num_ranks, num_ranks, -1)
        self.lengths = counts.tolist()
        self.source_starts = _starts(counts).tolist()
        arriving = _padded(counts.transpose(1, 2, 0), inputs.x.dtype)
        self.owner_starts = _starts(arriving).tolist()
        self.rows_per_expert = counts[:, self.rank].sum(0).tolist()
        own = arriving[self.rank]
        self.is_padding = np.tile(np.arange(num_ranks + 1) == num_ranks, len(own)).repeat(
            own.ravel()
        )
        self.padding = torch.from_numpy(self.is_padding.nonzero()[0])
        self.home.x_rows.index_fill_(0, self.padding, 0)

        # The rows arrive sorted, so the routing of the experts' side is the identity.
        rows = torch.arange(len(self.is_padding), dtype=torch.int32, device="cpu")
        self.received = inputs._replace(
            x=self.home.x_rows[: len(rows)],
            weights=self.home.row_weights[: len(rows), None],
            routing=torch.cat([rows, rows, torch.from_numpy(own.sum(1, dtype=np.int32))]),
        )
        self.home.returned[self.routing.num_rows] = 0

    def run_plan(self) -> None:
        times = observe.run_tasks(self.plan, self.run, self.inputs.x.device, self.wait)
        # Every signal of this pass has been awaited, and the next pass begins with a barrier.
        self.counters[self.rank][: len(self.plan.events)] = 0
        if times is not None:
            weights = self.inputs.experts, self.experts.weight_grads
            counts = self.rows_per_expert
            observe.report(self.plan, self.plan.tasks, times, counts, self.tensors, *weights)

    def tensors(self) -> dict[str, Tensor]:
        """What the tasks have read and written, by the names in the plan."""
        rows = torch.from_numpy((~self.is_padding).nonzero()[0])
        by_row = self.experts.tensors() | {"x_rows": self.home.x_rows}
        by_token = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        used = {name for op in self.plan.ops for name in (*op.reads, *op.writes)}
        named = {name: by_row[name][rows] for name in used.intersection(by_row)}
        return named | by_token | {"x": self.inputs.x, "weights": self.inputs.weights}

    def run(self, task: Task) -> None:
        if task.op in _MATMULS:
            self.experts.run(task)
        elif task.op not in _SIGNALS_ONLY:
            getattr(self, task.op)(task.tile)
        for event in task.peer_signals:
            fence()
            self.counters[task.tile.peer][event, self.rank] += 1

    def wait(self, task: Task) -> None:
        """A lone worker has already run its local producers, so only peers can be late."""
        for event in task.waits:
            if event in self.remote_events:
                self._wait_for(event, task)

    def _wait_for(self, event: int, task: Task) -> None:
        name, threshold = self.plan.events[event]
        link, share = self.link, threshold // self.plan.num_ranks
        signals = self.counters[self.rank][event]

        if min(signals.tolist()) >= share:
            return fence()

        def poll() -> tuple[int, list[int]]:
            counts = signals.tolist()
            return sum(counts), [rank for rank, count in enumerate(counts) if count < share]

        first, count = self.rank * self.spec.shape.num_experts, self.spec.shape.num_experts
        if task.op in _MATMULS:
            first, count = first + (task.tile.expert if task.op == "w1_grad" else task.tile.row), 1
        wait = Wait(self.rank, task.op, name_experts(first, count), name, threshold)
        link.wait(poll, wait, link.timeout)

    def segment(self, source: int, owner: int, expert: int) -> tuple[slice, slice]:
        """The same rows, as the source and as the owner number them."""
        length = self.lengths[source][owner][expert]
        sent = self.source_starts[source][owner][expert]
        received = self.owner_starts[owner][expert][source]
        return slice(sent, sent + length), slice(received, received + length)

    def send(self, tile: Tile, name: str, values: np.ndarray, into: str) -> None:
        """Gathers one segment of `values`, which has an entry for each token or for each route."""
        by_route, pulls = values.ndim == 1, self.spec.transport == "pull"
        source, owner = (tile.peer, self.rank) if pulls else (self.rank, tile.peer)
        sent, received = self.segment(source, owner, tile.row)
        if sent.start == sent.stop:
            return
        if pulls:
            values = self.arrays[f"published_{name}"][source]
            index = self.arrays["published_routes"][source][sent]
            index = index if by_route else index // self.spec.shape.top_k
        else:
            index = (self.row_route if by_route else self.row_token)[sent]
        # In its default mode, `take` would gather into a copy first.
        values.take(index, 0, self.arrays[into][owner][received], mode="clip")

    def send_home(self, tile: Tile, name: str, results: np.ndarray, into: str) -> None:
        sent, received = self.segment(tile.peer, self.rank, tile.row)
        first = self.owner_starts[self.rank][tile.row][0] if name in self.experts.scratch else 0
        self.arrays[into][tile.peer][sent] = results[received.start - first : received.stop - first]

    def publish(self, tile: Tile) -> None:
        self.home.published_x[: len(self.inputs.x)] = self.inputs.x
        self.home.published_routes[: self.routing.num_rows] = self.routing.row_route


class _Forward(_Pass):
    def __init__(
        self, spec: RankSpec, link: Link, inputs: MoeInputs, counts: Tensor, z: Tensor | None
    ) -> None:
        super().__init__(spec, link, inputs, counts, "forward")
        self.experts = ForwardPass(self.owner_plan, self.received, z, self.plan)
        self.experts.buffers["x_rows"] = self.home.x_rows
        self.y_rows = _array(self.experts.buffers["y_rows"])

    def dispatch(self, tile: Tile) -> None:
        self.send(tile, "x", self.x, "x_rows")

    def combine(self, tile: Tile) -> None:
        self.send_home(tile, "y_rows", self.y_rows, "returned")

    def reduce(self, tile: Tile) -> None:
        route_row = self.routing.route_row
        weights = self.inputs.weights.masked_fill(route_row == self.routing.num_rows, 0)
        self.y = sum_routes(self.home.returned, route_row, weights)


class _Backward(_Pass):
    experts: BackwardPass

    def __init__(
        self,
        spec: RankSpec,
        link: Link,
        inputs: MoeInputs,
        counts: Tensor,
        z: Tensor,
        dy: Tensor,
        weight_grads: WeightGrads | None,
    ) -> None:
        super().__init__(spec, link, inputs, counts, "backward")
        dy_rows = self.home.dy_rows[: len(self.received.x)]
        self.experts = BackwardPass(
            self.owner_plan, self.received, z, dy_rows, weight_grads, self.plan
        )
        self.experts.buffers |= {"dy_rows": dy_rows, "x_rows_again": self.home.x_rows}
        self.experts.row_weights = self.received.weights
        self.home.returned_dweights[self.routing.num_rows] = 0
        self.home.dy_rows.index_fill_(0, self.padding, 0)
        self.home.row_weights.index_fill_(0, self.padding, 0)
        self.dy, self.gradients, self.weights = dy, _array(dy), _array(inputs.weights.view(-1))
        self.dx_rows = _array(self.experts.buffers["dx_rows"])
        (self.dweight_rows,) = _array(self.experts.dweight_parts).T

    def publish(self, tile: Tile) -> None:
        super().publish(tile)
        self.home.published_dy[: len(self.dy)] = self.dy
        self.home.published_weights[: self.inputs.weights.numel()] = self.inputs.weights.view(-1)

    def dispatch(self, tile: Tile) -> None:
        self.send(tile, "dy", self.gradients, "dy_rows")
        self.send(tile, "weights", self.weights, "row_weights")

    def redispatch(self, tile: Tile) -> None:
        self.send(tile, "x", self.x, "x_rows")

    def combine(self, tile: Tile) -> None:
        self.send_home(tile, "dx_rows", self.dx_rows, "returned")
        self.send_home(tile, "dweight_parts", self.dweight_rows, "returned_dweights")

    def reduce(self, tile: Tile) -> None:
        self.dx = sum_routes(self.home.returned, self.routing.route_row, None)
        self.dweights = self.home.returned_dweights[self.routing.route_row]


@dataclass(frozen=True)
class TorchOneSidedProgram:
    spec: RankSpec

    def rows_kept(self, counts: np.ndarray | None) -> int:
        assert counts is not None
        arriving = counts.reshape(len(counts), len(counts), -1).transpose(1, 2, 0)
        return int(_padded(arriving[[self.spec.rank]], getattr(torch, self.spec.shape.dtype)).sum())

    def route(self, link: Link, topk_ids: Tensor, counts: np.ndarray | None) -> Sequence[Tensor]:
        assert counts is not None
        return build_routing(topk_ids, counts.shape[1]), torch.from_numpy(counts.astype(np.int32))

    def forward(
        self, link: Link, inputs: Operands, tables: Sequence[Tensor], z: Tensor | None
    ) -> Tensor:
        (x, weights, experts, limit), (routing, counts) = inputs, tables
        state = _Forward(self.spec, link, MoeInputs(x, weights, routing, experts, limit), counts, z)
        state.run_plan()
        return state.y

    def backward(
        self,
        link: Link,
        inputs: Operands,
        tables: Sequence[Tensor],
        x: Tensor,
        z: Tensor,
        weight_grads: WeightGrads | None,
    ) -> tuple[Tensor, Tensor]:
        (dy, weights, experts, limit), (routing, counts) = inputs, tables
        as_in_forward = MoeInputs(x, weights, routing, experts, limit)
        state = _Backward(self.spec, link, as_in_forward, counts, z, dy, weight_grads)
        state.run_plan()
        return state.dx, state.dweights


class TorchExchange:
    counts_on_device = False

    def program(self, spec: RankSpec) -> OneSidedProgram:
        return TorchOneSidedProgram(spec)

    def sum_routes(self, rows: Tensor, route_row: Tensor, weights: Tensor | None) -> Tensor:
        return sum_routes(rows, route_row, weights)
