"""The collective transport: all-to-alls in chunks of tokens, around any backend's one-rank program.

A row is a token on a rank that holds one or more of its experts. It goes there once with all its
slots, and comes back as one sum. Rows travel in order of chunk, owner and token. To the owner's
program, each route that it gets is a token with one route.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tileweave.moe.signature import Signature
from tileweave.transports.agreement import Disagreement
from tileweave.transports.options import GroupOptions
from tileweave.transports.session import session_for
from tileweave_kernels.common import observe
from tileweave_kernels.common.host_loop import run_tasks
from tileweave_kernels.common.link import overflow
from tileweave_kernels.common.moe import GRADS, STACKS, Tensors
from tileweave_kernels.common.peer_error import Wait, name_experts
from tileweave_kernels.common.routing import bad_expert_id
from tileweave_plan import Direction, Task
from tileweave_plan.moe import CollectiveMoe, plan_collective_moe
from tileweave_plan.sizes import ceil_div


@dataclass
class CollectiveExchange:
    signature: Signature
    options: GroupOptions
    timeout: float
    most_tokens: int

    def __call__(self, direction: Direction, tensors: Tensors, **fields: Any) -> Tensors:
        if direction == "forward":
            shape = self.signature.program(self.most_tokens).spec
            self.spec = CollectiveMoe.of(shape, self.options.group.size())
            slot_row, counts = _find_rows(tensors["ids"], self.spec)
            self._read_counts(counts, tensors["ids"])
            forward = _Forward(self, tensors, slot_row, fields.get("keep", True))
            forward.run_plan()
            return forward.kept
        accumulate, totals = fields["accumulate"], {}
        if not accumulate and self.spec.num_chunks > 1:
            totals = {
                n: torch.zeros_like(t, dtype=torch.float32)
                for n, t in tensors.items()
                if n in GRADS
            }
        _Backward(self, tensors | totals, accumulate or bool(totals)).run_plan()
        for name, total in totals.items():
            tensors[name].copy_(total)
        return {}

    def _read_counts(self, counts: Tensor, ids: Tensor) -> None:
        """The one time that the host waits for the device. All ranks reach the same verdict."""
        spec, capacity = self.spec, self.options.capacity
        session = session_for(self.options.group, ids.device, self.timeout)
        extremes = torch.stack(F.pad(ids.view(-1), (0, 1)).aminmax()).long()
        own = torch.cat([extremes, counts.flatten()])
        everyone = session.over_group.read_all(own, "forward", self.timeout)
        num_experts = spec.num_ranks * spec.shape.num_experts
        for rank, (lowest, highest) in enumerate(everyone[:, :2].tolist()):
            if lowest < -1 or highest >= num_experts:
                error = bad_expert_id(lowest if lowest < -1 else highest, num_experts)
                raise Disagreement(ValueError(f"on rank {rank} of ep_group, {error}"))
        # By source, chunk and owner.
        rows, routes = everyone[:, 2:].reshape(-1, *counts.shape).swapaxes(0, 1)
        received = routes.sum((0, 1))
        if capacity is not None and received.max() > capacity:
            raise Disagreement(overflow(int(received.argmax()), int(received.max()), capacity))
        self.num_sent: list[list[int]] = rows[session.rank].tolist()
        self.num_received: list[list[int]] = rows[..., session.rank].T.tolist()
        self.num_routes: list[int] = routes[..., session.rank].sum(0).tolist()


def _find_rows(ids: Tensor, spec: CollectiveMoe) -> tuple[Tensor, Tensor]:
    """Each slot's row or -1, [T, K]; and the rows and routes by chunk and owner, [2, C, P]."""
    num_ranks, size = spec.num_ranks, max(ceil_div(len(ids), spec.num_chunks), 1)
    owners = ids.long() // spec.shape.num_experts
    unrouted = (owners < 0) | (owners >= num_ranks)
    tokens = torch.arange(len(ids), device=ids.device)[:, None]
    places = (tokens // size * num_ranks + owners).masked_fill_(unrouted, 0) * size + tokens % size
    routes = ids.new_zeros((spec.num_chunks, num_ranks, size), dtype=torch.int32)
    routes.view(-1).scatter_add_(0, places.view(-1), (~unrouted).int().view(-1))
    counts = torch.stack([(routes > 0).sum(2), routes.sum(2)])
    return _numbered(routes > 0).view(-1)[places].masked_fill_(unrouted, -1), counts


def _numbered(marks: Tensor) -> Tensor:
    """Counts the marked entries from 0. The others get -1."""
    return marks.flatten().cumsum(0).view_as(marks) * marks - 1


def _places_of(numbers: Tensor, count: int) -> Tensor:
    """A flat index at which each of 0 to `count` - 1 stands. Unlike `nonzero`, it reads nothing."""
    places = torch.arange(numbers.numel(), device=numbers.device)
    return numbers.new_empty(count + 1).scatter_(0, numbers.flatten() + 1, places)[1:]


class _Chunks:
    slot_row: Tensor
    row_token: Tensor

    def __init__(self, call: CollectiveExchange, tensors: Tensors, direction: Direction) -> None:
        self.call, self.tensors, x = call, tensors, tensors["x"]
        self.stacks = {name: tensor for name, tensor in tensors.items() if name in STACKS}
        self.session = session_for(call.options.group, x.device, call.timeout)
        self.sum_routes = call.signature.backend.moe.sum_routes
        self.plan = plan_collective_moe(call.spec, direction, self.session.rank)
        self.num_experts, self.top_k = call.spec.shape.num_experts, call.spec.shape.top_k
        self.first_expert = self.session.rank * self.num_experts
        bounds = [0, *accumulate(map(sum, call.num_sent))]
        self.rows, self.num_rows = list(map(slice, bounds, bounds[1:])), bounds[-1]
        self.returned = x.new_empty((self.num_rows, x.shape[1]))
        self.in_flight: defaultdict[int, list[dist.Work]] = defaultdict(list)
        self.staged: dict[int, tuple[Tensor, ...]] = {}

    def run_plan(self) -> None:
        device, timed = self.returned.device, bool(observe.observers)
        times = run_tasks(self.plan, self.run, device, self.wait, timed)
        if times is not None:
            observe.report(self.plan, times)

    def run(self, task: Task) -> None:
        getattr(self, task.op)(task, task.tile.row)

    def wait(self, task: Task, event: int) -> None:
        (name, threshold), experts = self.plan.events[event], (self.first_expert, self.num_experts)
        wait = Wait(self.session.rank, task.op, name, threshold, name_experts(*experts))
        for work in self.in_flight.pop(event, ()):
            self.session.over_group.finish(work, wait, self.call.timeout, self.returned.device)

    def send(self, task: Task, by_token: Tensor) -> Tensor:
        """Starts to move a chunk's tokens to their owners. Returns where this rank's will be."""
        chunk = task.tile.row
        incoming, outgoing = self.call.num_received[chunk], self.call.num_sent[chunk]
        rows = by_token.index_select(0, self.row_token[self.rows[chunk]])
        received = rows.new_empty((sum(incoming), rows.shape[1]))
        work = self.session.over_group.all_to_all(received, rows, incoming, outgoing)
        self.in_flight[task.signals[0]].append(work)
        return received

    def send_home(self, task: Task, rows: Tensor, into: Tensor) -> None:
        chunk = task.tile.row
        sizes = (self.call.num_sent[chunk], self.call.num_received[chunk])
        work = self.session.over_group.all_to_all(into[self.rows[chunk]], rows, *sizes)
        self.in_flight[task.signals[0]].append(work)

    def by_route(self, rows: Tensor, route_slot: Tensor) -> Tensor:
        return rows.index_select(0, route_slot // self.top_k)

    def by_row(self, routes: Tensor, slot_route: Tensor, weights: Tensor | None) -> Tensor:
        rows = routes.new_empty((len(slot_route), routes.shape[1]))
        self.sum_routes(routes, slot_route, weights, rows)
        return rows

    def sum_over_ranks(self, out: Tensor) -> None:
        """Each token's rows, once each and in order of rank."""
        rows = self.slot_row.sort(1).values
        repeated = F.pad(rows[:, 1:] == rows[:, :-1], (1, 0))
        self.sum_routes(self.returned, rows.masked_fill_(repeated, -1), None, out)


class _Forward(_Chunks):
    def __init__(
        self, call: CollectiveExchange, tensors: Tensors, slot_row: Tensor, keep: bool
    ) -> None:
        super().__init__(call, tensors, "forward")
        self.slot_row, self.row_token = slot_row, _places_of(slot_row, self.num_rows) // self.top_k
        self.slots = torch.cat([tensors["ids"].int(), tensors["weights"].view(torch.int32)], 1)
        self.keep, self.kept = keep, {"slot_row": self.slot_row, "row_token": self.row_token}

    def dispatch(self, task: Task, chunk: int) -> None:
        self.staged[chunk] = self.send(task, self.slots), self.send(task, self.tensors["x"])

    def experts(self, task: Task, chunk: int) -> None:
        slots, x_rows = self.staged[chunk]
        ids = slots[:, : self.top_k] - self.first_expert
        weights = slots[:, self.top_k :].clone(memory_format=torch.contiguous_format)
        weights = weights.view(torch.float32)
        slot_route = _numbered((ids >= 0) & (ids < self.num_experts))
        route_slot = _places_of(slot_route, self.call.num_routes[chunk])
        ids, x = ids.reshape(-1, 1).index_select(0, route_slot), self.by_route(x_rows, route_slot)
        # The weights come in with the sum, so that a route's result is rounded once.
        ones, y = torch.ones_like(ids, dtype=torch.float32), torch.empty_like(x)
        tensors = self.stacks | {"x": x, "ids": ids, "weights": ones, "y": y}
        kept = self.call.signature.run("forward", tensors, keep=self.keep)
        self.staged[chunk] = (self.by_row(y, slot_route, weights),)
        kept |= {
            "x": x_rows,
            "weights": weights,
            "slot_route": slot_route,
            "route_slot": route_slot,
        }
        self.kept |= {f"{name} of chunk {chunk}": t for name, t in kept.items() if self.keep}

    def combine(self, task: Task, chunk: int) -> None:
        self.send_home(task, self.staged.pop(chunk)[0], self.returned)

    def reduce(self, task: Task, chunk: int) -> None:
        self.sum_over_ranks(self.tensors["y"])


class _Backward(_Chunks):
    def __init__(self, call: CollectiveExchange, tensors: Tensors, accumulate: bool) -> None:
        super().__init__(call, tensors, "backward")
        self.slot_row, self.row_token = tensors["slot_row"], tensors["row_token"]
        self.accumulate = accumulate
        # The last row stays zero, for the slots with no route.
        self.returned_dweights = tensors["weights"].new_zeros((self.num_rows + 1, self.top_k))

    def dispatch(self, task: Task, chunk: int) -> None:
        self.staged[chunk] = (self.send(task, self.tensors["dy"]),)

    def experts(self, task: Task, chunk: int) -> None:
        suffix = f" of chunk {chunk}"
        kept = {n.removesuffix(suffix): t for n, t in self.tensors.items() if n.endswith(suffix)}
        slot_route, route_slot = kept.pop("slot_route"), kept.pop("route_slot")
        x, dy = (self.by_route(rows, route_slot) for rows in (kept["x"], *self.staged[chunk]))
        weights = kept["weights"].view(-1, 1)[route_slot]
        dx, dweights = torch.empty_like(x), torch.empty_like(weights)
        kept |= {"x": x, "weights": weights, "dy": dy, "dx": dx, "dweights": dweights}
        self.call.signature.run("backward", self.stacks | kept, accumulate=self.accumulate)
        by_slot = F.pad(dweights.view(-1), (0, 1))[slot_route]
        self.staged[chunk] = self.by_row(dx, slot_route, None), by_slot

    def combine(self, task: Task, chunk: int) -> None:
        dx_rows, dweights = self.staged.pop(chunk)
        self.send_home(task, dx_rows, self.returned)
        self.send_home(task, dweights, self.returned_dweights)

    def reduce(self, task: Task, chunk: int) -> None:
        self.sum_over_ranks(self.tensors["dx"])
        rows = self.slot_row % (self.num_rows + 1)
        torch.gather(self.returned_dweights, 0, rows, out=self.tensors["dweights"])
