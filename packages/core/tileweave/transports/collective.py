"""The collective transport: all-to-alls in chunks, around any backend's one-rank program.

A chunk's rows arrive in order of source, expert and route. To the program each is a token with one
route, and its own stable sort by expert gives the order that every transport shares.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tileweave.moe.call import MoeOptions
from tileweave.moe.ops import program_for
from tileweave.transports.options import GroupOptions
from tileweave.transports.session import Session
from tileweave_kernels import observe
from tileweave_kernels.ep_interface import ExchangeKernels, Operands
from tileweave_kernels.moe_interface import Experts, MoeInputs, MoeProgram, WeightGrads
from tileweave_kernels.peer_error import Wait, name_experts
from tileweave_plan import Direction, Task
from tileweave_plan.moe_chunks import ChunkedMoe, plan_chunked_moe


@dataclass
class CollectiveExchange:
    """One call's forward and backward."""

    options: GroupOptions
    moe_options: MoeOptions
    kernels: ExchangeKernels
    counts: np.ndarray
    """[P, E]"""

    def forward(
        self, session: Session, inputs: Operands, topk_ids: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns y and, if `keep`, what the backward needs."""
        state = _Forward(self, session, inputs, topk_ids, keep)
        state.run_plan()
        return state.y, state.saved

    def backward(
        self,
        session: Session,
        inputs: Operands,
        saved: list[Tensor],
        weight_grads: WeightGrads | None,
    ) -> tuple[Tensor, Tensor]:
        state = _Backward(self, session, inputs, saved, weight_grads)
        state.run_plan()
        return state.dx, state.dweights


def _part_of(experts: Experts, chunk: range) -> Experts:
    part = slice(chunk.start, chunk.stop)
    return Experts(tuple(weight[part] for weight in experts.gate_up), experts.down[part])


class _Pass:
    """This rank's routes travel as rows in order of chunk, owner, expert and route."""

    row_route: Tensor
    route_row: Tensor
    """[T, K]. A slot with no route points at the row of zeros that ends `returned`."""

    def __init__(
        self, call: CollectiveExchange, session: Session, inputs: Operands, direction: Direction
    ) -> None:
        self.call, self.session, self.inputs = call, session, inputs
        spec = ChunkedMoe(len(inputs.experts.down), session.size)
        self.plan, self.chunks = plan_chunked_moe(spec, direction, session.rank), spec.chunks
        self.first_expert = session.rank * spec.num_local_experts
        counts = call.counts.reshape(session.size, session.size, -1)
        self.arriving = [counts[:, session.rank, chunk] for chunk in self.chunks]
        self.num_sent = [counts[session.rank][:, chunk].sum(1).tolist() for chunk in self.chunks]
        self.num_received = [arriving.sum(1).tolist() for arriving in self.arriving]
        bounds = [0, *accumulate(map(sum, self.num_sent))]
        self.rows, self.num_rows = list(map(slice, bounds, bounds[1:])), bounds[-1]
        self.returned = inputs.tokens.new_empty((self.num_rows + 1, inputs.tokens.shape[1]))
        self.returned[-1] = 0
        self.in_flight: defaultdict[int, list[dist.Work]] = defaultdict(list)
        self.staged: dict[int, tuple[Tensor, ...]] = {}

    def run_plan(self) -> None:
        times = observe.run_tasks(self.plan, self.run, self.inputs.tokens.device, self.wait)
        if times is not None:
            observe.report(self.plan, self.plan.tasks, times)

    def run(self, task: Task) -> None:
        with observe.experts_from(self.first_expert + self.chunks[task.tile.row].start):
            getattr(self, task.op)(task, task.tile.row)

    def wait(self, task: Task) -> None:
        experts = range(self.chunks[-1].stop) if task.op == "reduce" else self.chunks[task.tile.row]
        expert = name_experts(self.first_expert + experts.start, len(experts))
        for event in task.waits:
            wait = Wait(self.session.rank, task.op, expert, *self.plan.events[event])
            for work in self.in_flight.pop(event, ()):
                self.session.over_group.finish(
                    work, wait, self.call.options.timeout, self.returned.device
                )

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
        group = self.call.options.group
        work = dist.all_to_all_single(into, rows, incoming, outgoing, group, async_op=True)
        self.in_flight[task.signals[0]].append(work)

    def gather(self, chunk: int) -> Tensor:
        tokens = self.row_route[self.rows[chunk]] // self.route_row.shape[1]
        return self.inputs.tokens.index_select(0, tokens)

    def program(self, chunk: int, x_rows: Tensor) -> tuple[MoeProgram, Experts]:
        experts = _part_of(self.inputs.experts, self.chunks[chunk])
        return program_for(x_rows, 1, experts, self.call.moe_options), experts


class _Forward(_Pass):
    def __init__(
        self, call: CollectiveExchange, session: Session, inputs: Operands, ids: Tensor, keep: bool
    ) -> None:
        super().__init__(call, session, inputs, "forward")
        num_experts = call.counts.shape[1]
        by_owner = np.arange(num_experts).reshape(session.size, -1)
        order = np.concatenate([by_owner[:, chunk].ravel() for chunk in self.chunks])
        places = torch.from_numpy(np.append(order.argsort(), num_experts)).to(ids.device)
        self.row_route = places[ids.view(-1)].argsort(stable=True)
        self.route_row = torch.empty_like(ids, dtype=torch.int64)
        rows = torch.arange(ids.numel(), device=ids.device).clamp_(max=self.num_rows)
        self.route_row.view(-1)[self.row_route] = rows
        self.keep, self.saved = keep, [self.row_route, self.route_row]

    def dispatch(self, task: Task, chunk: int) -> None:
        self.staged[chunk] = (self.send(task, self.gather(chunk)),)

    def experts(self, task: Task, chunk: int) -> None:
        (x_rows,) = self.staged[chunk]
        program, experts = self.program(chunk, x_rows)
        arriving = self.arriving[chunk]
        ids = np.tile(np.arange(arriving.shape[1]), len(arriving)).repeat(arriving.ravel())
        routing = program.route(torch.from_numpy(ids[:, None]).to(x_rows.device, non_blocking=True))
        ones = x_rows.new_ones((len(x_rows), 1), dtype=torch.float32)
        inputs = MoeInputs(x_rows, ones, routing, experts, self.inputs.swiglu_limit)
        z = x_rows.new_empty((len(x_rows), 2 * experts.down.shape[2])) if self.keep else None
        self.staged[chunk] = (program.forward(inputs, z),)
        if z is not None:
            self.saved += [x_rows, routing, z]

    def combine(self, task: Task, chunk: int) -> None:
        self.send_home(task, self.staged.pop(chunk)[0], self.returned)

    def reduce(self, task: Task, chunk: int) -> None:
        weights = self.inputs.weights.masked_fill(self.route_row == self.num_rows, 0)
        self.y = self.call.kernels.sum_routes(self.returned, self.route_row, weights)


class _Backward(_Pass):
    def __init__(
        self,
        call: CollectiveExchange,
        session: Session,
        inputs: Operands,
        saved: list[Tensor],
        weight_grads: WeightGrads | None,
    ) -> None:
        super().__init__(call, session, inputs, "backward")
        self.row_route, self.route_row, *self.saved = saved
        self.weight_grads = weight_grads
        self.returned_dweights = inputs.weights.new_zeros(self.num_rows + 1)

    def dispatch(self, task: Task, chunk: int) -> None:
        weights = self.inputs.weights.view(-1).index_select(0, self.row_route[self.rows[chunk]])
        self.staged[chunk] = self.send(task, self.gather(chunk)), self.send(task, weights)

    def experts(self, task: Task, chunk: int) -> None:
        dy_rows, weights = self.staged[chunk]
        x_rows, routing, z = self.saved[3 * chunk : 3 * chunk + 3]
        program, experts = self.program(chunk, x_rows)
        inputs = MoeInputs(x_rows, weights[:, None], routing, experts, self.inputs.swiglu_limit)
        if grads := self.weight_grads:
            grads = grads._replace(into=_part_of(grads.into, self.chunks[chunk]))
        self.staged[chunk] = program.backward(inputs, z, dy_rows, grads)

    def combine(self, task: Task, chunk: int) -> None:
        dx_rows, dweights = self.staged.pop(chunk)
        self.send_home(task, dx_rows, self.returned)
        self.send_home(task, dweights.view(-1), self.returned_dweights)

    def reduce(self, task: Task, chunk: int) -> None:
        self.dx = self.call.kernels.sum_routes(self.returned, self.route_row, None)
        self.dweights = self.returned_dweights[self.route_row]
