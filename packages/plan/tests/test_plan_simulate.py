"""The simulator against times worked out by hand, and against the plan's own rules."""

import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from tileweave_plan.ascend import AscendMoe, plan_ascend_group, plan_ascend_moe
from tileweave_plan.geometry import geometry_of
from tileweave_plan.hardware import load_hardware
from tileweave_plan.moe import (
    CollectiveMoe,
    MoeSpec,
    plan_collective_moe,
)
from tileweave_plan.simulate import simulate, simulate_op_by_op
from tileweave_testing.plan_cases import DIRECTIONS, SHAPE, every_kind, shift_threshold

A3_FILE = Path(__file__).parents[3] / "configs/hardware/ascend-a3.toml"
A3 = load_hardware(A3_FILE)
RATES = ("cube_operations", "vector_operations", "memory_bytes", "link_bytes")
INSTANT = replace(
    A3,
    link_latency_seconds=0,
    task_seconds=0,
    launch_seconds=0,
    **{f"{rate}_per_second": 1e30 for rate in RATES},
)
ROWS = 2048 * 8


@pytest.mark.parametrize(("direction", "matmuls"), [("forward", 6), ("backward", 12)])
def test_with_only_matmuls_to_wait_for(direction, matmuls):
    plans = plan_ascend_group(AscendMoe(num_cube_cores=16), direction)
    prediction = simulate(plans, replace(INSTANT, cube_operations_per_second=1e12))
    assert prediction.seconds == pytest.approx(matmuls * ROWS * 7168 * 2048 / 16e12)
    assert prediction.utilisation == pytest.approx({"cube": 1, "vector": 0}, abs=1e-6)
    assert prediction.exposed_seconds == pytest.approx(0, abs=1e-9)


def test_with_only_the_link_to_wait_for():
    plans = plan_ascend_group(AscendMoe(), "forward")
    for predict in (simulate, simulate_op_by_op):
        prediction = predict(plans, replace(INSTANT, link_bytes_per_second=1e9))
        assert prediction.seconds == pytest.approx(2 * ROWS * 3 / 4 * 7168 * 2 / 1e9)
        assert prediction.exposed_seconds == pytest.approx(prediction.seconds)


def test_peers_on_other_hosts_share_the_network():
    hardware = replace(INSTANT, ranks_per_host=2, network_bytes_per_second=1e9)
    plans = plan_ascend_group(AscendMoe(), "forward")
    for some in (plans, plans[0]):
        seconds = simulate(some, hardware).seconds
        assert seconds == pytest.approx(2 * ROWS * 2 / 4 * 7168 * 2 / 1e9, rel=1e-3)


def test_the_collective_transport_sends_a_token_to_a_rank_once():
    """Two of four experts miss a rank's two in one case of six."""
    spec = CollectiveMoe(MoeSpec(600, 1000, 8, num_experts=2, top_k=2), 2, num_chunks=3)
    hardware = replace(INSTANT, ranks_per_host=1, network_bytes_per_second=1e6)
    hardware = replace(hardware, network_latency_seconds=0)
    for direction, words in (("forward", 4), ("backward", 2)):
        prediction = simulate(plan_collective_moe(spec, direction), hardware)
        assert prediction.seconds == pytest.approx(500 * (2 * 2000 + 4 * words) / 1e6)


def test_chunks_hide_all_transfers_but_the_first_and_the_last():
    hardware = replace(INSTANT, link_bytes_per_second=1e9, cube_operations_per_second=1e9)
    shape = MoeSpec(4096, 1024, 1024, num_experts=1, top_k=2)
    plans = [plan_collective_moe(CollectiveMoe(shape, 4, chunks), "forward") for chunks in (1, 4)]
    whole, chunked = (simulate(plan, hardware) for plan in plans)
    assert chunked.exposed_seconds == pytest.approx(whole.exposed_seconds / 4)
    assert chunked.busy == pytest.approx({"workers": 6 * 8192 * 1024 * 1024 / 24e9})


@pytest.mark.parametrize(("cache_bytes", "experts"), [(A3.cache_bytes, 8), (0, 1)])
def test_with_only_memory_to_wait_for_each_operand_is_read_once(cache_bytes, experts):
    plan = plan_ascend_moe(AscendMoe(num_experts=8 * experts, ep=8), "forward")
    hardware = replace(INSTANT, memory_bytes_per_second=1e9, cache_bytes=cache_bytes)
    prediction = simulate_op_by_op(plan, hardware)
    values = ROWS * (6 * 7168 + 6 * 2048) + experts * 3 * 7168 * 2048
    assert prediction.memory_bytes == pytest.approx(2 * values)
    assert prediction.seconds == pytest.approx(2 * values / 1e9)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_plan_beats_op_by_op_and_rotation_pays(direction):
    plans = plan_ascend_group(AscendMoe(), direction)
    planned, op_by_op = simulate(plans, A3), simulate_op_by_op(plans, A3)
    unrotated = simulate(plan_ascend_group(AscendMoe(peer_rotation=False), direction), A3)
    for other in (op_by_op, unrotated):
        assert planned.seconds < 0.9 * other.seconds
        assert planned.exposed_seconds < 0.3 * other.exposed_seconds
    assert simulate(plans[0], A3).seconds == pytest.approx(planned.seconds, rel=0.01)


def test_the_interleave_finds_dy_in_the_cache():
    def traffic(interleave):
        plan = plan_ascend_moe(AscendMoe(backward_interleave=interleave), "backward")
        return simulate(plan, A3).memory_bytes

    assert traffic(False) - traffic(True) == pytest.approx(ROWS * 7168 * 2)


def test_256_ranks():
    plan = plan_ascend_moe(AscendMoe(512, num_experts=512, ep=256), "forward")
    assert simulate(plan, A3).seconds < simulate_op_by_op(plan, A3).seconds


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_timelines_keep_to_workers_and_events(direction):
    for kind, plans in every_kind(direction).items():
        prediction = simulate(plans, replace(A3, num_cores=3), traced=range(2))
        started = [span for span in prediction.spans if span.queue != "transfers"]
        assert len(started) == sum(len(plan.tasks) for plan in plans)
        assert prediction.seconds == max(span.end for span in prediction.spans)
        fired = {}
        for span in sorted(prediction.spans, key=lambda span: span.end):
            fired |= {(span.rank, event): span.end for event in span.task.signals}
            fired |= {(span.task.tile.peer, event): span.end for event in span.task.peer_signals}
        for span in prediction.spans:
            assert all(fired[span.rank, event] <= span.start for event in span.task.waits), kind
        for one, after in pairwise(sorted(prediction.spans, key=lambda s: (*s[:3], s.start))):
            assert one[:3] != after[:3] or one.end <= after.start, kind


@pytest.mark.parametrize(("direction", "matmuls"), [("forward", 6), ("backward", 12)])
@pytest.mark.parametrize("kind", ["cpu moe", "sm90 moe", "cpu push", "sm90 pull"])
def test_tiles_add_up_to_the_matmuls(kind, direction, matmuls):
    geometry = geometry_of(plan := every_kind(direction)[kind][0])
    tasks = [task for task in plan.tasks if geometry.ops[task.op].unit == "cube"]
    sizes = SHAPE.num_tokens * SHAPE.top_k * SHAPE.hidden_size * SHAPE.intermediate_size
    assert sum(geometry.work(task).operations for task in tasks) == matmuls * sizes


def test_a_plan_that_cannot_finish_has_no_time():
    plan = shift_threshold(plan_ascend_moe(AscendMoe(), "forward"), "done", 1)
    with pytest.raises(ValueError, match="terminate never starts"):
        simulate(plan, A3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("num_cores = 24", "cores = 24", r"missing keys \['num_cores'\], unknown keys \['cores'\]"),
        ("num_cores = 24", "num_cores = 2.5", "num_cores=2.5 must be an integer"),
        ("= 1.6e12", "= 0", "memory_bytes_per_second=0 must be finite and positive"),
        ("= 1.6e12", "= nan", "memory_bytes_per_second=nan"),
        ("= 1.6e12", "= fast", "cannot be used"),
        ("ranks_per_host", "# ranks_per_host", r"missing keys \['ranks_per_host'\]"),
        ("= 25.0e9", "= 0", "network_bytes_per_second=0 must be finite and positive"),
        ("version = 3", "version = 4", "its version is 4, and this release reads up to 3"),
        ("= 64.0e9", "= -1", "memory_bytes=-1 must be finite"),
        ('"npu"', '"gpu"', "device='gpu' must be one of cuda, npu, cpu"),
    ],
)
def test_a_bad_hardware_file(tmp_path, old, new, message):
    (tmp_path / "rates.toml").write_text(A3_FILE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        load_hardware(tmp_path / "rates.toml")


def test_hardware_files_of_every_version_load():
    folder = Path(__file__).parent / "formats"
    old, new, sized = (load_hardware(folder / f"hardware_v{version}.toml") for version in "123")
    assert sized == replace(new, memory_bytes=85e9) != new
    assert (old.host_of(9, 20), new.host_of(9, 20)) == (range(20), range(8, 16))
    assert new.host_of(19, 20) == range(16, 20)
    assert old.link_bytes_per_second == new.link_bytes_per_second


@pytest.mark.parametrize("ep", [8, 64, 256])
def test_the_manual_gives_todays_predictions_across_hosts(ep):
    root = A3_FILE.parents[2]
    hardware = load_hardware(root / "configs/hardware/h100-sxm.toml")
    spec = CollectiveMoe.of(MoeSpec(4096, 7168, 2048, 256 // ep, 8), ep)
    both = [simulate(plan_collective_moe(spec, direction), hardware) for direction in DIRECTIONS]
    times = [each.seconds for each in both] + [sum(each.exposed_seconds for each in both)]
    row = " | ".join([f"collective | {spec.num_chunks}", *(f"{1e3 * t:.1f}" for t in times)])
    assert f"| {ep} | {ep // 8} | {row} |" in (root / "docs/performance.md").read_text()


@pytest.mark.parametrize("ep", [4, 8, 16])
def test_the_manual_gives_todays_predictions(ep):
    page = (A3_FILE.parents[2] / "docs/performance.md").read_text()
    row = re.search(rf"^\| {ep} \| (\S+) → (\S+) \| (\S+) → (\S+) \|", page, re.MULTILINE)
    plans = [plan_ascend_moe(AscendMoe(4096, num_experts=8 * ep, ep=ep), d) for d in DIRECTIONS]
    times = [run(plan, A3).seconds * 1e3 for plan in plans for run in (simulate_op_by_op, simulate)]
    assert list(map(float, row.groups())) == pytest.approx(times, abs=0.011)
