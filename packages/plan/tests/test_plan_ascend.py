"""The counts, thresholds and orders of the `ascend910b` plans."""

from collections import Counter
from dataclasses import replace
from itertools import groupby, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tileweave_plan.ascend import AscendMoe, plan_ascend_group, plan_ascend_mhc, plan_ascend_moe
from tileweave_plan.ascend.launches import launches_of
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc.graph import MhcSpec, mhc_graph
from tileweave_plan.verify import verify
from tileweave_testing.plan_cases import DIRECTIONS


@pytest.mark.parametrize(
    ("direction", "vector", "cube", "total", "final"),
    [
        ("forward", "swiglu", ["up_proj", "down_proj"], 1920, 512),
        ("backward", "swiglu_grad", ["act_grad", "gate_grad", "w1_grad", "w2_grad"], 2304, 896),
    ],
)
def test_the_default_shape(direction, vector, cube, total, final):
    plans = plan_ascend_group(AscendMoe(), direction)
    verify(plans)
    for plan in plans:
        counts = dict.fromkeys(["dispatch", vector, "combine"], 512) | dict.fromkeys(cube, 192)
        assert Counter(task.op for task in plan.tasks) == counts | {"terminate": 1}
        assert len(plan.tasks) == total + 1
        assert [(q.name, q.num_workers) for q in plan.queues] == [("cube", 24), ("vector", 48)]
        thresholds = dict(plan.events)
        for expert in range(8):
            chain = ("dispatch", cube[0], vector, cube[1])
            assert [thresholds[f"{op}[{expert}]"] for op in chain] == [64, 24, 64, 24]
        assert plan.events[plan.queues[1].tasks[-1].waits[0]] == ("done", final)


def cube_order(spec):
    tasks = plan_ascend_moe(spec, "backward").queues[0].tasks
    return [key for key, _ in groupby((task.op, task.tile.expert) for task in tasks)]


def test_the_backward_interleave():
    rest = [*product(("gate_grad", "w1_grad"), range(8))]
    paired = [(op, expert) for expert in range(8) for op in ("w2_grad", "act_grad")]
    assert cube_order(AscendMoe()) == paired + rest
    plain = [*product(("act_grad", "w2_grad"), range(8))]
    assert cube_order(AscendMoe(backward_interleave=False)) == plain + rest


@pytest.mark.parametrize("op", ["dispatch", "combine"])
def test_senders_converge_only_without_peer_rotation(op):
    def tiles(spec):
        plans = plan_ascend_group(spec, "forward")
        return [[task.tile for task in plan.tasks if task.op == op] for plan in plans]

    for rank, order in enumerate(tiles(AscendMoe())):
        expected = [(e, t, (rank + j) % 4) for e, t, j in product(range(8), range(16), range(4))]
        assert [(tile.expert, tile.row, tile.peer) for tile in order] == expected
    at_once = zip(*tiles(AscendMoe(peer_rotation=False)), strict=True)
    assert all(len({tile.peer for tile in step}) == 1 for step in at_once)


@settings(max_examples=60)
@given(
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 9), st.integers(1, 9)),
    local=st.integers(1, 3),
    ep=st.integers(1, 5),
    cores=st.integers(1, 7),
    split=st.sampled_from([3, 8, 32]),
    switches=st.tuples(st.booleans(), st.booleans()),
    direction=st.sampled_from(DIRECTIONS),
)
def test_any_shape_verifies(sizes, local, ep, cores, split, switches, direction):
    spec = AscendMoe(*sizes, local * ep, 2, ep, 2, cores, split, "EIO", *switches)
    plans = plan_ascend_group(spec, direction)
    verify(plans)
    assert {len(plan.tasks) for plan in plans} == {spec.num_tasks(direction)}


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_mhc_form_has_all_its_steps_and_verifies(direction):
    for shifted, norm, opens, closes in product((False, True), repeat=4):
        if closes and (norm or opens):
            continue
        spec = MhcSpec(64, 1100, 4, shifted, norm, opens, closes, token_tile=24)
        plan = plan_ascend_mhc(spec, direction, 2)
        steps = {step for op in plan.ops[:-1] for step in op.steps}
        assert steps == set(mhc_graph(spec, direction))
        assert {task.op for task in plan.queues[0].tasks} <= {"projection", "phi_grad"}
        for each in (plan, plan_mhc(spec, direction, "cpu"), plan_mhc(spec, direction, "sm90")):
            verify(each)


def test_launches_wait_only_for_their_own_experts():
    launches = launches_of(plan_ascend_moe(AscendMoe(), "backward", 1), 3)
    signaller = {task.signals[0]: task for task in launches.tasks}
    producers = {"w2_grad": "dispatch", "act_grad": "dispatch", "swiglu_grad": "act_grad"}
    producers |= {"gate_grad": "swiglu_grad", "w1_grad": "swiglu_grad", "combine": "gate_grad"}
    for op, producer in producers.items():
        own = [launch for launch in launches.tasks if launch.op == op]
        assert [launch.tile.expert for launch in own] == [0, 3, 6]
        for launch in own:
            [earlier] = map(signaller.get, launch.waits)
            assert (earlier.op, earlier.tile) == (producer, launch.tile)
    last = {signaller[event].op for event in launches.tasks[-1].waits}
    assert last == {"combine", "w1_grad", "w2_grad"}


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"ep": 5}, ValueError, "32 experts .* ep=5"),
        ({"split": 0}, ValueError, "split=0"),
        ({"num_tokens": 2.0}, TypeError, "num_tokens=2.0"),
        ({"peer_rotation": "no"}, TypeError, "peer_rotation='no' must be True or False"),
        ({"dtype_size": 3}, ValueError, "dtype_size=3"),
        ({"intermediate_size": 2**31}, ValueError, "intermediate_size=2147483648 must be at most"),
        ({"num_cube_cores": 2**30}, ValueError, "num_cube_cores=1073741824 must be at most"),
        ({"layout": "OIE"}, ValueError, "layout='OIE'"),
    ],
)
def test_a_bad_spec_names_its_field(fields, error, message):
    with pytest.raises(error, match=message):
        replace(AscendMoe(), **fields)


def test_a_size_past_the_limit_is_refused_before_anything_is_built():
    with pytest.raises(ValueError, match=r"on 1 rank.* past the limit"):
        plan_ascend_moe(AscendMoe(num_tokens=2**39), "forward")
    with pytest.raises(ValueError, match=r"on 1024 rank.* past the limit"):
        plan_ascend_group(AscendMoe(num_experts=1024, ep=1024), "forward")


@pytest.mark.parametrize(
    ("planner", "spec"), [(plan_ascend_group, AscendMoe()), (plan_ascend_mhc, MhcSpec(32, 64))]
)
def test_an_unknown_direction_is_refused(planner, spec):
    with pytest.raises(ValueError, match="direction='fwd' is unknown"):
        planner(spec, "fwd")
