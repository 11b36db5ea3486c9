"""Storage is shared where that is safe, and the answer changes with the plan."""

from dataclasses import replace

import pytest

from tileweave_plan import Op, Task, Tile
from tileweave_plan.ascend import AscendMoe, plan_ascend_group
from tileweave_plan.reuse import StorageReuse
from tileweave_testing.plan_cases import (
    change_task,
    edit_queue,
    every_kind,
    find,
    shift_threshold,
    swap_tasks,
    with_plan,
)

PLANS = plan_ascend_group(AscendMoe(), "backward")
PLAN = PLANS[1]


def obstacle(plans):
    reuse = StorageReuse(plans)
    answer = reuse.obstacle("dy_rows", "dx_rows")
    assert ("dx_rows" in reuse.hosts()) == (answer is None)
    return answer


def test_the_default_backward_writes_dx_over_received_dy():
    reuse = StorageReuse(PLANS)
    assert reuse.hosts() == {"dx_rows": "dy_rows"}
    memory = reuse.memory(reuse.hosts())
    assert memory.without_reuse - memory.with_reuse == 8 * 4 * 2048 * 7168 * 2
    assert "may write dy_rows" in reuse.obstacle("dx_rows", "dy_rows")
    assert "one shape" in reuse.obstacle("da", "dz")


def test_another_order_refuses():
    assert "w2_grad(" in obstacle(
        plan_ascend_group(AscendMoe(backward_interleave=False), "backward")
    )
    places = [find(PLAN, op, expert=7, column=3) for op in ("w2_grad", "act_grad")]
    answer = obstacle(with_plan(PLANS, swap_tasks(PLAN, *places)))
    assert "w2_grad(row=0, column=3, expert=7" in answer


def test_another_event_refuses():
    assert "act_grad[2]" in obstacle(with_plan(PLANS, shift_threshold(PLAN, "act_grad[2]", -1)))
    hasty = change_task(PLAN, find(PLAN, "gate_grad", expert=7), waits=())
    assert "gate_grad(row=0, column=0, expert=7" in obstacle(with_plan(PLANS, hasty))


def with_reader(plan, declared):
    plan = edit_queue(plan, 1, lambda tasks: tasks.insert(600, Task("audit", Tile(), (*range(8),))))
    return replace(plan, ops=plan.ops + (Op("audit", "vector", ("dy_rows",), ()),) * declared)


@pytest.mark.parametrize("declared", [False, True])
def test_another_reader_refuses(declared):
    assert "audit" in obstacle([with_reader(plan, declared) for plan in PLANS])


def test_what_the_backward_needs_is_never_overwritten():
    reuse = StorageReuse(plan_ascend_group(AscendMoe(), "forward"))
    assert reuse.obstacle("x_rows", "y_rows") == "x_rows is still needed after the pass"
    with pytest.raises(ValueError, match="writes no 'dy_rows'"):
        reuse.obstacle("dy_rows", "y_rows")


def test_on_sm90_dx_overwrites_dy_only_if_it_waits_for_w2_grad():
    assert StorageReuse(every_kind("forward")["sm90 moe"]).hosts() == {"y_rows": "x_rows"}
    [plan] = every_kind("backward")["sm90 moe"]
    assert "w2_grad(" in obstacle(plan)

    event, count = len(plan.events), sum(task.op == "w2_grad" for task in plan.tasks)

    def rewire(task):
        return task._replace(
            signals=task.signals + (event,) * (task.op == "w2_grad"),
            waits=task.waits + (event,) * (task.op == "gate_grad"),
        )

    tasks = sorted(map(rewire, plan.tasks), key=lambda task: task.op in ("gate_grad", "combine"))
    events = (*plan.events, plan.events[0]._replace(name="dw2", threshold=count))
    patient = replace(plan, events=events, queues=(replace(plan.queues[0], tasks=tuple(tasks)),))
    assert obstacle(patient) is None
