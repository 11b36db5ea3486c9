"""The packed table says what the plan says, and the shortcuts that workers take keep its events."""

import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc.graph import MhcSpec
from tileweave_plan.moe import ParallelMoe, plan_moe, plan_parallel_moe
from tileweave_plan.moe.empty_blocks import skipping_empty_blocks
from tileweave_plan.moe.launches import GATE, staged_launches
from tileweave_plan.table import launch_order, task_table
from tileweave_plan.verify import verify
from tileweave_testing.plan_cases import BLOCKS, COPIES, DIRECTIONS, FP8, LORA, SHAPE, every_kind

directions = pytest.mark.parametrize("direction", DIRECTIONS)
shapes = pytest.mark.parametrize("shape", [SHAPE, LORA, FP8])
copying = pytest.mark.parametrize("copies", [frozenset(), frozenset({"dy_rows"}), COPIES])


@directions
@pytest.mark.parametrize("kind", ["cpu moe", "sm90 moe", "cpu pull", "sm90 push", "native mhc"])
def test_a_table_is_the_same_from_the_schedule_and_from_the_tasks(kind, direction):
    plan = every_kind(direction)[kind][-1]
    copied = pickle.loads(pickle.dumps(plan))
    assert copied.tasks == plan.tasks
    assert np.array_equal(task_table(copied), task_table(plan))


@directions
@copying
@shapes
def test_without_the_empty_blocks_every_wait_is_for_all_that_signal(direction, copies, shape):
    plan = plan_moe(shape, replace(BLOCKS, copies=copies), direction)
    table = skipping_empty_blocks(plan)
    for in_use in range(plan.spec.num_blocks + 1):
        running = table[table["block"] < in_use]
        signals = Counter(running["signals"].ravel().tolist())
        for counter, threshold, per_block in running["waits"].ravel().tolist():
            assert not counter or signals[counter] == threshold + per_block * in_use


def assert_satisfies_every_event(plan, order):
    counts = Counter()
    assert sorted(order) == sorted(op.name for op in plan.ops)
    for op in order:
        tasks = [task for task in plan.tasks if task.op == op]
        assert all(counts[e] == plan.events[e].threshold for task in tasks for e in task.waits)
        counts.update(event for task in tasks for event in task.signals)


@directions
@copying
@shapes
def test_one_launch_for_each_moe_op_satisfies_every_event(direction, copies, shape):
    plan = plan_moe(shape, replace(BLOCKS, copies=copies), direction)
    assert_satisfies_every_event(plan, launch_order(plan))


def run_staged(plan, counts):
    """Yields whenever a peer could go on. A task must find fired what its record leaves out."""
    own, thresholds = counts[plan.rank], [event.threshold for event in plan.events]
    launches = staged_launches(plan)
    ran = [i for _, table, order in launches for i in order[table["op"] != GATE].tolist()]
    assert sorted(ran) == list(range(len(plan.tasks)))
    for op, table, order in launches:
        at_launch = own.copy()
        for record, task in zip(table, map(plan.tasks.__getitem__, order), strict=True):
            kept = set() if op else {counter - 1 for counter in record["waits"]["counter"]} - {-1}
            while any(own[event] < thresholds[event] for event in kept):
                yield "waits"
            if record["op"] != GATE:
                assert all(at_launch[e] == thresholds[e] for e in set(task.waits) - kept), task
                own.update(task.signals)
                counts[task.tile.peer].update(task.peer_signals)
            yield "ran"


@directions
@pytest.mark.parametrize("transport", ["push", "pull"])
@pytest.mark.parametrize("fastest", range(3))
@pytest.mark.parametrize("shape", [SHAPE, LORA, FP8], ids=["plain", "lora", "fp8"])
def test_staged_launches_between_ranks_satisfy_every_event(direction, transport, fastest, shape):
    """One rank runs as far ahead as its launches let it, and each has a single worker."""
    spec, counts = ParallelMoe(shape, BLOCKS, 3, 70, transport), [Counter() for _ in range(3)]
    ranks = [run_staged(plan_parallel_moe(spec, direction, r), counts) for r in range(3)]
    ranks = ranks[fastest:] + ranks[:fastest]
    while any(next(rank, None) == "ran" for rank in ranks):
        pass
    assert [next(rank, "ended") for rank in ranks] == ["ended"] * 3


@directions
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    "form", [{}, {"opens": True}, {"norm": False}, {"closes": True, "norm": False}]
)
def test_one_launch_for_each_mhc_op_satisfies_every_event(direction, dtype, shifted, form):
    spec = MhcSpec(512, 600, shifted=shifted, dtype=dtype, **form)
    plan = plan_mhc(spec, direction, "sm90")
    assert_satisfies_every_event(plan, [op.name for op in plan.ops])
    verify(plan_mhc(spec, direction, "native"))
