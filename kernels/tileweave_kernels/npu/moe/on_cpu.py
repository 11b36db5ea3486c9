"""Runs an `ascend910b` MoE plan one task at a time. A write to a peer is a message."""

from collections import defaultdict
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tileweave_kernels.common.host_loop import run_tasks
from tileweave_kernels.npu.moe.matmuls import AscendBuffers
from tileweave_kernels.npu.moe.plans import AscendKernels
from tileweave_kernels.torch.moe.activation import activate, activation_grad, gate_and_up, joined
from tileweave_plan import Op, Task, Tile
from tileweave_plan.sizes import ceil_div


class TileByTile(AscendKernels):
    def run(self, state: AscendBuffers) -> None:
        _Worker(state).run()


class _Worker:
    def __init__(self, state: AscendBuffers) -> None:
        self.state, self.spec = state, state.plan.spec
        self.ops = {op.name: op for op in state.plan.ops}
        self.arrivals = defaultdict[int, list[Any]](list)
        self.departures: list[Any] = []

    def run(self) -> None:
        plan = self.state.plan
        # Each task that writes to a peer has a twin there that writes here.
        for task in plan.tasks:
            if task.peer_signals and task.tile.peer != plan.rank:
                self._expect(task)
        run_tasks(plan, self._run, self.state.expert_counts.device, self._wait)
        for departure in self.departures:
            departure.wait()

    def _wait(self, task: Task, event: int) -> None:
        for arrival in self.arrivals.pop(event, ()):
            arrival.wait()

    def _run(self, task: Task) -> None:
        op = self.ops[task.op]
        if op.writes and op.name not in self.state.skipped:
            getattr(self, f"_{op.unit}")(op, task.tile)

    def _run_of(self, start: int, stop: int, tile: Tile) -> slice:
        first = start + tile.row * self.spec.split
        return slice(min(first, stop), min(first + self.spec.split, stop))

    def _ends(self, op: Op, tile: Tile) -> tuple[Tensor, Tensor]:
        """The rows of a link tile that go to its peer, and those that come from it."""
        segments = self.state.traffic.segments(op.name, range(tile.expert, tile.expert + 1))
        leaving, arriving = (
            self.state.buffers[name][self._run_of(bounds[tile.peer], bounds[tile.peer + 1], tile)]
            for name, bounds in zip(op.reads + op.writes, segments, strict=True)
        )
        return leaving, arriving

    def _tag(self, op: Op, tile: Tile) -> int:
        index = tile.expert * ceil_div(self.spec.num_tokens, self.spec.split) + tile.row
        return 2 * index + (op.name == "combine")

    def _expect(self, task: Task) -> None:
        op, tile = self.ops[task.op], task.tile
        if len(rows := self._ends(op, tile)[1]):
            tag, group = self._tag(op, tile), self.state.group
            arrival = dist.irecv(rows, group=group, tag=tag, group_src=tile.peer)
            self.arrivals[task.peer_signals[0]].append(arrival)

    def _link(self, op: Op, tile: Tile) -> None:
        leaving, arriving = self._ends(op, tile)
        if tile.peer == self.state.plan.rank:
            arriving.copy_(leaving)
        elif len(leaving):
            tag, group = self._tag(op, tile), self.state.group
            self.departures.append(dist.isend(leaving, group=group, tag=tag, group_dst=tile.peer))

    def _cube(self, op: Op, tile: Tile) -> None:
        columns = self.spec.core_columns(op.writes[0], tile.column)
        if op.name in ("w1_grad", "w2_grad"):
            self.state.weight_grad(op, tile.expert, columns)
        else:
            rows = self.state.traffic.rows_of(range(tile.expert, tile.expert + 1))
            for product in self.state.products(op, columns):
                product.run(tile.expert, rows)
        self.state.add_the_rest(op, tile.expert, columns)

    def _vector(self, op: Op, tile: Tile) -> None:
        all_rows = self.state.traffic.rows_of(range(tile.expert, tile.expert + 1))
        rows = self._run_of(all_rows.start, all_rows.stop, tile)
        buffers, activation = self.state.buffers, self.state.shape.activation
        z = gate_and_up(buffers["z"][rows], activation)
        if op.name == "swiglu":
            buffers["a"][rows] = activate(z, activation)
        else:
            buffers["dz"][rows] = joined(
                activation_grad(buffers["da"][rows], z, activation), activation
            )
