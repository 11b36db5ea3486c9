"""Backends get the planner's answer on shared storage, and it holds in any order of tasks."""

import random
from dataclasses import replace

import pytest
import torch

from tileweave_kernels.common import moe_program
from tileweave_kernels.common.moe import PassSignature, Stack
from tileweave_kernels.common.workspace import Workspace
from tileweave_kernels.torch.moe import launch as torch_moe
from tileweave_kernels.triton.moe.stages import fit_tiling, split_of
from tileweave_kernels.triton.tile_table import KINDS, built_in_table
from tileweave_plan.ascend import AscendMoe, plan_ascend_moe
from tileweave_plan.moe import MoeSpec, ParallelMoe, plan_moe, plan_parallel_moe
from tileweave_plan.reuse import lifetimes, shared_storage
from tileweave_plan.table import launch_order
from tileweave_plan.verify import verify
from tileweave_testing.moe_cases import moe_case
from tileweave_testing.plan_cases import BLOCKS, DIRECTIONS, SHAPE, change_task, find

SHAPES = dict.fromkeys(("x_rows", "y_rows", "dy_rows", "dx_rows"), (64, 24)) | {"a": (64, 24)}
LIKE = torch.empty(0)
FORWARD = plan_moe(SHAPE, BLOCKS, "forward")


def buffers_of(shapes, *how, dtypes=None, **results):
    layouts = {
        name: (shape, (dtypes or {}).get(name, torch.float32)) for name, shape in shapes.items()
    }
    sizes = {name: result.nbytes for name, result in results.items()}
    views = (
        Workspace(LIKE.device, lambda _: layouts, *how, results=sizes)
        .allocate(1, results)
        .views(results)
    )
    return {name: views[name] for name in shapes}


def allocate(plan, shapes):
    written = [name for op in plan.ops for name in op.writes if name in shapes]
    return buffers_of({name: shapes[name] for name in written}, shared_storage(plan, written))


def num_storages(plan, shapes=SHAPES):
    return len({tensor.data_ptr() for tensor in allocate(plan, shapes).values()})


def test_only_what_is_proved_is_shared():
    buffers = allocate(FORWARD, SHAPES)
    assert buffers.keys() == {"x_rows", "y_rows", "a"}
    assert buffers["y_rows"].data_ptr() == buffers["x_rows"].data_ptr() != buffers["a"].data_ptr()
    assert num_storages(change_task(FORWARD, find(FORWARD, "down_proj"), waits=())) == 3
    assert num_storages(replace(FORWARD, spec="a third party's")) == 3
    assert num_storages(plan_moe(SHAPE, BLOCKS, "backward"), SHAPES) == 2


def test_the_proof_is_made_once_for_a_token_bucket(monkeypatch):
    moe_case(20).run(backend="torch")
    monkeypatch.setattr(moe_program, "shared_storage", None)
    case = moe_case(29)
    case.check(case.run(backend="torch"))


def shuffled(plan, generator):
    """The plan in a random order that its events allow."""
    missing, left, order = [event.threshold for event in plan.events], list(plan.tasks), []
    while left:
        task = generator.choice([t for t in left if not any(missing[e] for e in t.waits)])
        left.remove(task)
        order.append(task)
        for event in task.signals:
            missing[event] -= 1
    return replace(plan, queues=(replace(plan.queues[0], tasks=tuple(order)),))


@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_an_sm90_plan_matches(monkeypatch, seed):
    generator = random.Random(seed)
    monkeypatch.setattr(torch_moe, "cpu_split", lambda spec: BLOCKS)
    monkeypatch.setattr(
        moe_program, "plan_parallel_moe", lambda *key: shuffled(plan_parallel_moe(*key), generator)
    )
    case = moe_case(29, 24, 12, 3, lowest_id=-1, seed=seed)
    case.check(case.run(backend="torch"))


@pytest.mark.parametrize("kind", KINDS)
def test_every_shipped_tiling_verifies_and_shares_its_copy_of_x(kind):
    spec = MoeSpec(512, 600, 300, num_experts=3, top_k=2)
    split = split_of(fit_tiling(built_in_table()[kind], spec))
    for direction in DIRECTIONS:
        verify(plan_moe(spec, split, direction))
    buffers = allocate(plan_moe(spec, split, "forward"), SHAPES)
    assert (buffers.get("x_rows", LIKE).data_ptr() == buffers["y_rows"].data_ptr()) == (
        "x_rows" in split.copies
    )


@pytest.mark.parametrize(
    ("planner", "spec"),
    [
        (plan_ascend_moe, AscendMoe(1, 2, 2, 8, 1, ep=8, num_cube_cores=1)),
        (plan_parallel_moe, ParallelMoe(SHAPE, BLOCKS, 8, 40, "push")),
    ],
)
def test_the_proof_keeps_other_ranks_plans_out_of_the_cache(planner, spec):
    """In a large group they would push this rank's out, and each step would prove it anew."""
    plan = planner(spec, "backward", 0)
    before = planner.cache_info()
    allocate(plan, SHAPES)
    assert planner.cache_info() == before


@pytest.mark.parametrize("seed", range(20))
def test_no_launch_writes_over_what_a_later_one_needs(seed):
    generator = random.Random(seed)
    plan = plan_moe(SHAPE, BLOCKS, "backward")
    ops = sorted(plan.ops, key=lambda op: launch_order(plan).index(op.name))
    written = [name for op in ops for name in op.writes]
    sizes = {name: (generator.choice([1, 3, 40, 41, 90]), 24) for name in written}
    kept = {name: torch.empty(sizes.pop(name)) for name in ("dw1", "dw2", "dx", "dweights")}
    spare = {"dw1": kept["dw1"], "dw2": kept["dw2"].mT}
    buffers = buffers_of(sizes, {}, lifetimes(plan), dtypes={"dz": torch.half}, **spare) | kept
    assert {name: buffers[name].shape for name in sizes} == sizes
    assert buffers["dz"].dtype == torch.half
    for op in ops:
        for name in op.writes:
            buffers[name].fill_(written.index(name))
        for name in {*op.reads, *op.writes} & {*written}:
            assert (buffers[name] == written.index(name)).all(), (op, name)
    assert all((kept[name] == written.index(name)).all() for name in kept)
    assert all(tensor.data_ptr() % 16 == 0 for tensor in buffers.values())


def test_launches_share_idle_buffers_and_unwritten_results():
    plan, whole = plan_moe(SHAPE, BLOCKS, "backward"), torch.empty(4, 64, 48)
    shapes = dict.fromkeys(("dy_rows", "dx_rows"), (64, 24))

    def addresses(**results):
        return {t.data_ptr() for t in buffers_of(shapes, {}, lifetimes(plan), **results).values()}

    assert len(addresses()) == 1
    assert addresses(dw1=whole) == {whole.data_ptr()}


@pytest.mark.parametrize(
    ("strides", "is_used"), [((576, 24, 1), True), ((576, 1, 24), True), ((600, 24, 1), False)]
)
def test_a_gradient_with_gaps_holds_no_buffer(strides, is_used):
    spec = MoeSpec(16, 24, 12, 300, 1, "float32")
    stacks = (Stack("dw1", strides, torch.float32, 0),)
    signature = PassSignature("backward", LIKE.device, stacks, None, None, None)
    hosts = (
        torch_moe.TorchMoeExecutable(spec, BLOCKS, signature, True).workspace.placement(16).hosts
    )
    assert ("dw1" in hosts) == is_used
