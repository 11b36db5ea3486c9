"""The plan is what the backends run."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

import tileweave
from tileweave_kernels.mhc_interface import MhcOptions
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.torch.mhc import TorchMhc
from tileweave_kernels.triton.mhc.binding import bind
from tileweave_kernels.triton.mhc.launch import TritonMhc
from tileweave_kernels.triton.moe.tiling import write_table
from tileweave_plan import Plan, Queue
from tileweave_plan.mhc import plan_mhc, schedule_mhc
from tileweave_plan.mhc.footprints import stream_traffic
from tileweave_plan.mhc_graph import MhcSpec
from tileweave_testing.accuracy import DEVICE
from tileweave_testing.mhc_cases import mhc_case


def use_plans(monkeypatch, backend, make):
    monkeypatch.setattr(backend, "plan", lambda _, spec, direction, device: make(spec, direction))


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_torch_backend_runs_a_gpu_plan(monkeypatch, shifted, dtype):
    use_plans(monkeypatch, TorchMhc, lambda *key: plan_mhc(*key, "sm90"))
    case = mhc_case(70, 600, shifted=shifted, dtype=dtype, num_iters=2)
    case.check(case.run(backend="torch"))


def test_the_torch_backend_does_no_work_that_the_plan_leaves_out(monkeypatch):
    def without_a_task(spec, direction):
        plan = plan_mhc(spec, direction, "cpu")
        if direction == "forward":
            return plan
        tasks = [task for task in plan.tasks if (task.op, task.tile.row) != ("phi_grad", 1)]
        return replace(plan, queues=(Queue("workers", tuple(tasks)),))

    case = mhc_case(8, 16)
    expected = case.run(backend="torch", token_tile=4)
    use_plans(monkeypatch, TorchMhc, without_a_task)
    results = case.run(backend="torch", token_tile=4)
    assert [name for name in results if relative_error(results[name], expected[name])] == [
        "grad_phi"
    ]


def test_the_triton_backend_follows_another_split(monkeypatch):
    tiles = {
        "streams": {"columns": 32},
        "streams_grad": {"columns": 32},
        "parameter_grad": {"rows": 16},
        "mapping_grad": {"rows": 16},
    }

    def finer(spec, direction):
        ops = plan_mhc(spec, direction, "sm90").ops
        ops = tuple(replace(op, **tiles.get(op.name, {})) for op in ops)
        builder = schedule_mhc(spec, ops, tile_by_tile=False)
        return Plan("mhc", direction, "sm90", spec, ops, builder.events(), builder.queues())

    use_plans(monkeypatch, TritonMhc, finer)
    case = mhc_case(17, 150, 2, shifted=True, device=DEVICE, num_iters=1)
    case.check(case.run(backend="triton"))


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("num_tokens", [513, 1024])
def test_triton_launches_a_program_for_each_task_that_has_tokens(direction, num_tokens):
    plan = plan_mhc(MhcSpec(1024, 1536), direction, "sm90")
    rows = {op.name: op.rows or num_tokens for op in plan.ops}
    tasks = [task.op for task in plan.tasks if task.tile.row * rows[task.op] < num_tokens]
    launches = bind(plan, MhcOptions(), num_tokens, 90, 64).launches
    assert [launch.op for launch in launches for _ in range(launch.grid[0])] == tasks


@pytest.mark.skipif(str(DEVICE) != "cpu", reason="counts in Triton's interpreter")
@pytest.mark.parametrize("shifted", [False, True])
def test_the_counted_traffic_is_what_the_kernels_load_and_store(monkeypatch, shifted):
    """In FP16 and without a norm, only the streams have 16 bits."""
    moved = []

    def counting(method, mask_at):
        def counted(self, pointers, *arguments):
            if pointers.get_element_ty().is_fp16():
                moved.append(np.count_nonzero(arguments[mask_at].data))
            return method(self, pointers, *arguments)

        return counted

    for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
        method = getattr(InterpreterBuilder, name)
        monkeypatch.setattr(InterpreterBuilder, name, counting(method, mask_at))
    case = mhc_case(4, 32, shifted=shifted, norm=False, dtype=torch.float16, num_iters=1)
    case.run(backend="triton")
    spec = MhcSpec(4, 32, shifted=shifted, norm=False, dtype="float16")
    plans = [plan_mhc(spec, direction, "sm90") for direction in ("forward", "backward")]
    assert sum(moved) == 4 * 32 * sum(map(stream_traffic, plans))


@pytest.mark.parametrize("shifted", [False, True])
def test_longer_runs_give_the_same_results(tmp_path, shifted):
    write_table(tmp_path / "tiles.json", {}, "a test", mhc_run=128)
    case = mhc_case(35, 200, shifted=shifted, dtype=torch.bfloat16, device=DEVICE, num_iters=1)
    tileweave.use_tile_table(tmp_path / "tiles.json")
    try:
        case.check(case.run(backend="triton"))
        plan = TritonMhc().plan(MhcSpec(64, 200), "forward", torch.device(DEVICE))
        assert plan.spec.token_tile == 32
    finally:
        tileweave.use_tile_table(None)
