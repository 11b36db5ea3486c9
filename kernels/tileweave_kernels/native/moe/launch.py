"""Binds a MoE plan to the C++ workers."""

import logging
from dataclasses import asdict
from functools import cache, lru_cache

import torch
from torch import Tensor

from tileweave_kernels.common import observe
from tileweave_kernels.common.host_signals import HostSignals
from tileweave_kernels.common.link import Link, window_fields
from tileweave_kernels.common.moe import (
    GRADS,
    UP_OF,
    Executable,
    LaunchMode,
    PassSignature,
    Tensors,
)
from tileweave_kernels.common.moe_program import MoeKernels, MoeProgram, PlanExecutable
from tileweave_kernels.common.routing import check_ids
from tileweave_kernels.common.step import random_step, run_step
from tileweave_kernels.common.workspace import Placement
from tileweave_kernels.native.build import has_micro_kernels
from tileweave_kernels.native.moe.split import native_split
from tileweave_kernels.native.workers import Function, Operand, rows, stack
from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe.activation import GATED
from tileweave_plan.moe.graph import ON_BLOCKS, layouts_of
from tileweave_plan.moe.packing import NIBBLE_VALUES
from tileweave_plan.moe.spec import RANK_TILE
from tileweave_plan.table import task_table


class NativeMoe(MoeKernels):
    def lacks(self, spec: MoeSpec, device: torch.device) -> str | None:
        return spec.fp8 and f"fp8={spec.fp8!r}; use backend='auto'"

    def program(self, spec: MoeSpec, device: torch.device, launch: LaunchMode) -> MoeProgram:
        return _program(spec)

    def sum_routes(
        self, rows: Tensor, route_row: Tensor, weights: Tensor | None, out: Tensor
    ) -> None:
        tensors = {"returned": rows, "route_row": route_row.int().contiguous(), "y": out}
        tensors |= {} if weights is None else {"weights": weights}
        _summing(rows.dtype, rows.shape[1], route_row.shape[1], len(tensors))(
            tensors, None, len(out)
        )


class NativeMoeProgram(MoeProgram):
    def __init__(self, spec: MoeSpec, pairs: bool | None = None) -> None:
        """With `pairs`, BF16 values are multiplied as they are, and otherwise as FP32. By default
        they are wherever that works."""
        super().__init__(spec)
        self._pairs = pairs

    def state(self) -> tuple[bool, int]:
        return torch._C._get_mkldnn_enabled(), torch.get_num_threads()

    def bind(self, signature: PassSignature) -> Executable:
        has_onednn, num_threads = self.state()
        if (pairs := self._pairs) is None:
            pairs = self.spec.dtype == "bfloat16" and has_onednn and _pairs_work()
        if not has_micro_kernels():  # The order of a BLAS's sums may follow the tasks' sizes.
            num_threads = 1
        return NativeMoeExecutable(self.spec, signature, pairs, num_threads)

    def transports(self, device: torch.device) -> tuple[str, ...]:
        return "push", "pull"


_program = lru_cache(PLANS_KEPT)(NativeMoeProgram)


class NativeMoeExecutable(PlanExecutable):
    def __init__(
        self, spec: MoeSpec, signature: PassSignature, pairs: bool, num_threads: int
    ) -> None:
        super().__init__(spec, split := native_split(spec, num_threads), signature)
        activation, sizes = spec.activation, ("hidden_size", "intermediate_size", "num_experts")
        numbers = {name: getattr(spec, name) for name in (*sizes, "top_k")} | {
            **{name: value or 0 for name, value in asdict(activation).items() if name != "name"},
            "limit": activation.limit or float("inf"),
            "function": [*GATED.values()].index(activation.function),
            "gated": activation.gated,
            "scale1": spec.gate_up.scale,
            "scale2": spec.down.scale,
            "gated_columns": split.up_proj,
            "columns": split.down_proj,
            "act_columns": split.act_grad,
            "grad_rows": split.w1_grad.rows,
            "grad_columns": split.w1_grad.columns,
            "ranks": RANK_TILE,
            "tokens": split.combine,
            "num_slices": split.num_slices,
            "slice_rows": split.slice_rows,
            "sliced_ops": sum(2**n for n, op in enumerate(self.plan.ops) if op.name in ON_BLOCKS),
            "pulls": self.plan.spec.transport == "pull",
            "pairs": pairs,
            "accumulate": signature.accumulate,
            "sends_x": signature.sends_x,
        }
        fresh = [
            "workspace",
            "y",
            "dx",
            *self.for_wgrad,
            *["z"] * (signature.direction == "forward"),
        ]
        fresh += [] if signature.accumulate else GRADS.intersection(self.stacks)
        tables = {}
        for name, packing in zip(("w1", "w2"), spec.packings, strict=True):
            for field in (
                ("block_rows", "block_columns", "by_columns", "high_first") if packing else ()
            ):
                numbers[f"{name}_{field}"] = getattr(packing, field)
            if packing and (values := NIBBLE_VALUES.get(packing.format)):
                tables[f"{name}_table"] = torch.tensor(values, dtype=torch.float32, device="cpu")
        self._run = Function("run_moe", self._operands(), numbers, self.plan, fresh, tables)
        ids = [rows("ids", signature.ids_dtype or torch.int32), rows("routing")]
        self._sort = Function("sort_routes", ids, {"num_experts": self.num_experts})

    def _operands(self) -> list[Operand]:
        signature, layouts = self.signature, layouts_of(self.plan.spec)
        names = ["x", "weights", "routing", *self.for_wgrad, *self.shapes(0)]
        if signature.direction == "forward":
            names += ["y", *["z"] * (signature.keep or signature.observed == "buffers")]
        else:
            names += ["dy", *["z", "dx", "dweights"] * (signature.part != "wgrad")]
        if signature.place:
            names += [
                *window_fields(self.spec, 1, False, 0, 0),
                "agreed_counts",
                "addresses",
                "done",
            ]
        operands = [
            rows(n, self.dtypes[n], layouts[n].halves * layouts[n].width)
            if n in layouts
            else rows(n)
            for n in names + ["times"] * bool(signature.observed)
        ]
        for name, strides, dtype, _ in signature.stacks:
            _, halves, height, width, _ = layouts[name.removesuffix("_scales").replace("up", "w1")]
            is_half = name.endswith("up") or UP_OF.get(name) in self.stacks
            operands.append(stack(name, dtype, height * (1 if is_half else halves), width, strides))
        return operands

    def sort(self, ids: Tensor) -> Tensor:
        table = ids.new_empty(2 * ids.numel() + self.num_experts, dtype=torch.int32)
        if not self._sort({"ids": ids, "routing": table}, None, 0, ids.numel()):
            check_ids(ids, self.num_experts)
        return table

    def launch(self, tensors: Tensors, placement: Placement, link: Link | None) -> Tensor | None:
        plan, sizes = self.plan, (tensors["x"].shape[0], tensors["weights"].numel())
        if self.signature.observed:
            tensors["times"] = observe.new_times(len(task_table(plan)), self.signature.device)
        if link is None:
            self._run(tensors, placement.addresses(tensors), *sizes)
            return tensors.get("times")
        done = tensors["done"] = tensors["x"].new_zeros(len(task_table(plan)), dtype=torch.bool)
        signals, addresses = HostSignals(plan, link), placement.addresses(tensors)
        while not self._run(tensors, addresses, sizes[0], link.num_rows):
            earliest = plan.tasks[int(done.byte().argmin())]
            for event in earliest.waits:
                signals.wait(earliest, event)
        signals.reset()
        return tensors.get("times")


@lru_cache(PLANS_KEPT)
def _summing(dtype: torch.dtype, hidden_size: int, top_k: int, num_operands: int) -> Function:
    operands = [rows(name, dtype, hidden_size) for name in ("returned", "y")]
    operands += [rows("route_row", torch.int32, top_k), rows("weights", torch.float32, top_k)]
    return Function("sum_routes", operands[:num_operands], {})


def has_bf16_products() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


@cache
def _pairs_work() -> bool:
    """oneDNN may be limited to older instructions, so a small step has to match FP32 products."""
    if not has_bf16_products():
        return False

    def step(pairs: bool) -> list[Tensor]:
        program = NativeMoeProgram(MoeSpec(53, 75, 37, 1, 1), pairs)
        return [*run_step(program.run, random_step(program.spec, torch.device("cpu"))).values()]

    try:
        with observe.paused():
            errors = map(relative_error, step(True), step(False))
        problem = None if max(errors) < TOLERANCE[torch.bfloat16] else "its results are wrong"
    except RuntimeError as error:
        problem = str(error)
    if problem:
        message = "backend 'native' multiplies BF16 as FP32, and not with its BF16 kernel: %s"
        logging.getLogger("tileweave").warning(message, problem)
    return problem is None
