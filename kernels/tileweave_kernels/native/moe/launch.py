"""Binds a MoE plan to a call's tensors and starts the native workers."""

import logging
from dataclasses import fields
from functools import cache, lru_cache

import torch
from torch import Tensor

from tileweave_kernels.common import observe
from tileweave_kernels.common.host_signals import HostSignals
from tileweave_kernels.common.link import Place
from tileweave_kernels.common.moe import Experts, Launch, MoeInputs, MoeProgram, WeightGrads
from tileweave_kernels.common.moe_executable import Pass, Program
from tileweave_kernels.common.sorted_rows import SortedRows
from tileweave_kernels.native.workers import run_plan
from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error
from tileweave_kernels.torch.moe.routing import check_ids, routing_of_sorted, routing_size
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe import Activation, Extent, MoeSpec, MoeSplit
from tileweave_plan.moe.activation import GATED
from tileweave_plan.moe.spec import RANK_TILE
from tileweave_plan.sizes import ceil_div
from tileweave_plan.table import task_table

_COLUMNS = 256
"""Of a tile: the most that the C++ matmul takes."""
_TOKENS = 64
_TASKS_AHEAD = 64
"""Of a consumer, so that even many workers seldom wait."""
_INPUTS = frozenset({"x", "weights", "dy"})
_MOST_ROUTES = 2**31 - 1

_operators = torch.ops.tileweave_native


def native_split(spec: MoeSpec) -> MoeSplit:
    """A task takes all of an expert's rows. Nothing depends on the threads, so no bit does."""
    tile = Extent(_COLUMNS, _COLUMNS)
    return MoeSplit(
        block_rows=None,
        up_proj=_COLUMNS // spec.activation.arity,
        down_proj=_COLUMNS,
        act_grad=_COLUMNS,
        gate_grad=_COLUMNS,
        w1_grad=tile,
        w2_grad=tile,
        combine=_TOKENS,
        lag=ceil_div(_TASKS_AHEAD, ceil_div(spec.hidden_size + spec.intermediate_size, _COLUMNS)),
    )


class NativeMoeProgram(Program):
    def __init__(self, spec: MoeSpec, place: Place | None = None, pairs: bool = False) -> None:
        """With `pairs`, BF16 values are multiplied as they are, and otherwise as FP32."""
        super().__init__(spec, native_split(spec), place)
        sizes = ("hidden_size", "intermediate_size", "num_experts", "top_k")
        self._numbers = {name: getattr(spec, name) for name in sizes} | {
            "gated_columns": self.split.up_proj,
            "columns": _COLUMNS,
            "ranks": RANK_TILE,
            "tokens": _TOKENS,
            "pulls": place is not None and place.transport == "pull",
            "pairs": pairs,
        }
        for number, addition in enumerate((spec.gate_up, spec.down), 1):
            self._numbers |= {f"scale{number}": addition.scale} if addition.rank else {}

    def route(self, topk_ids: Tensor) -> Tensor:
        num_routes, num_experts = topk_ids.numel(), self.num_ranks * self.spec.num_experts
        if num_routes > _MOST_ROUTES:
            raise ValueError(
                f"topk_ids has {num_routes} routes; pass at most {_MOST_ROUTES} a call"
            )
        table = topk_ids.new_empty(routing_size(num_routes, num_experts), dtype=torch.int32)
        if not _operators.route(topk_ids, table):
            check_ids(topk_ids, num_experts)
        return table

    def route_sorted(self, rows: SortedRows) -> Tensor:
        return routing_of_sorted(rows)

    def run(self, job: Pass) -> Tensor | None:
        plan, link, grads = job.plan, job.link, job.weight_grads
        kept = _INPUTS.union(link.windows[self.rank]) if link else _INPUTS
        fresh = {name: tensor for name, tensor in job.buffers.items() if name not in kept}
        others = job.buffers | job.experts | {"routing": job.routing}
        if grads:
            (others if grads.accumulate else fresh).update(
                {f"d{name}": grad for name, grad in grads.into.items()}
            )
        numbers = self._numbers | {
            **_numbers_of(job.activation),
            "accumulate": grads is not None and grads.accumulate,
            "sends_x": link is None or link.sends_x,
        }
        num_tasks = len(task_table(plan))
        if (times := observe.new_times(num_tasks, job.routing.device)) is not None:
            others["times"] = times
        if link is None:
            run_plan(_operators.moe, plan, fresh, others, numbers)
            return times
        done = job.routing.new_zeros(num_tasks, dtype=torch.bool)
        others |= {"agreed_counts": link.tables[0], "addresses": link.addresses, "done": done}
        signals = HostSignals(plan, link)
        while not run_plan(_operators.moe, plan, fresh, others, numbers):
            earliest = plan.tasks[int(done.byte().argmin())]
            for event in earliest.waits:
                signals.wait(earliest, event)
        signals.reset()
        return times


@lru_cache(maxsize=PLANS_KEPT)
def _numbers_of(activation: Activation) -> dict[str, float]:
    """What differs from plain SwiGLU: each number costs host time."""
    name, *others = fields(activation)
    numbers = {f.name: v for f in others if (v := getattr(activation, f.name)) != f.default}
    if activation.name != name.default:
        numbers |= {
            "function": [*GATED.values()].index(activation.function),
            "gated": activation.gated,
        }
    return numbers


def has_bf16_products() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


@cache
def _pairs_work() -> bool:
    """oneDNN may be limited to older instructions, so a small step has to match FP32 products."""
    if not has_bf16_products():
        return False
    spec, generator = MoeSpec(64, 75, 37, 1, 1), torch.Generator().manual_seed(0)
    shapes = ((53, 75), (1, 74, 75), (1, 75, 37), (53, 74))
    x, w1, w2, z = (torch.randn(s, generator=generator, device="cpu").bfloat16() for s in shapes)
    ids = x.new_zeros((53, 1), dtype=torch.int32)

    def step(pairs: bool) -> list[Tensor]:
        program, grads = NativeMoeProgram(spec, None, pairs), (w1.float(), w2.float())
        inputs = MoeInputs(x, ids.float() + 1, program.route(ids), Experts((w1,), w2), None)
        into = WeightGrads(Experts.from_tensors(grads, "EOI"), False)
        return [program.forward(inputs, z), *program.backward(inputs, z, x, into), *grads]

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


_program = lru_cache(maxsize=PLANS_KEPT)(NativeMoeProgram)


class NativeMoe:
    counts_on_device = False
    routing_size = staticmethod(routing_size)

    def program(self, spec: MoeSpec, device: torch.device, launch: Launch) -> MoeProgram:
        return self.linked_program(spec, device, None, launch)

    def linked_program(
        self, spec: MoeSpec, device: torch.device, place: Place | None, launch: Launch
    ) -> Program:
        pairs = spec.dtype == "bfloat16" and torch.backends.mkldnn.enabled and _pairs_work()
        return _program(spec, place, pairs)

    def sum_routes(self, rows: Tensor, route_row: Tensor, weights: Tensor | None) -> Tensor:
        y = rows.new_empty((len(route_row), rows.shape[1]))
        tensors = {"returned": rows, "route_row": route_row.int().contiguous(), "y": y}
        tensors |= {} if weights is None else {"weights": weights}
        _operators.sum_routes([*tensors], [*tensors.values()])
        return y
