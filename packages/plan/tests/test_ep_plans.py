"""The order of the tasks that move rows between ranks."""

from dataclasses import replace

import pytest

from tileweave_kernels.common.link import window_fields
from tileweave_plan.moe import (
    Activation,
    Addition,
    CollectiveMoe,
    MoeSpec,
    ParallelMoe,
    cpu_split,
    plan_collective_moe,
    plan_moe,
    plan_parallel_moe,
)
from tileweave_plan.verify import verify

SHAPE = MoeSpec(32, 64, 32, 3, 2)
SPLITS = {
    "cpu": cpu_split(SHAPE),
    "sm90": replace(cpu_split(SHAPE), block_rows=16, up_proj=16, combine=8, group=2, lag=2),
}


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("transport", ["push", "pull"])
@pytest.mark.parametrize("target", SPLITS)
def test_senders_rotate_and_every_task_follows_its_producers(target, transport, direction):
    spec = ParallelMoe(SHAPE, SPLITS[target], 3, 80, transport)
    plans = [plan_parallel_moe(spec, direction, rank) for rank in range(3)]
    verify(plans)
    counts = [[0] * len(plans[0].events) for _ in plans]
    for tasks in zip(*(plan.tasks for plan in plans), strict=True):
        if tasks[0].op in ("dispatch", "redispatch", "combine"):
            assert sorted(task.tile.peer for task in tasks) == [0, 1, 2]
        for rank, task in enumerate(tasks):
            assert all(counts[rank][e] == plans[rank].events[e].threshold for e in task.waits)
        for rank, task in enumerate(tasks):
            for event in task.signals:
                counts[rank][event] += 1
            for event in task.peer_signals:
                counts[task.tile.peer][event] += 1
    # Counters are zeroed between passes, so no signal from a peer may still be on its way.
    sent = {event for task in plans[0].tasks for event in task.peer_signals}
    assert sent <= {event for task in plans[0].tasks for event in task.waits}


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "form",
    [
        (Activation(interleaved=True), Addition(True, 70), Addition(True, 2)),
        (Activation("gelu"), Addition(rank=4), Addition(True)),
        (Activation(), Addition(True), Addition(rank=4)),
        (Activation(), Addition(), Addition(), "blockwise"),
        (Activation(interleaved=True), Addition(True), Addition(True), "blockwise"),
    ],
)
def test_plans_with_biases_lora_or_fp8_are_safe_on_every_transport(form, direction):
    shape = MoeSpec(16, 64, 32, 2, 2, "bfloat16", *form)
    verify([plan_collective_moe(CollectiveMoe(shape, 2, 2), direction, rank) for rank in (0, 1)])
    for split in SPLITS.values():
        verify(plan_moe(shape, split, direction))
        for transport in ("push", "pull"):
            spec = ParallelMoe(shape, split, 2, 40, transport)
            plans = [plan_parallel_moe(spec, direction, rank) for rank in (0, 1)]
            verify(plans)
            counters, _ = window_fields(shape, 2, True, 16, 40)["counters"]
            assert len(plans[0].events) < counters[0]


@pytest.mark.parametrize(("num_experts", "num_chunks"), [(1, 4), (4, 4), (16, 2), (32, 1)])
def test_the_next_chunk_is_on_its_way_while_one_computes(num_experts, num_chunks):
    spec = CollectiveMoe.of(MoeSpec(4096, 7168, 2048, num_experts, 8), 256 // num_experts)
    assert spec.num_chunks == num_chunks
    order = [(task.op, task.tile.row) for task in plan_collective_moe(spec, "forward").tasks]
    for chunk in range(1, num_chunks):
        assert order.index(("dispatch", chunk)) < order.index(("experts", chunk - 1))
        assert order.index(("combine", chunk - 1)) < order.index(("experts", chunk))
