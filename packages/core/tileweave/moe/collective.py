"""The collective transport: all-to-alls in chunks, around any backend's one-rank program.

A chunk's rows arrive in order of source, expert and route. To the program each is a token with one
route, and its own stable sort by expert gives the order that every transport shares.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tileweave.backends import load_backend, reaches_peers, select_backend
from tileweave.moe.run import ONE_RANK, Exchange, Operands
from tileweave.transports.session import session_for
from tileweave_kernels import observe
from tileweave_kernels.host_loop import run_tasks
from tileweave_kernels.moe_interface import Experts, WeightGrads
from tileweave_kernels.moe_program import LinkedKernels
from tileweave_kernels.peer_error import Wait, name_experts
from tileweave_plan import Direction, Task
from tileweave_plan.moe.chunks import ChunkedMoe, CollectiveMoe, plan_collective_moe


@dataclass
class CollectiveExchange(Exchange):
    group: dist.ProcessGroup
    timeout: float
    counts: np.ndarray
    """[P, E]"""

    def forward(
        self, operands: Operands, topk_ids: Tensor, keep: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        state = _Forward(self, operands, topk_ids, keep)
        state.run_plan()
        return state.y, state.saved

    def backward(
        self, operands: Operands, saved: Sequence[Tensor], dy: Tensor, grads: WeightGrads | None
    ) -> tuple[Tensor, Tensor]:
        state = _Backward(self, operands._replace(x=dy), saved, grads)
        state.run_plan()
        return state.dx, state.dweights


def _part_of(experts: Experts, chunk: range) -> Experts:
    part = slice(chunk.start, chunk.stop)
    return Experts(tuple(weight[part] for weight in experts.gate_up), experts.down[part])


class _Chunks:
    """This rank's routes travel as rows in order of chunk, owner, expert and route."""

    row_route: Tensor
    route_row: Tensor
    """[T, K]. -1 for a slot with no route."""

    def __init__(self, call: CollectiveExchange, inputs: Operands, direction: Direction) -> None:
        self.call, self.inputs, device = call, inputs, inputs.x.device
        self.session = session = session_for(call.group, device, call.timeout)
        backend = select_backend(inputs.options.backend, device)
        summing = backend if reaches_peers(backend.name, device) else load_backend("torch")
        self.sum_routes = cast(LinkedKernels, summing.moe).sum_routes
        spec = ChunkedMoe(len(inputs.experts.down), session.size)
        chunked = CollectiveMoe(inputs.spec(1), session.size, spec.num_chunks)
        self.plan, self.chunks = plan_collective_moe(chunked, direction, session.rank), spec.chunks
        self.first_expert = session.rank * spec.num_local_experts
        counts = call.counts.reshape(session.size, session.size, -1)
        self.arriving = [counts[:, session.rank, chunk] for chunk in self.chunks]
        self.num_sent = [counts[session.rank][:, chunk].sum(1).tolist() for chunk in self.chunks]
        self.num_received = [arriving.sum(1).tolist() for arriving in self.arriving]
        bounds = [0, *accumulate(map(sum, self.num_sent))]
        self.rows, self.num_rows = list(map(slice, bounds, bounds[1:])), bounds[-1]
        self.returned = inputs.x.new_empty((self.num_rows, inputs.x.shape[1]))
        self.in_flight: defaultdict[int, list[dist.Work]] = defaultdict(list)
        self.staged: dict[int, tuple[Tensor, ...]] = {}

    def run_plan(self) -> None:
        device, timed = self.inputs.x.device, bool(observe.observers)
        times = run_tasks(self.plan, self.run, device, self.wait, timed)
        if times is not None:
            observe.report(self.plan, times)

    def run(self, task: Task) -> None:
        with observe.experts_from(self.first_expert + self.chunks[task.tile.row].start):
            getattr(self, task.op)(task, task.tile.row)

    def wait(self, task: Task, event: int) -> None:
        experts = range(self.chunks[-1].stop) if task.op == "reduce" else self.chunks[task.tile.row]
        expert = name_experts(self.first_expert + experts.start, len(experts))
        wait = Wait(self.session.rank, task.op, *self.plan.events[event], expert)
        for work in self.in_flight.pop(event, ()):
            self.session.over_group.finish(work, wait, self.call.timeout, self.returned.device)

    def send(self, task: Task, rows: Tensor) -> Tensor:
        """Starts to move a chunk's rows to their owners. Returns where this rank's will be."""
        chunk = task.tile.row
        received = rows.new_empty((sum(self.num_received[chunk]), *rows.shape[1:]))
        self._start(task, received, rows, self.num_received[chunk], self.num_sent[chunk])
        return received

    def send_home(self, task: Task, rows: Tensor, into: Tensor) -> None:
        chunk = task.tile.row
        home = into[self.rows[chunk]]
        self._start(task, home, rows, self.num_sent[chunk], self.num_received[chunk])

    def _start(
        self, task: Task, into: Tensor, rows: Tensor, incoming: list[int], outgoing: list[int]
    ) -> None:
        group = self.call.group
        work = dist.all_to_all_single(into, rows, incoming, outgoing, group, async_op=True)
        self.in_flight[task.signals[0]].append(work)

    def gather(self, chunk: int) -> Tensor:
        tokens = self.row_route[self.rows[chunk]] // self.route_row.shape[1]
        return self.inputs.x.index_select(0, tokens)

    def operands(self, chunk: int, x_rows: Tensor, weights: Tensor) -> Operands:
        experts = _part_of(self.inputs.experts, self.chunks[chunk])
        return Operands(x_rows, weights, experts, self.inputs.options)


class _Forward(_Chunks):
    def __init__(self, call: CollectiveExchange, inputs: Operands, ids: Tensor, keep: bool) -> None:
        super().__init__(call, inputs, "forward")
        num_experts = call.counts.shape[1]
        by_owner = np.arange(num_experts).reshape(self.session.size, -1)
        order = np.concatenate([by_owner[:, chunk].ravel() for chunk in self.chunks])
        places = torch.from_numpy(np.append(order.argsort(), num_experts)).to(ids.device)
        self.row_route = places[ids.view(-1)].argsort(stable=True)
        self.route_row = self.row_route.argsort().view_as(ids).masked_fill(ids < 0, -1)
        self.keep, self.saved = keep, [self.row_route, self.route_row]

    def dispatch(self, task: Task, chunk: int) -> None:
        self.staged[chunk] = (self.send(task, self.gather(chunk)),)

    def experts(self, task: Task, chunk: int) -> None:
        (x_rows,) = self.staged[chunk]
        arriving = self.arriving[chunk]
        experts = np.tile(np.arange(arriving.shape[1]), len(arriving)).repeat(arriving.ravel())
        ids = torch.from_numpy(experts[:, None]).to(x_rows.device, non_blocking=True)
        operands = self.operands(chunk, x_rows, torch.ones_like(ids, dtype=torch.float32))
        y_rows, saved = ONE_RANK.forward(operands, ids, self.keep)
        self.staged[chunk] = (y_rows,)
        self.saved += [x_rows, *saved] if self.keep else []

    def combine(self, task: Task, chunk: int) -> None:
        self.send_home(task, self.staged.pop(chunk)[0], self.returned)

    def reduce(self, task: Task, chunk: int) -> None:
        self.y = self.sum_routes(self.returned, self.route_row, self.inputs.weights)


class _Backward(_Chunks):
    def __init__(
        self,
        call: CollectiveExchange,
        inputs: Operands,
        saved: Sequence[Tensor],
        weight_grads: WeightGrads | None,
    ) -> None:
        super().__init__(call, inputs, "backward")
        self.row_route, self.route_row, *self.saved = saved
        self.weight_grads = weight_grads
        self.returned_dweights = inputs.weights.new_zeros(self.num_rows + 1)

    def dispatch(self, task: Task, chunk: int) -> None:
        weights = self.inputs.weights.view(-1).index_select(0, self.row_route[self.rows[chunk]])
        self.staged[chunk] = self.send(task, self.gather(chunk)), self.send(task, weights)

    def experts(self, task: Task, chunk: int) -> None:
        dy_rows, weights = self.staged[chunk]
        x_rows, *saved = self.saved[3 * chunk : 3 * chunk + 3]
        if grads := self.weight_grads:
            grads = grads._replace(into=_part_of(grads.into, self.chunks[chunk]))
        operands = self.operands(chunk, x_rows, weights[:, None])
        self.staged[chunk] = ONE_RANK.backward(operands, saved, dy_rows, grads)

    def combine(self, task: Task, chunk: int) -> None:
        dx_rows, dweights = self.staged.pop(chunk)
        self.send_home(task, dx_rows, self.returned)
        self.send_home(task, dweights.view(-1), self.returned_dweights)

    def reduce(self, task: Task, chunk: int) -> None:
        self.dx = self.sum_routes(self.returned, self.route_row, None)
        self.dweights = self.returned_dweights[self.route_row]
