"""One rank's plan as a file. All numbers are little-endian.

prefix      the magic number; u32 version; u32 bytes of the header; u64 bytes of the tasks
header      JSON, padded with spaces to a multiple of 4: see `_Header`
tasks       u32 words, queue after queue. Each task is: op, row, column, expert, peer, the
            numbers of its waits, signals and peer signals, and then those events
checksum    u32, the CRC-32 of all that comes before
"""

import json
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tileweave_plan.codec import decode, encode
from tileweave_plan.geometry import GEOMETRIES, geometry_of
from tileweave_plan.mhc.graph import MhcOp
from tileweave_plan.model import Direction, Event, Op, Plan, Queue, Task, Tile
from tileweave_plan.verify import malformed_parts

MAGIC = b"TILEPLAN"
VERSION = 3
"""Version 2 adds what the MoE's experts compute, and collective plans that have a shape. Version 3
adds how the experts are quantised. A field that a file lacks has its default."""

_PREFIX = struct.Struct("<8sIIQ")
_CHECKSUM = struct.Struct("<I")
_FIXED_WORDS = 8


class PlanFileError(ValueError):
    """The file is not a plan that this release can read."""


class _QueueHeader(NamedTuple):
    name: str
    num_tasks: int
    num_workers: int | None


class _Header(NamedTuple):
    """The JSON object also holds "spec", with the fields of a `spec_type`."""

    block: Literal["moe", "mhc"]
    direction: Direction
    target: str
    rank: int
    num_ranks: int
    spec_type: str
    ops: tuple[MhcOp | Op, ...]
    events: tuple[Event, ...]
    queues: tuple[_QueueHeader, ...]


def dump_plan(plan: Plan[Any]) -> bytes:
    queues = tuple(_QueueHeader(q.name, len(q.tasks), q.num_workers) for q in plan.queues)
    identity: Any = (plan.block, plan.direction, plan.target, plan.rank, plan.num_ranks)
    fields = _Header._make((*identity, type(plan.spec).__name__, plan.ops, plan.events, queues))
    header = json.dumps(encode(fields) | {"spec": encode(plan.spec)}).encode()
    header += b" " * (-len(header) % 4)
    ops = {op.name: index for index, op in enumerate(plan.ops)}
    words = [
        *chain.from_iterable(
            (ops[op], *tile, len(waits), len(signals), len(remote), *waits, *signals, *remote)
            for op, tile, waits, signals, remote in plan.tasks
        )
    ]
    tasks = struct.pack(f"<{len(words)}I", *words)
    body = _PREFIX.pack(MAGIC, VERSION, len(header), len(tasks)) + header + tasks
    return body + _CHECKSUM.pack(zlib.crc32(body))


def load_plan(path: str | PathLike[str]) -> Plan[Any]:
    """Raises `PlanFileError` for a file that is cut short, damaged or from a newer release."""
    with Path(path).open("rb") as file:
        start = file.read(len(MAGIC))
        data = start + file.read() if start == MAGIC else start
    try:
        return parse_plan(data)
    except PlanFileError as error:
        raise PlanFileError(f"{path}: {error}") from None


def parse_plan(data: bytes) -> Plan[Any]:
    header, tasks = _unwrap(data)
    try:
        return _parse(header, tasks)
    except (ValueError, TypeError, ArithmeticError, LookupError, RecursionError) as error:
        raise PlanFileError(f"the plan is damaged ({error}); export it again") from None


def _unwrap(data: bytes) -> tuple[bytes, bytes]:
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise PlanFileError("this is not a Tileweave plan: its magic number is wrong")
    if len(data) < _PREFIX.size:
        raise PlanFileError(f"the plan is truncated to {len(data)} bytes; export it again")
    _, version, header_bytes, task_bytes = _PREFIX.unpack_from(data)
    if version > VERSION:
        raise PlanFileError(
            f"the plan has format version {version}, newer than this release's {VERSION}; "
            "upgrade Tileweave or export it again"
        )
    middle = _PREFIX.size + header_bytes
    end = middle + task_bytes
    if len(data) < (size := end + _CHECKSUM.size):
        raise PlanFileError(f"the plan is truncated: {len(data)} of {size} bytes; export it again")
    if data[end:] != _CHECKSUM.pack(zlib.crc32(data[:end])) or version < 1 or task_bytes % 4:
        raise PlanFileError("the plan is damaged: it fails its checksum; export it again")
    return data[_PREFIX.size : middle], data[middle:end]


def _parse(header_bytes: bytes, task_bytes: bytes) -> Plan[Any]:
    fields = json.loads(header_bytes)
    if not isinstance(fields, dict):
        raise ValueError("its header is not a JSON object")
    spec = fields.pop("spec", None)
    header: _Header = decode(_Header, fields)
    spec_types = {kind.__name__: kind for kind in GEOMETRIES}
    if header.spec_type not in spec_types or header.rank >= header.num_ranks:
        raise ValueError(
            f"no {header.spec_type!r} plan has rank {header.rank} of {header.num_ranks}"
        )
    tasks = _read_tasks(struct.unpack(f"<{len(task_bytes) // 4}I", task_bytes), header.ops)
    queues = tuple(
        Queue(q.name, (*islice(tasks, q.num_tasks),), q.num_workers) for q in header.queues
    )
    if next(tasks, None) or [len(q.tasks) for q in queues] != [q.num_tasks for q in header.queues]:
        raise ValueError("it does not hold as many tasks as its header says")
    graph = (decode(spec_types[header.spec_type], spec), header.ops, header.events, queues)
    plan = Plan(
        header.block, header.direction, header.target, *graph, header.rank, header.num_ranks
    )
    if fault := next(malformed_parts(plan), None):
        raise ValueError(fault)
    _try_footprints(plan)
    return plan


def _try_footprints(plan: Plan[Any]) -> None:
    """Raises if the ops do not fit the spec, or a tile has no size."""
    geometry = geometry_of(plan)
    written = {name for op in plan.ops for name in op.writes}
    for task in {task.op: task for task in plan.tasks}.values():
        op = geometry.ops[task.op]
        for name in written.intersection(op.reads + op.writes):
            geometry.region(task, name, name in op.writes)
        with suppress(ValueError):
            geometry.work(task)


def _read_tasks(words: tuple[int, ...], ops: tuple[Op, ...]) -> Iterator[Task]:
    position = 0
    while position < len(words):
        waits = position + _FIXED_WORDS
        op, *tile, num_waits, num_signals, num_remote = words[position:waits]
        signals = waits + num_waits
        remote = signals + num_signals
        position = remote + num_remote
        if position > len(words) or op >= len(ops):
            raise ValueError(f"the task at word {waits - _FIXED_WORDS} is malformed")
        events = (words[waits:signals], words[signals:remote], words[remote:position])
        yield Task(ops[op].name, Tile(*tile), *events)
