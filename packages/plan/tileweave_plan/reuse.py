"""Lets one buffer lie over another where happens-before proves that no value is lost."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple

from tileweave_plan.accesses import Accesses, Use
from tileweave_plan.geometry import GEOMETRIES, geometry_of
from tileweave_plan.model import Plan, Plans, as_group
from tileweave_plan.table import launch_order, ops_before
from tileweave_plan.verify import buffer_problems, event_problems, structure_problems


class Memory(NamedTuple):
    """Bytes on one rank of the buffers that a pass writes. All are held until it ends."""

    without_reuse: int
    with_reuse: int


class StorageReuse:
    """Answers for the plans of all ranks. It reads their order and never adds to it."""

    def __init__(self, plans: Plans) -> None:
        self._plans = as_group(plans)
        self._geometry = geometry_of(self._plans[0])
        self._written = [*dict.fromkeys(b for op in self._plans[0].ops for b in op.writes)]
        self._uses: dict[str, list[Use]] = {}

    def obstacle(self, old: str, new: str) -> str | None:
        """Why `new` may not be written over `old`, value for value. None if it may."""
        if missing := [name for name in (old, new) if name not in self._written]:
            raise ValueError(f"the plan writes no {missing[0]!r}; it writes {self._written}")
        if old not in self._geometry.transient:
            return f"{old} is still needed after the pass"
        if old == new or self._geometry.buffers[old] != self._geometry.buffers[new]:
            return f"{old} and {new} are not two buffers of one shape"
        return self._unsafe_plan or self._unsafe_buffer(old, new) or self._overtaking(old, new)

    def hosts(self, buffers: Iterable[str] | None = None) -> dict[str, str]:
        """Maps each of `buffers` that can share to the first buffer of the storage it joins."""
        wanted = self._geometry.transient if buffers is None else set(buffers)
        storages: list[list[str]] = []
        for new in filter(wanted.__contains__, self._written):
            for tenants in storages:
                if not any(self.obstacle(old, new) for old in tenants):
                    tenants.append(new)
                    break
            else:
                storages.append([new])
        return {name: host for host, *tenants in storages for name in tenants}

    def memory(self, hosts: Mapping[str, str]) -> Memory:
        sizes = {name: self._geometry.buffers[name].num_bytes for name in self._written}
        total = sum(sizes.values())
        return Memory(total, total - sum(sizes[name] for name in hosts))

    @cached_property
    def _accesses(self) -> Accesses:
        return Accesses(self._plans)

    @cached_property
    def _unsafe_plan(self) -> str | None:
        problem = next(structure_problems(self._plans), None)
        problem = problem or next(event_problems(self._accesses.order), None)
        return problem.message if problem else None

    def _unsafe_buffer(self, *buffers: str) -> str | None:
        for name in buffers:
            if name not in self._uses:
                uses = self._accesses.uses(name)
                if problem := next(buffer_problems(self._accesses, name, uses), None):
                    return problem.message
                self._uses[name] = uses
        return None

    def _overtaking(self, old: str, new: str) -> str | None:
        if shared := {use.op for use in self._uses[old]} & {use.op for use in self._uses[new]}:
            return f"{min(shared)} needs both {old} and {new}"
        for write in (use for use in self._uses[new] if use.writing):
            for use in reversed(self._uses[old]):
                if pair := self._accesses.unordered(use, write):
                    first, second = map(self._accesses.order.describe, pair)
                    return f"{second} may write {new} while {first} still needs {old}"
        return None


def shared_storage(plan: Plan[Any], buffers: Sequence[str]) -> dict[str, str]:
    """`StorageReuse.hosts` for the plan's group. Nothing is shared where footprints are unknown."""
    if type(plan.spec) not in GEOMETRIES:
        return {}
    geometry, before = geometry_of(plan), ops_before(plan)

    def is_possible(old: str, new: str) -> bool:
        """The proof looks at every task of every rank, so a look at the ops comes first."""
        users = {op.name for op in plan.ops if old in (*op.reads, *op.writes)}
        writers = [op.name for op in plan.ops if new in op.writes]
        ordered = before is None or all(users <= before[writer] for writer in writers)
        return ordered and geometry.buffers[old] == geometry.buffers[new]

    if not any(is_possible(*pair) for pair in permutations(buffers, 2)):
        return {}
    return StorageReuse(geometry.group()).hosts(buffers)


def lifetimes(plan: Plan[Any]) -> dict[str, range]:
    """With one launch for each op: the launches from each buffer's first use to its last."""
    ops, spans = {op.name: op for op in plan.ops}, dict[str, range]()
    for turn, op in enumerate(launch_order(plan)):
        for name in (*ops[op].reads, *ops[op].writes):
            spans[name] = range(spans[name].start if name in spans else turn, turn + 1)
    return spans
