"""Rows that come sorted by expert. Each is a token with one route, which the counts imply."""

from typing import NamedTuple

import torch
from torch import Tensor


class SortedRows(NamedTuple):
    counts: Tensor
    """[L], contiguous, on the host or on `device`. Rows past their sum have no route."""
    num_rows: int
    reverse: bool
    """Whether the first count is that of the last expert."""
    device: torch.device

    def host_counts(self) -> Tensor:
        """The counts, checked, as int64."""
        counts = self.counts.tolist()
        if min(counts) < 0 or sum(counts) > self.num_rows:
            raise bad_counts(min(counts), sum(counts), self.num_rows)
        return torch.tensor(counts, dtype=torch.int64, device="cpu")

    def ids(self) -> Tensor:
        """The [rows, 1] `topk_ids` that say the same."""
        ends = self.host_counts().cumsum(0).to(self.device)
        groups = torch.searchsorted(
            ends, torch.arange(self.num_rows, device=self.device), right=True
        )
        ids = len(ends) - 1 - groups if self.reverse else groups
        return ids.masked_fill(groups == len(ends), -1)[:, None]


def bad_counts(lowest: int, total: int, num_rows: int) -> ValueError:
    found = f"holds the count {lowest}" if lowest < 0 else f"sums to {total}"
    return ValueError(
        f"tokens_per_expert {found}, and there are {num_rows} rows; pass each expert's own number "
        "of rows, not a running total"
    )
