"""Predicts how long a pass takes.

A task holds its worker until the slowest of three things ends: its arithmetic at one core's rate,
its bytes through the rank's memory, and its bytes over the link. Memory, and each direction of a
rank's link, serve requests first come, first served. A read is free while its operand is cached.
Ranks on different hosts use the network in place of the link.

A task of the whole device is several launches, so its arithmetic, its memory traffic and its
all-to-all follow each other, and the next task starts while the all-to-all is under way.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from typing import Any, NamedTuple

from tileweave_plan.footprints import Work
from tileweave_plan.geometry import geometry_of
from tileweave_plan.hardware import Hardware
from tileweave_plan.model import Plan, Plans, Queue, Task, as_group
from tileweave_plan.trace import Span


class Prediction(NamedTuple):
    seconds: float
    busy: dict[str, float]
    """For each queue, the seconds that its average worker spends in tasks."""
    exposed_seconds: float
    """How long the average rank has a transfer under way and computes nothing."""
    memory_bytes: float
    """What the average rank moves through its memory."""
    spans: list[Span]

    @property
    def utilisation(self) -> dict[str, float]:
        return {queue: busy / self.seconds if busy else 0 for queue, busy in self.busy.items()}


def simulate(
    plans: Plans, hardware: Hardware, traced: Collection[int] = (), shares: Sequence[float] = ()
) -> Prediction:
    """One launch of the plans of all ranks. Spans are kept for the `traced` ranks.

    A lone plan stands for its whole group. That is exact if every rank does the same with its peers
    counted from itself, as under peer rotation, and it costs one rank's tasks.

    Tokens are routed evenly, or to each rank's experts in proportion to `shares`.
    """
    simulation = _Simulation(_one_or_all(plans), hardware, traced)
    if shares:
        simulation.geometry.route(shares)
    return simulation.run()


def simulate_op_by_op(plans: Plans, hardware: Hardware) -> Prediction:
    """The same tasks with one launch for each op, and all ranks in step."""
    plans = _one_or_all(plans)
    ops = [op.name for op in plans[0].ops if op.writes]
    parts = [simulate([_only(plan, op) for plan in plans], hardware) for op in ops]
    return Prediction(
        sum(part.seconds for part in parts),
        {queue.name: sum(part.busy[queue.name] for part in parts) for queue in plans[0].queues},
        sum(part.exposed_seconds for part in parts),
        sum(part.memory_bytes for part in parts),
        [],
    )


def _one_or_all(plans: Plans) -> Sequence[Plan[Any]]:
    plans = as_group(plans)
    ranks = [plan.rank for plan in plans]
    if len(plans) > 1 and ranks != list(range(plans[0].num_ranks)):
        raise ValueError(f"plans has ranks {ranks}; pass one plan, or every rank's in order")
    return plans


def _only(plan: Plan[Any], op: str) -> Plan[Any]:
    def alone(queue: Queue) -> Queue:
        return replace(queue, tasks=tuple(Task(op, t.tile) for t in queue.tasks if t.op == op))

    return replace(plan, queues=tuple(map(alone, plan.queues)))


@dataclass(slots=True)
class _Server:
    """Serves requests one after another."""

    bytes_per_second: float
    free_at: float = 0

    def serve(self, now: float, num_bytes: float) -> float:
        self.free_at = max(self.free_at, now) + num_bytes / self.bytes_per_second
        return self.free_at


class _Port(NamedTuple):
    outward: _Server
    inward: _Server
    latency: float

    @classmethod
    def of(cls, bytes_per_second: float, latency: float) -> "_Port":
        return cls(_Server(bytes_per_second), _Server(bytes_per_second), latency)


@dataclass(slots=True)
class _Coverage:
    """The length of a union of intervals that are added in order of their start."""

    seconds: float = 0
    until: float = 0

    def add(self, start: float, end: float) -> None:
        if end > self.until:
            self.seconds += end - max(start, self.until)
            self.until = end


@dataclass(slots=True)
class _Worker:
    rank: "_Rank"
    queue: str
    index: int
    tasks: Iterator[Task]
    task: Task | None = None
    idle_since: float = 0


@dataclass(slots=True)
class _Counter:
    missing: int
    fires_at: float = 0
    waiting: list[int] = field(default_factory=list)


class _Rank:
    def __init__(self, plan: Plan[Any], hardware: Hardware) -> None:
        self.number, self.cache_bytes = plan.rank, hardware.cache_bytes
        self.counters = [_Counter(event.threshold) for event in plan.events]
        self.memory = _Server(hardware.memory_bytes_per_second)
        self.host = hardware.host_of(plan.rank, plan.num_ranks)
        self.link = _Port.of(hardware.link_bytes_per_second, hardware.link_latency_seconds)
        self.network = _Port.of(hardware.network_bytes_per_second, hardware.network_latency_seconds)
        self.computing, self.active = _Coverage(), _Coverage()
        self.traffic = self.sending_until = 0.0
        self.last_read: dict[Hashable, float] = {}
        self.arrives_at: dict[Hashable, float] = {}

    def move(self, now: float, work: Work) -> float:
        """An operand stays cached until later traffic pushes it out. One too large for the cache
        is still shared by the tasks that start while it streams in."""
        before, missed = self.traffic, []
        for key, num_bytes in work.reads:
            seen = self.last_read.get(key)
            evicted = seen is None or self.traffic - seen + num_bytes > self.cache_bytes
            if evicted and self.arrives_at.get(key, -1) < now:
                self.traffic += num_bytes
                missed.append(key)
            self.last_read[key] = self.traffic
        self.traffic += work.written_bytes
        end = self.memory.serve(now, self.traffic - before)
        self.arrives_at.update(dict.fromkeys(missed, end))
        return end


class _Simulation:
    def __init__(
        self, plans: Sequence[Plan[Any]], hardware: Hardware, traced: Collection[int]
    ) -> None:
        self.hardware, self.traced = hardware, traced
        self.geometry = geometry_of(plans[0])
        self.works: dict[Task, Work] = {}
        self.ranks = [_Rank(plan, hardware) for plan in plans]
        self.peers = self.ranks if len(plans) > 1 else self.ranks * plans[0].num_ranks
        self.workers: list[_Worker] = []
        self.num_workers = Counter[str]()
        for rank, plan in zip(self.ranks, plans, strict=True):
            for queue in plan.queues:
                self._hire(rank, queue)
        self.busy = defaultdict[str, float](float)
        self.spans: list[Span] = []
        self.agenda = [(hardware.launch_seconds, index) for index in range(len(self.workers))]
        slowdown = hardware.fp32_slowdown if self.geometry.value_bytes == 4 else 1
        self.rates = dict.fromkeys(("vector", "link"), hardware.vector_operations_per_second)
        self.rates["cube"] = hardware.cube_operations_per_second / slowdown
        self.last_arrival = 0.0

    def _hire(self, rank: _Rank, queue: Queue) -> None:
        cores = 1 if self.geometry.whole_device else self.hardware.num_cores
        count, shared = queue.num_workers or cores, iter(queue.tasks)
        self.num_workers[queue.name] += count
        for index in range(min(count, len(queue.tasks))):
            tasks = iter(queue.tasks[index::count]) if queue.num_workers else shared
            self.workers.append(_Worker(rank, queue.name, index, tasks))

    def run(self) -> Prediction:
        now = 0.0
        while self.agenda:
            now, index = heappop(self.agenda)
            self._advance(now, index)
        if stuck := next((worker.task for worker in self.workers if worker.task), None):
            raise ValueError(f"{stuck.op} never starts; `verify` says why the plan cannot finish")
        ranks = self.ranks
        return Prediction(
            max(now, self.last_arrival),
            {queue: self.busy[queue] / count for queue, count in self.num_workers.items()},
            sum(rank.active.seconds - rank.computing.seconds for rank in ranks) / len(ranks),
            sum(rank.traffic for rank in ranks) / len(ranks),
            self.spans,
        )

    def _advance(self, now: float, index: int) -> None:
        """Takes the worker's next task if it has none, and starts it if its events have fired."""
        worker = self.workers[index]
        if worker.task is None:
            worker.task, worker.idle_since = next(worker.tasks, None), now
        if (task := worker.task) is None:
            return
        rank = worker.rank
        if (work := self.works.get(task)) is None:
            work = self.works[task] = self.geometry.work(task)
        for event in () if work.is_spare else task.waits:
            counter = rank.counters[event]
            if counter.missing > 0:
                counter.waiting.append(index)
                return
            if counter.fires_at > now:
                heappush(self.agenda, (counter.fires_at, index))
                return
        if self.geometry.whole_device:
            end = self._launch(now, rank, work)
            signalled = self._all_to_all(end, rank, task, work.sent_bytes)
        else:
            end = signalled = self._finish_time(now, rank, task, work)
        for event in task.signals:
            self._signal(rank.counters[event], signalled)
        for event in task.peer_signals:
            port = rank.link if task.tile.peer in rank.host else rank.network
            latency = 0 if task.tile.peer == rank.number else port.latency
            self._signal(self.peers[task.tile.peer].counters[event], end + latency)
        self.busy[worker.queue] += end - now
        if rank.number in self.traced:
            place = (rank.number, worker.queue, worker.index)
            self.spans.append(Span(*place, task, worker.idle_since, now, end))
        worker.task = None
        heappush(self.agenda, (end, index))

    def _launch(self, now: float, rank: _Rank, work: Work) -> float:
        arithmetic = work.operations / (self.rates["cube"] * self.hardware.num_cores)
        end = rank.move(now + self.hardware.launch_seconds + arithmetic, work)
        rank.computing.add(now, end)
        rank.active.add(now, end)
        return end

    def _all_to_all(self, now: float, rank: _Rank, task: Task, size: float) -> float:
        """When it ends. A rank receives what it sends, and one all-to-all follows another."""
        if not size:
            return now
        start = end = max(now, rank.sending_until)
        near, far = len(rank.host) - 1, len(self.peers) - len(rank.host)
        for port, count in ((rank.link, near), (rank.network, far)):
            if count:
                end = max(end, port.outward.serve(start, count * size) + port.latency)
        rank.sending_until, self.last_arrival = end, max(end, self.last_arrival)
        rank.active.add(now, end)
        if rank.number in self.traced:
            self.spans.append(Span(rank.number, "transfers", 0, task, now, start, end))
        return end

    def _finish_time(self, now: float, rank: _Rank, task: Task, work: Work) -> float:
        end = now + self.hardware.task_seconds * (not work.is_spare)
        if not (work.operations or work.written_bytes):
            return end
        unit = self.geometry.ops[task.op].unit
        end = max(end + work.operations / self.rates[unit], rank.move(now, work))
        if unit != "link":
            rank.computing.add(now, end)
        elif task.tile.peer != rank.number:
            peer, size = self.peers[task.tile.peer], abs(work.sent_bytes)
            near = task.tile.peer in rank.host
            ours, theirs = (rank.link, peer.link) if near else (rank.network, peer.network)
            sender, receiver = (ours, theirs) if work.sent_bytes > 0 else (theirs, ours)
            end = max(end, sender.outward.serve(now, size), receiver.inward.serve(now, size))
            peer.active.add(now, end)
        else:
            return end
        rank.active.add(now, end)
        return end

    def _signal(self, counter: _Counter, time: float) -> None:
        counter.missing -= 1
        counter.fires_at = max(counter.fires_at, time)
        if counter.missing == 0:
            for index in counter.waiting:
                heappush(self.agenda, (counter.fires_at, index))
