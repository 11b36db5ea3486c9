"""The native MoE's plans for many workers."""

import runpy
from pathlib import Path

import pytest
import torch

from tileweave_kernels.common.step import random_step, run_step
from tileweave_kernels.native.moe.split import native_split
from tileweave_kernels.torch.moe import TorchMoeProgram
from tileweave_plan.moe import (
    Addition,
    MoeSpec,
    ParallelMoe,
    cpu_split,
    plan_moe,
    plan_parallel_moe,
)
from tileweave_plan.verify import verify
from tileweave_testing.ep_cases import SplitCase
from tileweave_testing.moe_cases import assert_same_bits
from tileweave_testing.ranks import run_ranks

SPEC = MoeSpec(128, 130, 70, 3, 2, "float32", gate_up=Addition(True, 2), down=Addition(rank=3))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_sliced_plans_are_safe(direction):
    split = native_split(SPEC, 64)
    assert split.num_slices > 2
    verify([plan_moe(SPEC, split, direction)])
    for transport in ("push", "pull"):
        problem = ParallelMoe(SPEC, split, 2, 512, transport)
        verify([plan_parallel_moe(problem, direction, rank) for rank in (0, 1)])


@pytest.mark.parametrize("transport", ["push", "pull"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_peers_events_have_the_same_numbers_for_any_thread_count(direction, transport):
    spec, found = MoeSpec(256, 1024, 1024, 24, 2), []
    for num_workers in (1, 256):
        problem = ParallelMoe(spec, native_split(spec, num_workers), 2, 1024, transport)
        plan = plan_parallel_moe(problem, direction, 0)
        found.append({n: plan.events[n] for task in plan.tasks for n in task.peer_signals})
    assert found[0] == found[1]


def test_the_torch_backend_runs_them():
    sliced, whole = (
        run_step(TorchMoeProgram(SPEC, split).run, random_step(SPEC, torch.device("cpu")))
        for split in (native_split(SPEC, 64), cpu_split(SPEC))
    )
    torch.testing.assert_close(sliced, whole, rtol=1e-4, atol=1e-4)


def with_unlike_thread_counts(rank):
    case = SplitCase([200, 150], hidden=130, width=70)
    for transport in ("push", "pull"):
        torch.set_num_threads(1)
        expected = case.own.finish(*case.start(backend="native", transport=transport))
        torch.set_num_threads(32 if rank else 2)
        results = case.own.finish(*case.start(backend="native", transport=transport))
        assert_same_bits(results, expected)
        case.check(results)


def test_ranks_may_have_different_thread_counts():
    run_ranks(2, with_unlike_thread_counts)


@pytest.mark.full
def test_in_the_simulator_64_workers_stay_busy():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools/simulate_cores.py"))
    for name, spec in tool["SPECS"].items():
        for kind, shares in tool["routings"](spec.num_experts).items():
            assert tool["busy"](spec, shares) >= 0.8, (name, kind)
