"""The errors that these kernels can report after their launch has returned."""

from collections.abc import Sequence
from itertools import count
from weakref import WeakValueDictionary

import numpy as np

from tileweave_kernels.common.link import overflow
from tileweave_kernels.common.peer_error import PeerError, Wait, peer_error, timed_out
from tileweave_kernels.common.routing import bad_expert_id
from tileweave_kernels.common.status import DeferredError
from tileweave_plan import Plan

NO_SIGNAL, TILES_CHANGED = range(2)
BROKEN, BAD_ID, OVERFLOW, OTHER_TILES = range(4)
BARRIER = 0
"""The label of the wait that opens a pass."""

_numbers = count(1)


class Label:
    """A kernel names a wait by `number` times 2³², plus twice its record's index and its place."""

    def __init__(self, plan: Plan, order: np.ndarray) -> None:
        """`order` has the index in the plan of each record of the kernel's table."""
        self.plan, self.order, self.number = plan, order, next(_numbers)
        _labels[self.number] = self


_labels: WeakValueDictionary[int, Label] = WeakValueDictionary()


def _describe_failure(details: Sequence[int]) -> Exception:
    kind, task, event, count, threshold, *_ = details
    if kind == TILES_CHANGED:
        return RuntimeError(
            "the tile table changed between a MoE forward and its backward, so that backward "
            "computed nothing; call use_tile_table between steps"
        )
    return RuntimeError(
        f"task {task} of a MoE plan timed out waiting for event {event}, which had {count} of its "
        f"{threshold} signals; the results of that call are not valid"
    )


def _describe_timeout(details: Sequence[int]) -> Exception:
    rank, named, expert, count, threshold, late_rank, why = details
    op, event = ("barrier", "all ranks here") if named == BARRIER else ("unknown", "unknown")
    if label := _labels.get(named >> 32):
        index, place = divmod(named % 2**32, 2)
        task = label.plan.tasks[label.order[index]]
        op, event = task.op, label.plan.events[task.waits[place]].name
    wait = Wait(rank, op, event, threshold, "any" if expert < 0 else str(expert))
    gone = f"Rank {-why - 1} has exited, failed in a call or called close()"
    return peer_error(wait, count, [late_rank], gone if why < 0 else timed_out(why / 1000))


def _describe_refusal(details: Sequence[int]) -> Exception:
    kind, rank, value, limit, *_ = details
    if kind == BAD_ID:
        return ValueError(f"on rank {rank} of ep_group, {bad_expert_id(value, limit)}")
    if kind == OVERFLOW:
        return overflow(rank, value, limit)
    if kind == OTHER_TILES:
        return ValueError(
            f"rank {rank} of ep_group has other tile sizes than this rank; call use_tile_table "
            "with the same table on all of them, and use one kind of GPU"
        )
    return PeerError("ep_group is unusable after a failure on one of its ranks")


FAILED = DeferredError(_describe_failure)
TIMED_OUT = DeferredError(_describe_timeout)
REFUSED = DeferredError(_describe_refusal)
