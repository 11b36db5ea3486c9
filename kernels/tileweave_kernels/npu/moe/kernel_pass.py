"""The arguments of the single-launch kernel for one rank's pass over an `ascend910b` MoE plan."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tileweave_kernels.common.moe import Tensors, parts_of
from tileweave_kernels.common.workspace import Shapes, Workspace
from tileweave_kernels.npu.megakernel.arguments import (
    COUNTER_BYTES,
    MOST_STRIDE,
    MoeArguments,
    Stack,
)
from tileweave_kernels.npu.megakernel.launches import Launch, Peers, Table
from tileweave_kernels.npu.moe.plans import TRANSIENT
from tileweave_plan import Plan
from tileweave_plan.ascend import AscendMoe
from tileweave_plan.ascend.tiling import tiling_files
from tileweave_plan.reuse import shared_storage

_ROLES = {
    "forward": {"sent": "x", "received": "x_rows", "results": "y_rows", "returned": "y"},
    "backward": {"sent": "dy", "received": "dy_rows", "results": "dx_rows", "returned": "dx"},
}
_ROW_FIELDS = ("x_rows", "z", "a", "da", "dz")
STACK_FIELDS = ("w1", "w2", "dw1", "dw2")


def lacks(dtype: str, hidden_size: int, intermediate_size: int) -> str | None:
    if dtype != "bfloat16":
        return f"{dtype}, only for bfloat16"
    if max(hidden_size, 2 * intermediate_size) > MOST_STRIDE:
        return f"a hidden size, or twice an expert's width, above {MOST_STRIDE}"
    return None


def window_fields(
    hidden_size: int, num_experts: int, num_ranks: int, num_sent: int, num_received: int
) -> Shapes:
    """What a rank's peers write to, with room for that many rows. `num_experts` are its own."""
    line = COUNTER_BYTES // 4
    return {
        "arrivals": ((num_ranks, line), torch.int32),
        "counters": ((4 * num_experts + 1, line), torch.int32),
        "received": ((num_received, hidden_size), torch.bfloat16),
        "returned": ((num_sent, hidden_size), torch.bfloat16),
    }


def stack_of(tensors: Mapping[str, Tensor], name: str) -> Any:
    """The `Stack`, or None if a cube core cannot step through it."""
    parts: Sequence[Tensor] = parts_of(tensors, name)
    if name.endswith("w1") and len(parts) == 1:
        parts = parts[0].chunk(2, 1)
    (_, *shape), (expert_stride, *strides) = parts[0].shape, parts[0].stride()
    for transposed, (outer, inner) in enumerate([(0, 1), (1, 0)]):
        stride = strides[outer] if shape[outer] > 1 else shape[inner]
        if 1 in (shape[inner], strides[inner]) and shape[inner] <= stride <= MOST_STRIDE:
            addresses = (parts[0].data_ptr(), parts[-1].data_ptr())
            return Stack(*addresses, expert_stride, stride, transposed)
    return None


class MoePass:
    def __init__(
        self,
        plan: Plan[AscendMoe],
        device: torch.device,
        limit: float | None = None,
        tilings: Mapping[str, bytes] | None = None,
    ) -> None:
        """`tilings` are the files of an export."""
        self.plan, self.roles, self._limit = plan, _ROLES[plan.direction], limit or 0
        self.table = Table(plan, device, tilings or tiling_files(plan.spec, plan.direction))
        names = TRANSIENT[plan.direction]
        hosts = shared_storage(plan, names)
        self._in_window = [
            name for name in names if plan.num_ranks > 1 and hosts.get(name, name) == "dy_rows"
        ]
        own = [name for name in names if name not in self._in_window]

        def shapes(num_rows: int) -> Shapes:
            return {name: ((num_rows, plan.spec.width(name)), torch.bfloat16) for name in own}

        self._workspace = Workspace(device, shapes, {n: hosts[n] for n in own if n in hosts})

    def launch(
        self,
        tensors: Tensors,
        counts: np.ndarray,
        failure: Tensor,
        window: Mapping[str, Tensor] | None = None,
        peers: Peers | None = None,
        accumulate: bool = False,
        skipped: Collection[str] = (),
    ) -> Launch:
        """
        Args:
            tensors: The plan's buffers that are not transient, with only the rows that exist, and
                stacks that `stack_of` takes.
            counts: [P, L, P]: the rows that each source sends to each local expert of each owner.
            window: Between ranks, the received and the returned rows are in it instead.
        """
        spec, tensors, arrays = self.plan.spec, {**tensors}, _runs(counts, self.plan.rank)
        num_rows = int(arrays["expert_starts"][-1])
        addresses = self._workspace.allocate(num_rows, tensors).addresses(tensors)
        if window:
            assert num_rows <= len(window["received"])
            assert counts[self.plan.rank].sum() <= len(window["returned"])
            addresses |= dict.fromkeys(self._in_window, window["received"].data_ptr())
            addresses |= {self.roles[n]: window[n].data_ptr() for n in ("received", "returned")}
        block = MoeArguments(
            spec.hidden_size,
            spec.intermediate_size,
            spec.split,
            accumulate,
            self._limit,
            **{role: addresses[name] for role, name in self.roles.items()},
            **{name: addresses.get(name, 0) for name in _ROW_FIELDS},
            **{name: stack_of(tensors, name) for name in STACK_FIELDS if name in tensors},
            tilings=self.table.addresses["tilings"],
        )
        unwanted = [f"{name}_grad" for name in ("w1", "w2") if f"d{name}" not in tensors]
        return self.table.launch(block, tensors, failure, arrays, [*skipped, *unwanted], peers)


def _runs(counts: np.ndarray, rank: int) -> dict[str, np.ndarray]:
    """A source's rows go by local expert and owner, and an owner's by local expert and source."""

    def starts(lengths: np.ndarray) -> np.ndarray:
        return lengths.reshape(len(lengths), -1).cumsum(1).reshape(lengths.shape) - lengths

    sent = counts.astype(np.int64)
    received = sent.transpose(2, 1, 0)
    sent_at, received_at = starts(sent), starts(received)
    return {
        "expert_starts": np.append(received_at[rank, :, 0], received[rank].sum()),
        "dispatch_runs": np.stack([sent_at[rank], received_at[..., rank].T, sent[rank]], -1),
        "combine_runs": np.stack([received_at[rank], sent_at[..., rank].T, received[rank]], -1),
    }
