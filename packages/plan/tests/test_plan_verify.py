"""The verifier accepts every kind of plan, and catches seeded damage."""

import random
from dataclasses import replace
from itertools import combinations

import pytest

from tileweave_plan import Tile
from tileweave_plan.ascend import AscendMoe, plan_ascend_group
from tileweave_plan.geometry import geometry_of
from tileweave_plan.verify import UnsafePlanError, verify
from tileweave_testing.plan_cases import (
    DIRECTIONS,
    change_task,
    edit_queue,
    every_kind,
    find,
    shift_threshold,
    swap_tasks,
    with_plan,
)

PLANS = plan_ascend_group(AscendMoe(), "forward")
PLAN = PLANS[2]


def problems_of(plans):
    try:
        verify(plans)
    except UnsafePlanError as error:
        return error.problems
    return ()


def assert_caught(plan, kind, *names):
    problems = problems_of(with_plan(PLANS, plan))
    messages = "\n".join(problem.message for problem in problems if problem.kind == kind)
    assert messages, problems
    assert [name for name in names if name not in messages] == [], messages


def test_a_dropped_wait():
    plan = change_task(PLAN, find(PLAN, "up_proj", expert=3, column=5), waits=())
    reader = "up_proj(row=0, column=5, expert=3, peer=0) at cube[77] of rank 2"
    assert_caught(plan, "read", reader, "x_rows", "dispatch(")


def test_a_terminate_that_does_not_wait():
    assert_caught(change_task(PLAN, find(PLAN, "terminate"), waits=()), "read", "terminate(")


def test_a_threshold_that_is_too_low():
    plan = shift_threshold(PLAN, "dispatch[1]", -1)
    assert_caught(plan, "threshold", "dispatch[1] of rank 2", "63", "64", "dispatch(")


def test_a_threshold_that_is_too_high():
    plan = shift_threshold(PLAN, "swiglu[7]", 1)
    assert_caught(plan, "threshold", "swiglu[7] of rank 2")
    assert_caught(plan, "deadlock", "down_proj(", "64 of 65")


def test_swapped_entries_name_the_cycle_and_not_its_victims():
    plan = swap_tasks(PLAN, find(PLAN, "up_proj", expert=4), find(PLAN, "down_proj", expert=4))
    assert_caught(plan, "deadlock", "down_proj(row=0, column=0, expert=4", "swiglu(")
    assert len(problems_of(with_plan(PLANS, plan))) == 2


def test_a_deadlock_that_spans_ranks():
    plan = swap_tasks(PLAN, find(PLAN, "dispatch", expert=0, peer=1), find(PLAN, "terminate"))
    assert_caught(plan, "deadlock", "terminate(", "rank 2")


def test_a_tile_written_twice_and_one_not_at_all():
    twice = change_task(PLAN, find(PLAN, "down_proj", column=1), tile=Tile(0, 0, 0))
    assert_caught(twice, "coverage", "both write y_rows of rank 2", "cube[192]", "cube[193]")
    never = change_task(PLAN, find(PLAN, "swiglu", row=9), tile=Tile(10**6))
    assert_caught(never, "coverage", "no task writes a of rank 2 at row 1152")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"op": "relu"}, "not an op"),
        ({"waits": (33,)}, "names an event"),
        ({"signals": (-1,)}, "names an event"),
        ({"tile": Tile(peer=4)}, "names peer 4"),
    ],
)
def test_a_malformed_task(fields, message):
    assert_caught(change_task(PLAN, (1, 7), **fields), "structure", "vector[7] of rank 2", message)


def test_a_pass_ends_exactly_once():
    assert_caught(edit_queue(PLAN, 1, list.pop), "structure", "rank 2 has 0 terminate")
    twice = edit_queue(PLAN, 1, lambda tasks: tasks.append(tasks[-1]))
    assert_caught(twice, "structure", "rank 2 has 2 terminate")


def test_a_task_on_the_wrong_kind_of_core():
    last = PLAN.queues[0].tasks[-1]
    plan = edit_queue(edit_queue(PLAN, 0, list.pop), 1, lambda tasks: tasks.insert(1024, last))
    assert_caught(plan, "structure", "down_proj at vector[1024] of rank 2 needs a cube core")


def test_an_incomplete_or_mixed_group():
    other = plan_ascend_group(AscendMoe(hidden_size=64), "forward")[1]
    for plans in ([], PLANS[:3], PLANS[::-1], with_plan(PLANS, other)):
        assert problems_of(plans)[0].kind == "structure"


def test_an_update_in_place_that_overtakes_a_write_is_a_race():
    [plan] = every_kind("forward")["cpu mhc"]
    problems = problems_of(change_task(plan, find(plan, "rms_norm"), waits=()))
    assert {problem.kind for problem in problems} == {"read", "race"}


def test_a_drawn_queue_orders_nothing_but_one_worker_does():
    [plan] = every_kind("forward")["sm90 moe"]
    plan = change_task(plan, find(plan, "down_proj"), waits=())
    assert problems_of(plan)[0].kind == "read"
    verify(replace(plan, queues=(replace(plan.queues[0], num_workers=1),)))


def is_safe(plans):
    """The same question answered slowly, from each task's ancestors and each value's writers."""
    tasks, parents, blockers, producers = {}, {}, {}, {}
    for plan in plans:
        for queue in plan.queues:
            for position, task in enumerate(queue.tasks):
                node = (plan.rank, queue.name, position)
                tasks[node], back = task, position - (queue.num_workers or 1)
                blockers[node] = {(plan.rank, queue.name, back)} if back >= 0 else set()
                parents[node] = set(blockers[node]) if queue.num_workers else set()
                for rank, events in (
                    (plan.rank, task.signals),
                    (task.tile.peer, task.peer_signals),
                ):
                    for event in events:
                        producers.setdefault((rank, event), []).append(node)
    for plan in plans:
        for index, event in enumerate(plan.events):
            if event.threshold != len(producers.get((plan.rank, index), ())):
                return False
    for node, task in tasks.items():
        parents[node].update(*(producers[node[0], event] for event in task.waits))
    ancestors = {}
    while ready := [
        n for n in tasks if n not in ancestors and parents[n] | blockers[n] <= ancestors.keys()
    ]:
        for node in ready:
            ancestors[node] = parents[node].union(*(ancestors[p] for p in parents[node]))
    return len(ancestors) == len(tasks) and accesses_are_ordered(plans, tasks, ancestors)


def accesses_are_ordered(plans, tasks, ancestors):
    geometries = [geometry_of(plan) for plan in plans]
    for name in {name for op in plans[0].ops for name in op.writes}:
        touches = [
            (node, writing, geometries[node[0]].region(task, name, writing))
            for op in plans[0].ops
            for writing, names in ((False, op.reads), (True, op.writes))
            if name in names
            for node, task in tasks.items()
            if task.op == op.name
        ]
        for (first, writes, ours), (second, also_writes, theirs) in combinations(touches, 2):
            if first != second and (writes or also_writes) and ours[0] == theirs[0]:
                axes = zip(ours[1:], theirs[1:], strict=True)
                meet = all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in axes)
                if meet and first not in ancestors[second]:
                    return False
    return True


def damage(plan, generator):
    index = generator.choice([i for i, queue in enumerate(plan.queues) if queue.tasks])
    tasks = plan.queues[index].tasks
    first, second = ((index, generator.randrange(len(tasks))) for _ in range(2))
    task = tasks[first[1]]
    return generator.choice(
        [
            lambda: change_task(plan, first, waits=task.waits[1:]),
            lambda: change_task(plan, first, waits=(generator.randrange(len(plan.events)),)),
            lambda: swap_tasks(plan, first, second),
            lambda: edit_queue(plan, index, lambda ts: ts.insert(second[1], ts.pop(first[1]))),
            lambda: shift_threshold(
                plan, generator.choice(plan.events).name, generator.choice((-1, 1))
            ),
        ]
    )()


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("kind", every_kind("forward"))
def test_random_damage_is_judged_as_a_brute_force_check_judges_it(kind, direction):
    plans, generator = every_kind(direction)[kind], random.Random(0)
    verify(plans)
    assert is_safe(plans)
    verdicts = []
    for _ in range(30):
        damaged = with_plan(plans, damage(generator.choice(plans), generator))
        verdicts.append(is_safe(damaged))
        assert verdicts[-1] == (not problems_of(damaged))
    assert not all(verdicts)
