"""The plan is what the backends run."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

import tileweave
from tileweave_kernels.common.mhc import MhcOptions, MhcSignature
from tileweave_kernels.common.signatures import forget_signatures
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.torch.mhc.launch import TorchMhc
from tileweave_kernels.triton import launcher
from tileweave_kernels.triton.mhc.launch import TritonMhc
from tileweave_kernels.triton.tile_table import write_table
from tileweave_plan import Plan, Queue
from tileweave_plan.mhc import plan_mhc, schedule_mhc
from tileweave_plan.mhc.footprints import stream_traffic
from tileweave_plan.mhc.graph import MhcSpec
from tileweave_plan.sizes import ceil_div
from tileweave_testing.accuracy import DEVICE
from tileweave_testing.mhc_cases import mhc_case


def side_traffic(plan):
    """What a GPU plan in BF16 moves beside the streams, as a count of BF16 values.

    "phi" is read again by every task that multiplies by it, and fits in L2. "sums" are the FP32
    shares of the projection and of the mixes' and phi's gradients, written and read once.
    """
    spec, moved = plan.spec, Counter()
    phi_size = spec.num_logits * spec.num_streams * spec.hidden_size
    for op in plan.ops:
        down = ceil_div(spec.num_tokens, op.rows or spec.num_tokens)
        token_sums = ceil_div(spec.hidden_size, op.columns) * spec.num_tokens * spec.num_logits
        projects, projects_back = "projection" in op.steps, "projection_grad" in op.steps
        moved["phi"] += down * phi_size * (2 * projects + projects_back)
        moved["sums"] += 4 * token_sums * (projects or projects_back)
        moved["sums"] += 4 * down * phi_size * ("phi_grad" in op.steps)
    return moved


def use_plans(monkeypatch, backend, make):
    monkeypatch.setattr(backend, "plan", lambda _, spec, direction, device: make(spec, direction))
    forget_signatures()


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
    bound = TritonMhc().bind(MhcSignature(plan.spec, MhcOptions(), direction, DEVICE, {}))
    grids = [bound.sizes(num_tokens)[kernel.num_programs.name] for kernel in bound.launches.kernels]
    assert [op.name for op, grid in zip(plan.ops, grids, strict=True) for _ in range(grid)] == tasks


@pytest.mark.skipif(str(DEVICE) != "cpu", reason="counts in Triton's interpreter")
@pytest.mark.parametrize("shifted", [False, True])
def test_the_counted_traffic_is_what_the_kernels_load_and_store(monkeypatch, shifted):
    buffers, moved, through_triton = {}, Counter(), launcher.through_triton

    def naming(kernel, grid, *arguments, **keywords):
        buffers.clear()
        named = zip(kernel.arg_names, arguments, strict=True)
        buffers.update({name: x for name, x in named if isinstance(x, torch.Tensor)})
        through_triton(kernel, grid, *arguments, **keywords)

    def counting(method, mask_at):
        def counted(self, pointers, *arguments):
            addresses = pointers.data[arguments[mask_at].data]
            for name, buffer in buffers.items():
                if len(addresses) and 0 <= int(addresses[0]) - buffer.data_ptr() < buffer.nbytes:
                    # The streams have a token axis and a hidden one.
                    is_stream = buffer.dim() > 1 and buffer.shape[:: buffer.dim() - 1] == (32, 128)
                    moved["streams" if is_stream else name] += len(addresses)
                    break
            return method(self, pointers, *arguments)

        return counted

    monkeypatch.setattr(launcher, "through_triton", naming)
    for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
        method = getattr(InterpreterBuilder, name)
        monkeypatch.setattr(InterpreterBuilder, name, counting(method, mask_at))
    spec = MhcSpec(32, 128, shifted=shifted)
    use_plans(monkeypatch, TritonMhc, lambda _, direction: plan_mhc(spec, direction, "sm90"))
    mhc_case(32, 128, shifted=shifted, dtype=torch.bfloat16, num_iters=1).run(backend="triton")
    plans = [plan_mhc(spec, direction, "sm90") for direction in ("forward", "backward")]
    side = sum(map(side_traffic, plans), Counter())
    assert moved["streams"] == 32 * 128 * sum(map(stream_traffic, plans))
    assert moved["packed_phi"] == side["phi"] + 2 * moved["phi"]  # Packing writes two halves.
    sums = 2 * (moved["projection_sums"] + moved["mix_sums"] + moved["phi_sums"])
    assert sums == pytest.approx(side["sums"], rel=0.01)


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
