"""A plan in a device's memory, the arguments of one launch of it, and what a failed one reports."""

from collections.abc import Buffer, Collection, Mapping, Sequence
from ctypes import sizeof
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from tileweave_kernels.common.peer_error import Wait, peer_error, timed_out
from tileweave_kernels.npu.megakernel.arguments import (
    COUNTER_BYTES,
    TICKS_PER_SECOND,
    LaunchArguments,
    Queue,
)
from tileweave_plan import Plan
from tileweave_plan.ascend.device_table import KINDS, device_table

_ZERO_BYTES = 16 * 256 * 2
_ALONE_SECONDS = 60.0
"""The longest wait of a launch that has no peers."""
_MOST_TICKS = 2**62

_tables: WeakValueDictionary[int, "Table"] = WeakValueDictionary()
_numbers = count()


class Upload:
    """Pieces of memory that reach a device in one copy. Each starts a cache line."""

    def __init__(self, device: torch.device, sizes: Mapping[str, int]) -> None:
        *starts, end = np.cumsum([0, *(n + -n % COUNTER_BYTES for n in sizes.values())]).tolist()
        self._starts = dict(zip(sizes, starts, strict=True))
        self.memory = torch.empty(end, dtype=torch.uint8, device=device)
        self.addresses = {n: self.memory.data_ptr() + at for n, at in self._starts.items()}

    def send(self, pieces: Mapping[str, Buffer], non_blocking: bool) -> None:
        """The other pieces are zeros."""
        pinned = non_blocking and not self.memory.is_cpu
        staged = torch.zeros(len(self.memory), dtype=torch.uint8, device="cpu", pin_memory=pinned)
        for name, piece in pieces.items():
            data = bytes(piece)
            staged.numpy().data[self._starts[name] : self._starts[name] + len(data)] = data
        self.memory.copy_(staged, non_blocking=non_blocking)


class Peers(NamedTuple):
    """The parts of this rank's window that the workers use."""

    counters: Tensor
    arrivals: Tensor
    offsets: Tensor
    turn: int
    """The number of launches on these windows, with this one."""
    timeout: float


class Launch(NamedTuple):
    table: "Table"
    address: int
    failure: Tensor
    tensors: Mapping[str, Tensor]
    """All that its addresses point into, but for the table."""


class Table:
    """What all launches of a plan share. `files` are its tiling files."""

    def __init__(self, plan: Plan[Any], device: torch.device, files: Mapping[str, bytes]) -> None:
        self.plan, self.device, self.number = plan, device, next(_numbers)
        cube, vector = plan.queues
        self.num_blocks = cube.num_workers or 0
        self._queues = {
            "cube": Queue(0, len(cube.tasks), cube.num_workers),
            "vector": Queue(len(cube.tasks), len(vector.tasks), vector.num_workers),
        }
        tasks, events = device_table(plan)
        pieces = {"tasks": tasks.tobytes(), "events": events.tobytes(), "one": b"\1", **files}
        sizes = {"zeros": _ZERO_BYTES, "tilings": 8 * len(KINDS)}
        self._upload = Upload(device, {name: len(data) for name, data in pieces.items()} | sizes)
        self.addresses = self._upload.addresses
        tilings = np.array([self.addresses.get(f"{op}_tiling.bin", 0) for op in KINDS], np.int64)
        self._upload.send(pieces | {"tilings": tilings.tobytes()}, non_blocking=False)
        _tables[self.number] = self

    def launch(
        self,
        block: Any,
        tensors: Mapping[str, Tensor],
        failure: Tensor,
        arrays: Mapping[str, np.ndarray] | None = None,
        skipped: Collection[str] = (),
        peers: Peers | None = None,
    ) -> Launch:
        """Queues the copy of the arguments. `arrays` go with it, and into the fields of `block`
        that have their names. `failure` is eight int64 zeros on the device."""
        plan, pieces = self.plan, {name: a.tobytes() for name, a in (arrays or {}).items()}
        sizes = {"launch": sizeof(LaunchArguments), "block": sizeof(block)}
        sizes |= {name: len(data) for name, data in pieces.items()}
        if peers is None:
            sizes |= {"counters": COUNTER_BYTES * len(plan.events), "peer_offsets": 8}
        upload = Upload(self.device, sizes)
        for name in pieces:
            setattr(block, name, upload.addresses[name])
        addresses = self.addresses | upload.addresses
        if peers:
            addresses["counters"] = peers.counters.zero_().data_ptr()
            addresses["peer_offsets"] = peers.offsets.data_ptr()
        named = ("tasks", "events", "one", "zeros", "counters", "peer_offsets", "block")
        seconds = peers.timeout if peers else _ALONE_SECONDS
        arguments = LaunchArguments(
            **self._queues,
            **{name: addresses[name] for name in named},
            table=self.number,
            skipped=sum(1 << KINDS.index(op) for op in set(skipped)),
            failure=failure.data_ptr(),
            timeout=int(min(seconds * TICKS_PER_SECOND, _MOST_TICKS)),
            rank=plan.rank,
            num_ranks=plan.num_ranks,
            arrivals=peers.arrivals.data_ptr() if peers else 0,
            turn=peers.turn if peers else 0,
        )
        upload.send({**pieces, "launch": arguments, "block": block}, non_blocking=True)
        return Launch(self, addresses["launch"], failure, {**tensors, "arguments": upload.memory})


def describe_failure(details: Sequence[int]) -> Exception:
    """`details` are the fields of a `Failure` but the first."""
    number, position, kind, event, reached, threshold, ticks = details
    seconds = ticks / TICKS_PER_SECOND
    if (table := _tables.get(number)) is None:
        return RuntimeError(f"task {position}, a {KINDS[kind]}, waited for {seconds:g} s in vain")
    plan = table.plan
    op, tile, *_ = plan.tasks[position]
    task = f"task {position} is {op}({', '.join(f'{k}={v}' for k, v in tile._asdict().items())})"
    name = plan.events[event].name if event >= 0 else f"launches of rank {-1 - event}"
    if plan.num_ranks == 1:
        return RuntimeError(
            f"the Ascend kernel waited for {seconds:g} s in vain: {task}, and its event '{name}' "
            f"has count {reached} of {threshold}. All the cores of a launch must run at once"
        )
    owner = tile.peer if op == "dispatch" else plan.rank
    expert = "any" if op == "terminate" else str(owner * plan.spec.num_local_experts + tile.expert)
    wait, late = Wait(plan.rank, op, name, threshold, expert), [-1 - event] * (event < 0)
    return peer_error(wait, reached, late, f"Its {task}. {timed_out(seconds)}")
