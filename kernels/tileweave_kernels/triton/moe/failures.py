"""The errors that these kernels can report after their launch has returned."""

from collections.abc import Sequence

from tileweave_kernels.ep_interface import overflow
from tileweave_kernels.moe_interface import bad_expert_id
from tileweave_kernels.peer_error import PeerError, Wait, peer_error, timed_out
from tileweave_kernels.status import DeferredError

BROKEN, BAD_ID, OVERFLOW, OTHER_TILES = range(4)

_numbers: dict[tuple[str, str], int] = {}


def label(op: str, event: str) -> int:
    """The number by which a kernel names a wait."""
    return _numbers.setdefault((op, event), len(_numbers))


def _describe_timeout(details: Sequence[int]) -> Exception:
    rank, number, expert, count, threshold, late_rank, timeout_ms = details
    op, event = list(_numbers)[number]
    wait = Wait(rank, op, event, threshold, "any" if expert < 0 else str(expert))
    return peer_error(wait, count, [late_rank], timed_out(timeout_ms / 1000))


def _describe_refusal(details: Sequence[int]) -> Exception:
    kind, rank, value, limit = details[:4]
    if kind == BAD_ID:
        return ValueError(f"on rank {rank} of ep_group, {bad_expert_id(value, limit)}")
    if kind == OVERFLOW:
        return overflow(rank, value, limit)
    if kind == OTHER_TILES:
        return ValueError(
            f"rank {rank} of ep_group has other tile sizes than this rank; call use_tile_table "
            "with the same table on all of them, and use one kind of GPU"
        )
    return PeerError("ep_group is unusable after a wait that timed out in an earlier call")


TIMED_OUT = DeferredError(_describe_timeout)
REFUSED = DeferredError(_describe_refusal)
