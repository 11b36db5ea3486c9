"""One rank's MoE plans: their order, their cache, and that backends follow them."""

from dataclasses import replace

import pytest
import torch

from tileweave_kernels.common import moe_program
from tileweave_kernels.torch.moe import launch as torch_moe
from tileweave_plan import token_bucket
from tileweave_plan.moe import Extent, MoeSpec, MoeSplit, cpu_split, plan_moe, plan_parallel_moe
from tileweave_testing.moe_cases import moe_case

SPLIT = MoeSplit(8, 16, 24, 12, 32, Extent(16, 40), Extent(24, 16), combine=5, lag=2, group=3)
COPIES = frozenset({"x_rows", "dy_rows", "x_rows_again"})


def test_token_counts_of_one_bucket_share_a_plan():
    specs = [MoeSpec(token_bucket(tokens), 64, 32, 4, 2) for tokens in (33, 64, 65)]
    first, second, third = (plan_moe(spec, cpu_split(spec), "forward") for spec in specs)
    assert first is second
    assert first is not third


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("copies", [frozenset(), COPIES])
def test_every_event_has_fired_before_a_task_that_waits_for_it(direction, copies):
    plan = plan_moe(MoeSpec(32, 64, 32, 4, 2), replace(SPLIT, copies=copies), direction)
    counts = [0] * len(plan.events)
    for task in plan.tasks:
        assert all(counts[event] == plan.events[event].threshold for event in task.waits)
        for event in task.signals:
            counts[event] += 1


@pytest.mark.parametrize("copies", [frozenset(), COPIES])
def test_the_torch_backend_runs_an_sm90_plan(monkeypatch, copies):
    monkeypatch.setattr(torch_moe, "cpu_split", lambda _: replace(SPLIT, copies=copies))
    case = moe_case(29, lowest_id=-1)
    case.check(case.run(backend="torch"))


def test_the_backend_does_only_what_the_plan_lists(monkeypatch):
    def without_expert_3(*arguments):
        plan = plan_parallel_moe(*arguments)
        tasks = tuple(t for t in plan.tasks if (t.op, t.tile.expert) != ("w2_grad", 3))
        return replace(plan, queues=(replace(plan.queues[0], tasks=tasks),))

    monkeypatch.setattr(moe_program, "plan_parallel_moe", without_expert_3)
    case = moe_case(29)
    main_grads = [torch.zeros_like(weight) for weight in case.experts]
    case.start(backend="torch", main_grads=main_grads)[0].backward(case.dy)
    assert main_grads[1].flatten(1).any(1).tolist() == [True, True, True, False]
