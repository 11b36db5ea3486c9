"""The Triton MoE kernels: their routing, their tiles, and the megakernel's waits."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tileweave
from tileweave_kernels.common.moe import PassSignature
from tileweave_kernels.common.signatures import forget_signatures
from tileweave_kernels.triton import tile_table as tiling_module
from tileweave_kernels.triton.launcher import Launches
from tileweave_kernels.triton.moe import launch as launcher
from tileweave_kernels.triton.moe import stages
from tileweave_kernels.triton.moe.lean import lean_tiling
from tileweave_kernels.triton.moe.routing import routing_kernels, routing_size, sort_sizes
from tileweave_kernels.triton.tile_table import COPIES, MATMULS, OpTile, built_in_table
from tileweave_plan.table import TASK
from tileweave_testing.accuracy import BACKENDS, DEVICE, assert_matches
from tileweave_testing.memory import empty_is_nan
from tileweave_testing.moe_cases import EVERYTHING, assert_same_bits, moe_case

KINDS = [kind for kind in tiling_module.KINDS if "fp8" not in kind]
ON_GPU = DEVICE.type == "cuda"
SLOW_WITHOUT_GPU = [] if ON_GPU else pytest.mark.full
TINY = replace(
    built_in_table()["narrow"],
    block_rows=16,
    weight_rows=32,
    group=2,
    lag=2,
    **dict.fromkeys(MATMULS, OpTile(32, 16, 2, 4, span=2, epilogue=16, tma_store=True)),
)
"""Many tasks of every op on a small problem."""


@pytest.fixture
def use_tiling(monkeypatch):
    def use(tiling):
        monkeypatch.setattr(launcher, "tiling_for", lambda *_: tiling)
        forget_signatures()

    launcher._program.cache_clear()
    with empty_is_nan():
        yield use
    launcher._program.cache_clear()


def run(case, launch):
    results = case.run(backend="triton", launch=launch)
    tileweave.check()
    return results


@pytest.mark.parametrize(("num_routes", "num_experts"), [(1, 1), (700, 5), (260, 37)])
def test_routing_is_a_stable_sort_into_padded_blocks(num_routes, num_experts):
    ids = torch.randint(-1, num_experts, (num_routes, 1), generator=torch.manual_seed(1))
    on_device = ids.to(DEVICE)
    signature = PassSignature("forward", on_device.device, (), ids.dtype, None, None)
    table, counts = (
        on_device.new_zeros(routing_size(num_routes, num_experts)).int() for _ in range(2)
    )
    launches = Launches(routing_kernels(signature, num_experts, 16), on_device.device)
    launches.start(
        {"ids": on_device, "routing": table, "chunk_counts": counts},
        sort_sizes(num_routes, num_experts),
    )
    table = table.tolist()
    expected = []
    for expert in range(num_experts):
        expected += (ids.flatten() == expert).nonzero().flatten().tolist()
        expected += [-1] * (-len(expected) % 16)
    route_row = table[2 + 2 * num_experts :][:num_routes]
    row_route = table[2 + 2 * num_experts + num_routes :][: len(expected)]
    assert table[0] == len(expected) // 16
    assert [route - 1 for route in row_route] == expected
    rows = {route: row for row, route in enumerate(expected)}
    assert [row - 1 for row in route_row] == [rows.get(route, -1) for route in range(num_routes)]


@pytest.mark.parametrize("copies", [(), COPIES], ids=["gathered", "copied"])
def test_megakernel_and_stages_give_the_same_bits(use_tiling, copies):
    use_tiling(replace(TINY, copies=copies))
    case = moe_case(21, 48, 24, 2, dtype=torch.bfloat16, device=DEVICE, lowest_id=-1)
    results = run(case, "megakernel")
    case.check(results)
    assert_same_bits(results, run(case, "staged"))


@pytest.mark.parametrize(
    ("copies", "kind"),
    [
        (COPIES, EVERYTHING),
        pytest.param(
            (), EVERYTHING | {"activation": "swiglu", "ranks": (70, 33)}, marks=SLOW_WITHOUT_GPU
        ),
        pytest.param(
            (), EVERYTHING | {"activation": "relu2", "layout": "EOI"}, marks=SLOW_WITHOUT_GPU
        ),
        pytest.param((), EVERYTHING | {"ranks": (0, 0), "layout": "EOI"}, marks=SLOW_WITHOUT_GPU),
    ],
)
def test_other_experts_match_on_many_tiles(use_tiling, copies, kind):
    use_tiling(replace(TINY, copies=copies))
    case = moe_case(21, 48, 40, 2, 1, device=DEVICE, lowest_id=-1, **kind)
    results = run(case, "megakernel")
    case.check(results)
    assert_same_bits(results, run(case, "staged"))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["wide", "narrow", "fine", "small"])
def test_the_lean_tiles_match(use_tiling, kind):
    use_tiling(lean_tiling(kind))
    case = moe_case(150, 256, 160, 2, 1, dtype=torch.float16, device=DEVICE)
    results = run(case, "staged")
    case.check(results)
    assert_same_bits(results, run(case, "megakernel"))


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_every_shipped_tiling_matches_with_other_experts(use_tiling, kind):
    use_tiling(built_in_table()[kind])
    dtype = torch.float32 if kind == "float32" else torch.float16
    more = EVERYTHING | {"activation": tileweave.Activation("geglu", interleaved=True)}
    case = moe_case(257, 256, 160, 2, 1, dtype=dtype, device=DEVICE, **more)
    case.check(run(case, "megakernel"))


@pytest.mark.full
@pytest.mark.parametrize(
    "changes",
    [{"columns": 256, "epilogue": 64}, {"columns": 128, "span": 3, "tma_store": True}],
    ids=["wide", "spanning"],
)
def test_the_sweeps_other_fp8_tiles_match(use_tiling, changes):
    """Three tiles across leave a wide tile's second part empty."""
    base = built_in_table()["fp8"]
    use_tiling(replace(base, **{op: getattr(base, op)._replace(**changes) for op in MATMULS}))
    case = moe_case(9, 384, 384, 1, 1, dtype=torch.bfloat16, device=DEVICE, fp8="blockwise")
    case.check(run(case, "staged"))


@pytest.mark.parametrize("launch", ["megakernel", "staged"])
def test_frozen_experts_need_no_second_copy_of_x(use_tiling, monkeypatch, launch):
    use_tiling(replace(TINY, copies=COPIES))
    case = moe_case(12, 32, 16, 2, device=DEVICE)
    expected, x = run(case, launch), case.x.clone().requires_grad_()
    made = []
    monkeypatch.setattr(
        launcher, "stages_of", lambda *a: made.append(stages.stages_of(*a)) or made[-1]
    )
    y = tileweave.mega_moe(
        x, case.ids, case.weights, *case.experts, backend="triton", launch=launch
    )
    y.backward(case.dy)
    assert torch.equal(x.grad, expected["dx"])
    assert {stage.op for stage in made[0]} == {"dispatch", "act_grad", "gate_grad", "combine"}


@pytest.mark.parametrize("scale", [1.0, pytest.param(0.02, marks=SLOW_WITHOUT_GPU)])
@pytest.mark.parametrize(
    "kind", [KINDS[0], *(pytest.param(k, marks=SLOW_WITHOUT_GPU) for k in KINDS[1:])]
)
def test_every_shipped_tiling_matches(use_tiling, kind, scale):
    use_tiling(built_in_table()[kind])
    dtype = torch.float32 if kind == "float32" else torch.bfloat16
    case = moe_case(257, 256, 160, 4 if ON_GPU else 2, dtype=dtype, device=DEVICE, scale=scale)
    results = run(case, "megakernel")
    case.check(results)
    if ON_GPU:
        assert_same_bits(results, run(case, "staged"))


@pytest.mark.parametrize("num_workers", [1, 3])
def test_completes_with_fewer_workers_than_planned(use_tiling, monkeypatch, num_workers):
    use_tiling(replace(TINY, lag=0))
    gpu = launcher.gpu_of(DEVICE)._replace(num_sms=num_workers)
    monkeypatch.setattr(launcher, "gpu_of", lambda _: gpu)
    monkeypatch.setattr(launcher, "WORKERS_AN_SM", 1)
    case = moe_case(12, 32, 16, 2, device=DEVICE)
    case.check(run(case, "megakernel"))


def test_a_wait_that_cannot_end_times_out(use_tiling, monkeypatch):
    use_tiling(TINY)
    build = launcher.build_task_table

    def damaged(*arguments):
        table = build(*arguments)
        (tasks,) = (part.tasks for part in table.parts)
        records = tasks.cpu().numpy().view(TASK)
        records["waits"]["threshold"] += 1
        tasks.copy_(torch.from_numpy(records.view("i4")))
        return table

    monkeypatch.setattr(launcher, "build_task_table", damaged)
    monkeypatch.setattr(launcher, "MAX_POLLS", 1000 if ON_GPU else 3)

    def forward():
        moe_case(12, 32, 16, 2, device=DEVICE).start(backend="triton", launch="megakernel")
        tileweave.check()

    with pytest.raises(
        RuntimeError, match=r"timed out waiting for event \d+, which had \d+ of its"
    ):
        forward()


@pytest.mark.parametrize("launch", ["megakernel", "staged"])
def test_a_backward_keeps_its_tiles_and_refuses_routing_for_others(use_tiling, launch):
    use_tiling(TINY)
    case = moe_case(12, 32, 16, 2, device=DEVICE)
    started = case.start(backend="triton", launch=launch)
    with FlopCounterMode(display=False):  # An operator's backward has only its tensors to go by.
        y, _ = case.start(backend="triton", launch=launch)
    use_tiling(replace(TINY, block_rows=32))
    case.check(case.finish(*started))

    def backward():
        y.backward(case.dy)
        tileweave.check()

    with pytest.raises(RuntimeError, match="tile table changed"):
        backward()


@pytest.mark.parametrize(
    ("backend", "launch", "runs"),
    [
        *((name, "auto", 40) for name in BACKENDS if name != "triton"),
        pytest.param("triton", "megakernel", 40 if ON_GPU else 2, marks=SLOW_WITHOUT_GPU),
        pytest.param("triton", "staged", 40, marks=pytest.mark.gpu),
    ],
)
def test_every_run_gives_the_same_bits(backend, launch, runs):
    case = moe_case(512, experts=8, top_k=4, dtype=torch.bfloat16, device=DEVICE)
    first = case.run(backend=backend, launch=launch)
    for _ in range(runs - 1):
        assert_same_bits(case.run(backend=backend, launch=launch), first)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [256, 768, 2048])
def test_same_bits_while_another_stream_holds_the_gpu(width):
    case = moe_case(3000, 1024, width, 16, 4, dtype=torch.bfloat16, device=DEVICE, lowest_id=-1)
    expected, stream = run(case, "staged"), torch.cuda.Stream()
    case.check(expected)
    busy = torch.randn(4096, 4096, device=DEVICE, dtype=torch.bfloat16)
    for turn in range(40):
        with torch.cuda.stream(stream):
            for _ in range(turn % 4):
                busy @ busy
        with empty_is_nan():
            assert_same_bits(run(case, "megakernel"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("launch", ["megakernel", "staged"])
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "experts"),
    [(64, 4096, 2048, 130), (2**19 + 5, 4096, 256, 2), (2**20 + 5, 128, 1024, 2)],
    ids=["weights", "rows", "z"],
)
def test_more_than_2_31_elements(launch, tokens, hidden, width, experts):
    """The last tokens use the last expert, so they land at the far end of every buffer."""
    tail = moe_case(8, hidden, width, 1, 1, dtype=torch.bfloat16, device=DEVICE)

    def at_the_end(tensor, length):
        whole = tensor.new_zeros((length, *tensor.shape[1:]))
        whole[-len(tensor) :] = tensor
        return whole

    case = replace(
        tail,
        ids=at_the_end(tail.ids + experts - 1, tokens),
        experts=tuple(at_the_end(weight, experts) for weight in tail.experts),
        **{name: at_the_end(getattr(tail, name), tokens) for name in ("x", "weights", "dy")},
    )
    results = run(case, launch)
    for name, expected in tail.reference().items():
        assert_matches(results[name][-len(expected) :], expected, torch.bfloat16, name)
