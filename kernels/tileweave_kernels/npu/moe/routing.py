"""Merges a token's repeated routes, and tells each rank how many rows it will receive.

A source's rows go by local expert, owner and token; an owner's by local expert, source and token.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class Traffic(NamedTuple):
    """On the host: where the rows of local expert e and rank p start, at index e·P + p."""

    sent: list[int]
    received: list[int]
    num_ranks: int

    def rows_of(self, experts: range) -> slice:
        first, last = experts.start * self.num_ranks, experts.stop * self.num_ranks
        return slice(self.received[first], self.received[last])

    def segments(self, op: str, experts: range) -> tuple[list[int], list[int]]:
        """The bounds of each expert's P segments in what a link op reads, and in what it writes."""
        peers = slice(experts.start * self.num_ranks, experts.stop * self.num_ranks + 1)
        sent, received = self.sent[peers], self.received[peers]
        return (sent, received) if op == "dispatch" else (received, sent)


def find_routes(
    ids: Tensor, num_local_experts: int, group: dist.ProcessGroup | None
) -> dict[str, Tensor]:
    """Marks each token's experts in a matrix, which sorts and merges the routes in one go.

    Returns each row's token, each slot's row or -1, the rows that each local expert receives, and
    on the host the two lists of `Traffic` and all ranks' counts, by source, local expert and owner.
    """
    num_ranks = 1 if group is None else group.size()
    num_experts, ids = num_local_experts * num_ranks, ids.long()
    place = (ids % num_local_experts) * num_ranks + ids // num_local_experts
    place = place.masked_fill(ids < 0, num_experts).T
    marks = ids.new_zeros((num_experts + 1, len(ids)), dtype=torch.int32).scatter_(0, place, 1)
    marks[-1] = 0
    rows_before = marks.flatten().cumsum(0).view_as(marks) - marks
    everyone = own = marks[:-1].sum(1)
    if group is not None:
        everyone = own.new_empty(num_ranks * num_experts)
        dist.all_gather_into_tensor(everyone, own, group)
    everyone = everyone.view(num_ranks, num_local_experts, num_ranks)
    rank, all_counts = 0 if group is None else group.rank(), everyone.cpu()
    counts = torch.stack([all_counts[rank].flatten(), all_counts[..., rank].T.flatten()])
    return {
        "row_token": marks.nonzero()[:, 1],
        "route_row": rows_before.gather(0, place).T.masked_fill(ids < 0, -1).contiguous(),
        "expert_counts": everyone[..., rank].sum(0),
        "traffic": F.pad(counts.cumsum(1), (1, 0)),
        "all_counts": all_counts,
    }
