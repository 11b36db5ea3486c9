"""Runs a MoE plan as its only worker, task after task."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tileweave_kernels import observe
from tileweave_kernels.moe_interface import Launch, MoeInputs, MoeProgram, WeightGrads
from tileweave_kernels.torch.moe_passes import BackwardPass, ForwardPass
from tileweave_kernels.torch.moe_routing import build_routing, routing_size
from tileweave_plan import Plan
from tileweave_plan.moe import MoeSpec, MoeSplit, cpu_split, plan_moe


def _run(plan: Plan, state: ForwardPass | BackwardPass) -> None:
    times = observe.run_tasks(plan, state.run, state.inputs.x.device)
    if times is not None:
        counts = [rows.stop - rows.start for rows in state.routing.expert_rows]
        observe.report(
            plan, plan.tasks, times, counts, state.tensors, state.inputs.experts, state.weight_grads
        )


@dataclass(frozen=True)
class TorchMoeProgram:
    """Any split will do, so the plans of the `sm90` target run here too."""

    spec: MoeSpec
    split: MoeSplit

    def route(self, topk_ids: Tensor) -> Tensor:
        return build_routing(topk_ids, self.spec.num_experts)

    def forward(self, inputs: MoeInputs, z: Tensor | None) -> Tensor:
        plan = plan_moe(self.spec, self.split, "forward")
        state = ForwardPass(plan, inputs, z)
        _run(plan, state)
        return state.y

    def backward(
        self, inputs: MoeInputs, z: Tensor, dy: Tensor, weight_grads: WeightGrads | None
    ) -> tuple[Tensor, Tensor]:
        plan = plan_moe(self.spec, self.split, "backward")
        state = BackwardPass(plan, inputs, z, dy, weight_grads)
        _run(plan, state)
        return state.dx, state.dweights


class TorchMoe:
    def routing_size(self, num_routes: int, num_experts: int) -> int:
        return routing_size(num_routes, num_experts)

    def program(self, spec: MoeSpec, device: torch.device, launch: Launch) -> MoeProgram:
        return TorchMoeProgram(spec, cpu_split(spec))
