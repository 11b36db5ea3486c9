"""The two ways to start a plan. Each works out once all that does not change from call to call."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tileweave_kernels import observe
from tileweave_kernels.moe_program import Pass
from tileweave_kernels.status import DeferredError
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.moe import binding, group, parallel_table, parallel_workers, workers
from tileweave_kernels.triton.moe.binding import Buffers, Call
from tileweave_kernels.triton.moe.stages import OPERANDS, Megakernel, Variant, stages_of
from tileweave_kernels.triton.moe.task_table import TaskTable, build_task_table
from tileweave_kernels.triton.moe.tiling import Tiling
from tileweave_kernels.triton.offline import gpu_of
from tileweave_kernels.triton.relaunch import launch, signature, through_triton
from tileweave_plan import Plan
from tileweave_plan.moe import SplitMoe

MAX_POLLS = 2**25
"""A poll takes about half a microsecond, and the longest task a few milliseconds."""


def _describe_failure(details: Sequence[int]) -> Exception:
    kind, task, event, count, threshold = details[:5]
    if kind == workers.TILES_CHANGED.value:
        return RuntimeError(
            "the tile table changed between a MoE forward and its backward, so that backward "
            "computed nothing; call use_tile_table between steps"
        )
    return RuntimeError(
        f"task {task} of a MoE plan timed out waiting for event {event}, which had {count} of its "
        f"{threshold} signals; the results of that call are not valid"
    )


_FAILURE = DeferredError(_describe_failure)


class Launches(ABC):
    table: TaskTable

    def run(self, job: Pass, buffers: Buffers) -> Tensor | None:
        """Returns the times of the plan's tasks, if a profiler wants them."""
        call, tasks = binding.call_of(job), self.table.tasks
        binding.hold(tasks, self.table.cuts)
        times = observe.new_times(tasks.shape[0], tasks.device)
        weights = [t for name in ("w1", "w2", "dw1", "dw2") for t in buffers.get(name, ())]
        foreign = signature(call.routing, call.weights, call.x, call.z, call.dy, times, *weights)
        self._start(call, buffers, _FAILURE.record(tasks.device), times, (tasks.device, foreign))
        if times is None:
            return None
        in_plan_order = times.new_zeros((len(job.plan.tasks), 4))
        in_plan_order[torch.as_tensor(self.table.order, device=times.device)] = times
        return in_plan_order

    @abstractmethod
    def _start(
        self, call: Call, buffers: Buffers, record: Tensor, times: Tensor | None, key: Hashable
    ) -> None: ...


class StagedLaunches(Launches):
    def __init__(
        self, plan: Plan[SplitMoe], tiling: Tiling, variant: Variant, device: torch.device
    ) -> None:
        self.stages = [(stage, as_constants(stage)) for stage in stages_of(plan, tiling, variant)]
        self.table = build_task_table(plan, [stage.op for stage, _ in self.stages], True, device)
        self.copies = tiling.copies

    def _start(
        self, call: Call, buffers: Buffers, record: Tensor, times: Tensor | None, key: Hashable
    ) -> None:
        for stage, constants in self.stages:
            tasks = self.table.by_op[stage.op]
            operands = binding.operands_of(stage, buffers) if stage.op in OPERANDS else [None] * 3
            launch(
                workers.stage_kernel,
                tasks.shape[0],
                (key, constants, self.copies),
                *(call, call.x.shape[0], tasks, record, times, *operands, constants),
                num_warps=stage.warps,
                num_stages=stage.stages,
            )
            times = None if times is None else times[tasks.shape[0] :]


class MegakernelLaunch(Launches):
    def __init__(
        self, plan: Plan[SplitMoe], tiling: Tiling, variant: Variant, device: torch.device
    ) -> None:
        stages = sorted(
            stages_of(plan, tiling, variant), key=lambda stage: stage.op not in OPERANDS
        )
        self.table = build_task_table(plan, [stage.op for stage in stages], False, device)
        self.matmuls = [stage for stage in stages if stage.op in OPERANDS]
        self.constants = as_constants(
            Megakernel(tuple(stages), len(stages), tiling.block_rows, tiling.tma)
        )
        self.options = binding.megakernel_options(self.matmuls, tiling)
        self.num_workers = binding.WORKERS_AN_SM * gpu_of(device).num_sms

    def _start(
        self, call: Call, buffers: Buffers, record: Tensor, times: Tensor | None, key: Hashable
    ) -> None:
        table, counters = self.table, call.routing.new_zeros(self.table.num_counters)
        launch(
            workers.megakernel,
            self.num_workers,
            (key, self.constants, *self.options.values()),
            *(call, call.x.shape[0], table.tasks, record, times),
            *(table.cuts, table.tasks.shape[0], table.tail, counters, MAX_POLLS),
            *binding.megakernel_operands(self.matmuls, buffers),
            self.constants,
            **self.options,
        )


class ParallelLaunch(Launches):
    def __init__(self, plan: Plan, tiling: Tiling, variant: Variant, device: torch.device) -> None:
        stages = sorted(stages_of(plan, tiling, variant), key=lambda s: s.op not in OPERANDS)
        rows = parallel_table.encode(plan, [stage.op for stage in stages])
        self.tasks = torch.from_numpy(rows).to(device)
        self.matmuls = [stage for stage in stages if stage.op in OPERANDS]
        self.constants = as_constants(
            Megakernel(tuple(stages), len(stages), tiling.block_rows, tiling.tma)
        )
        pulls, backward = plan.spec.transport == "pull", plan.direction == "backward"
        self.group = as_constants(replace(group.group_of(plan), pulls=pulls, backward=backward))
        self.options = binding.megakernel_options(self.matmuls, tiling)
        self.num_workers = binding.WORKERS_AN_SM * gpu_of(device).num_sms

    def run(self, job: Pass, buffers: Buffers) -> Tensor | None:
        assert job.link is not None
        plan, tables, source = job.plan, group.Tables(*job.link.tables), binding.call_of(job)
        if plan.direction == "backward":
            group.open_backward(plan, job.link)
        binding.hold(self.tasks)
        times = observe.new_times(len(self.tasks), self.tasks.device)
        through_triton(
            parallel_workers.parallel_megakernel,
            (self.num_workers,),
            *(binding.owner_of(job, source, tables.owner), source),
            *(group.peers_of(job.link, plan.rank, tables), self.tasks, times),
            *(len(source.x), plan.spec.num_rows, len(self.tasks), plan.rank),
            group.milliseconds(job.link.timeout),
            *binding.megakernel_operands(self.matmuls, buffers),
            self.constants,
            self.group,
            **self.options,
        )
        return times

    def _start(self, *_: object) -> None:
        raise NotImplementedError
