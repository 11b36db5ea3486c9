"""All of a MoE call that lies outside an `ascend910b` plan: the routes and their weights."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from tileweave_kernels.common.link import Link
from tileweave_kernels.common.moe import (
    GRADS,
    Executable,
    LaunchMode,
    PassSignature,
    Tensors,
)
from tileweave_kernels.common.moe_program import MoeKernels, MoeProgram
from tileweave_kernels.common.routing import check_ids, ids_of_sorted, sum_routes
from tileweave_kernels.common.workspace import Shapes, Workspace
from tileweave_kernels.npu.moe.matmuls import AscendBuffers
from tileweave_kernels.npu.moe.routing import Traffic, find_routes
from tileweave_plan import Direction, Plan
from tileweave_plan.ascend import AscendMoe, plan_ascend_moe
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe.graph import WEIGHT_GRADS
from tileweave_plan.reuse import shared_storage

TRANSIENT = {"forward": ("y_rows",), "backward": ("dy_rows", "da", "dz", "dx_rows")}


class AscendKernels(MoeKernels):
    """Their plans' own tasks move rows between ranks, through the process group."""

    def fit(self, spec: AscendMoe, device: torch.device) -> AscendMoe:
        """`spec` with this backend's cores and tiles."""
        return spec

    @abstractmethod
    def run(self, state: AscendBuffers) -> None:
        """Runs `state.plan` up to and including its `terminate`."""

    def lacks(self, spec: MoeSpec, device: torch.device) -> str | None:
        if any(spec.packings):
            return "Packed experts; pass their dequantize()"
        return spec.fp8 and f"fp8={spec.fp8!r}; use backend='auto'"

    def routing_size(self, num_routes: int, num_experts: int) -> int:
        return num_routes

    def program(self, spec: MoeSpec, device: torch.device, launch: LaunchMode) -> MoeProgram:
        return _Program(spec, self)


class _Program(MoeProgram):
    def __init__(self, spec: MoeSpec, kernels: AscendKernels) -> None:
        super().__init__(spec)
        self._kernels = kernels

    def bind(self, signature: PassSignature) -> Executable:
        return _Executable(self._kernels, self.spec, signature)

    def transports(self, device: torch.device) -> tuple[str, ...]:
        return ("collective",)


def ascend_spec(shape: MoeSpec, signature: PassSignature) -> AscendMoe:
    """With the default cores and tiles."""
    ep, size = (
        signature.place.num_ranks if signature.place else 1,
        getattr(torch, shape.dtype).itemsize,
    )
    sizes = (shape.num_tokens, shape.hidden_size, shape.intermediate_size, shape.num_experts * ep)
    return AscendMoe(*sizes, shape.top_k, ep, size, gated=shape.activation.gated)


class AscendExecutable[Bound](ABC):
    """Where one rank's backward is given only z and the ids, it first runs the rest of the forward
    again. Both parts of a delayed backward do all of that."""

    keeps_rows = False
    """Whether one rank's forward returns all that its backward reads, as a group's does."""

    def __init__(self, spec: AscendMoe, shape: MoeSpec, signature: PassSignature) -> None:
        self.spec, self.shape, self.signature = spec, shape, signature
        self._bound: dict[Direction, Bound] = {}
        self.bound(signature.direction)

    @abstractmethod
    def bind_pass(self, plan: Plan[AscendMoe]) -> Bound:
        """What all runs of `plan` share."""

    @abstractmethod
    def run_pass(
        self, direction: Direction, buffers: Tensors, skipped: tuple[str, ...], link: Link | None
    ) -> None:
        """Runs the plan up to and including its `terminate`. `buffers` lacks the transient ones."""

    def bound(self, direction: Direction) -> Bound:
        if direction not in self._bound:
            rank = self.signature.place.rank if self.signature.place else 0
            self._bound[direction] = self.bind_pass(plan_ascend_moe(self.spec, direction, rank))
        return self._bound[direction]

    def __call__(self, tensors: Tensors, link: Link | None) -> Tensors:
        if self.signature.direction == "backward":
            kept = {}
            if "returned" not in tensors:
                kept = self._forward(tensors, tensors["routing"].view_as(tensors["weights"]))
            self._backward(tensors | kept, link)
            is_first = self.signature.part == "dgrad"
            return {n: t for n, t in tensors.items() if is_first and n not in ("dx", "dweights")}
        ids, x = tensors["ids"], tensors["x"]
        if self.signature.rows != "routed":
            ids = ids_of_sorted(ids, x, self.signature.rows == "reversed")
        elif link is None:
            check_ids(ids, self.spec.num_experts)
        kept = self._forward(tensors, ids, link)
        tensors["y"].copy_(sum_routes(kept["returned"], kept["route_row"], tensors["weights"]))
        if link:
            return kept
        routing = {"routing": ids.flatten().to(torch.int32, copy=True)}
        return routing | (kept if self.keeps_rows else {"z": kept["z"]})

    def _forward(self, tensors: Tensors, ids: Tensor, link: Link | None = None) -> Tensors:
        """Returns what the backward reads. Given a z, it skips the matmul that fills it."""
        x, kept = tensors["x"], find_routes(ids, self.shape.num_experts, link and link.group)
        num_rows = int(kept["traffic"][1, -1])
        kept |= {name: x.new_empty(num_rows, self.spec.width(name)) for name in ("x_rows", "a")}
        if (z := tensors.get("z")) is None:
            z = x.new_empty(num_rows if link else ids.numel(), self.shape.z_width)
            z[num_rows:] = 0
        buffers = tensors | kept | {"x": x.index_select(0, kept["row_token"]), "z": z[:num_rows]}
        skipped = ("up_proj",) if "z" in tensors else ()
        return kept | {"z": z, "returned": self._run("forward", buffers, "y", skipped, link)}

    def _backward(self, tensors: Tensors, link: Link | None) -> None:
        dy, weights, route_row = tensors["dy"], tensors["weights"], tensors["route_row"]
        same_row = route_row[:, :, None] == route_row[:, None, :]
        row_weights = weights.new_empty(len(tensors["row_token"]) + 1)
        row_weights[route_row] = torch.where(same_row, weights[:, None, :], 0).sum(2)
        sent = dy.index_select(0, tensors["row_token"]).mul_(row_weights[:-1, None])
        skipped = WEIGHT_GRADS if GRADS.isdisjoint(tensors) else ()
        dx_rows = self._run("backward", tensors | {"dy": sent}, "dx", skipped, link)
        if self.signature.part != "wgrad":
            # Routes that were merged share a row, which already holds the sum of their gradients.
            once = route_row.masked_fill(same_row.tril(-1).any(2), -1)
            tensors["dx"].copy_(sum_routes(dx_rows, once, None))
            wide = dy.float()
            dots = [(wide * tensors["returned"][rows]).sum(1) for rows in route_row.unbind(1)]
            tensors["dweights"].copy_(torch.stack(dots, 1)).masked_fill_(route_row < 0, 0)

    def _run(
        self,
        direction: Direction,
        buffers: Tensors,
        result: str,
        skipped: tuple[str, ...],
        link: Link | None,
    ) -> Tensor:
        """Returns the experts' results for this rank's rows, and a row of zeros."""
        rows = buffers["x"].new_empty(int(buffers["traffic"][0, -1]) + 1, self.spec.hidden_size)
        rows[-1] = 0
        self.run_pass(direction, buffers | {result: rows}, skipped, link)
        return rows


class _Executable(AscendExecutable[tuple[Plan[AscendMoe], Workspace]]):
    def __init__(self, kernels: AscendKernels, shape: MoeSpec, signature: PassSignature) -> None:
        self._kernels = kernels
        spec = kernels.fit(ascend_spec(shape, signature), signature.device)
        super().__init__(spec, shape, signature)

    def bind_pass(self, plan: Plan[AscendMoe]) -> tuple[Plan[AscendMoe], Workspace]:
        names, dtype = TRANSIENT[plan.direction], getattr(torch, self.shape.dtype)

        def shapes(num_rows: int) -> Shapes:
            return {name: ((num_rows, plan.spec.width(name)), dtype) for name in names}

        return plan, Workspace(self.signature.device, shapes, shared_storage(plan, names))

    def run_pass(
        self, direction: Direction, buffers: Tensors, skipped: tuple[str, ...], link: Link | None
    ) -> None:
        (plan, workspace), (sent, received) = self.bound(direction), buffers["traffic"].tolist()
        buffers = workspace.allocate(received[-1], buffers).views(buffers)
        rows = (
            Traffic(sent, received, self.spec.ep),
            buffers["expert_counts"],
            link and link.group,
        )
        self._kernels.run(
            AscendBuffers(plan, buffers, self.shape, *rows, self.signature.accumulate, skipped)
        )
