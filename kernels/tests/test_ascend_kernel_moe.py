"""`mega_moe` on one rank, through the Ascend kernel in PTO-ISA's simulator."""

from dataclasses import replace

import pytest
import torch

from tileweave import MegaMoe, mega_moe
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.ascend_simulator import SINGLE_LAUNCH, check_clamped, delayed, simulated_npu
from tileweave_testing.moe_cases import assert_same_bits, grouped_case, moe_case

pytestmark = pytest.mark.ascend
BF16 = torch.bfloat16


def bf16_case(*sizes, **keywords):
    return moe_case(*sizes, dtype=BF16, **keywords)


@pytest.mark.parametrize("layout", ["EOI", "EIO"])
@pytest.mark.parametrize(
    ("sizes", "keywords", "cores"),
    [
        ((), {}, 24),
        ((37, 70, 37, 5, 3), {"lowest_id": -1}, 3),
        ((19, 33, 21, 3, 5), {"pair": True}, 2),
        ((3, 1, 1, 2, 1), {}, 2),
        ((0,), {}, 2),
        ((257, 256, 160, 2, 1), {"scale": 0.02}, 3),
        # Past one tile in every direction: of L0, of L1 and of SwiGLU.
        ((21, 530, 520, 1, 1), {"limit": 10}, 1),
        ((270, 24, 16, 1, 1), {}, 2),
    ],
    ids=str,
)
def test_a_pass_is_one_launch_that_matches_the_reference(sizes, keywords, cores, layout):
    case = bf16_case(*sizes, layout=layout, **keywords)
    with simulated_npu(cores) as launches:
        case.check(case.run(**SINGLE_LAUNCH))
    plans = [launch.table.plan for launch in launches]
    assert [plan.direction for plan in plans] == ["forward", "backward"]
    assert {(plan.target, plan.queues[0].num_workers) for plan in plans} == {("ascend910b", cores)}


def test_any_token_count():
    with simulated_npu():
        for tokens in (1, 15, 16, 17, 127, 1000, 4097):
            case = bf16_case(tokens, 16, 8, 3, 1)
            case.check(case.run(**SINGLE_LAUNCH))


def test_idle_experts_get_exact_zeros_and_keep_their_main_grads():
    busy = bf16_case(top_k=1).with_ids([0, 1, 2, 3] * 2)
    case = busy.with_ids([0] * 5 + [2] * 3)
    main_grads = [torch.full_like(weight, 0.25, dtype=torch.float32) for weight in case.experts]
    with simulated_npu():
        busy.run(**SINGLE_LAUNCH)
        results = case.run(**SINGLE_LAUNCH)
        case.start(main_grads=main_grads, **SINGLE_LAUNCH)[0].backward(case.dy)
    case.check(results)
    for name, main_grad in zip(("dw1", "dw2"), main_grads, strict=True):
        assert not results[name][1::2].any()
        assert (main_grad[1::2] == 0.25).all()
        assert_matches(main_grad - 0.25, case.reference()[name], BF16)


def test_dropped_routes_get_exact_zeros():
    case = bf16_case(3).with_ids([[0, -1], [-1, 1], [-1, -1]])
    with simulated_npu():
        case.check(results := case.run(**SINGLE_LAUNCH))
    assert not results["dweights"][case.ids < 0].any()
    assert not torch.cat([results["y"][2], results["dx"][2]]).any()


def test_the_bits_depend_on_neither_the_workspace_nor_the_cores_nor_their_delays():
    case = bf16_case(top_k=1).with_ids([0, 1, 1, 1, 3, 3, 3, 3])
    with simulated_npu(poison=False):
        expected = case.run(**SINGLE_LAUNCH)
    for cores in (1, 3):
        with simulated_npu(cores):
            for seed in range(20):
                with delayed(seed):
                    assert_same_bits(expected, case.run(**SINGLE_LAUNCH))


def test_two_forwards_can_wait_for_their_backwards():
    cases = [bf16_case(seed=seed) for seed in (1, 2)]
    with simulated_npu():
        expected = [case.run(**SINGLE_LAUNCH) for case in cases]
        started = [case.start(**SINGLE_LAUNCH) for case in cases]
        for case, begun, separate in zip(cases, started, expected, strict=True):
            assert_same_bits(separate, case.finish(*begun))


def test_an_active_limit():
    case = bf16_case(48, 128, 64, 2, limit=0.5)
    with simulated_npu():
        check_clamped(case, case.run(**SINGLE_LAUNCH))


@pytest.mark.parametrize(
    ("gate", "up", "activation", "slopes"),
    [(20, -20, -99.9955, [0, 0]), (10, -10, -99.9955, [-10.0041, 9.9995]), (-200, 3, 0, [0, 0])],
)
def test_the_limit_clamps_only_what_is_past_it(gate, up, activation, slopes):
    gate_up = torch.tensor([[[gate], [up]]], dtype=BF16, requires_grad=True)
    one, ids = torch.ones(1, 1, dtype=BF16), torch.zeros(1, 1, dtype=torch.int64)
    with simulated_npu():
        y = mega_moe(one, ids, one.float(), gate_up, one[None], swiglu_limit=10, **SINGLE_LAUNCH)
        y.backward(one)
    assert y.item() == pytest.approx(activation, rel=2**-8)
    assert gate_up.grad.flatten().tolist() == pytest.approx(slopes, rel=2**-8)


@pytest.mark.parametrize("frozen", [("dw1", "dw2"), ("dw1",), ("dx", "dweights", "dw2")], ids=str)
def test_frozen_tensors(frozen):
    case = replace(bf16_case(), frozen=frozen)
    with simulated_npu():
        case.check(case.run(**SINGLE_LAUNCH))


def test_weights_of_any_strides():
    case = bf16_case(pair=True)
    gate, up, down = case.experts
    padded = torch.nn.functional.pad(gate, (3, 4))[..., 3:-4]
    spread = down.repeat_interleave(2, 2)[..., ::2]
    for experts in [
        (padded, up, spread),
        (gate, up.mT.contiguous().mT, down[:1].expand_as(down)),
        (padded, padded, down.mT.contiguous().mT),
    ]:
        strided = replace(case, experts=experts)
        with simulated_npu():
            strided.check(strided.run(**SINGLE_LAUNCH))


@pytest.mark.parametrize("keywords", [{}, {"reverse": True}, {"delays": True}], ids=str)
def test_rows_that_a_framework_has_sorted(keywords):
    case = grouped_case((5, 0, 20, 1), padding=3, dtype=BF16, **keywords)
    with simulated_npu():
        case.check(case.run(**SINGLE_LAUNCH))


def test_a_weight_that_was_released_between_the_passes_reaches_no_kernel():
    case = bf16_case()
    with simulated_npu() as launches:
        y, leaves = case.start(**SINGLE_LAUNCH)
        leaves[2].data = torch.empty(0, dtype=BF16)
        with pytest.raises(RuntimeError, match="restore it before each pass"):
            y.backward(case.dy)
    assert len(launches) == 1


def test_the_module_evaluates_and_then_trains():
    case, module = bf16_case(), MegaMoe(64, 32, 4, 2, dtype=BF16, **SINGLE_LAUNCH)
    with simulated_npu() as launches:
        with torch.inference_mode():
            evaluated = module(case.x, case.ids, case.weights)
        (y := module(case.x, case.ids, case.weights)).sum().backward()
    assert torch.equal(y, evaluated)
    assert len(launches) == 3
    assert all(weight.grad.isfinite().all() for weight in module.parameters())


def test_under_autocast_and_the_compiler():
    case, wide = bf16_case(), moe_case()
    compiled = torch.compile(mega_moe, backend="aot_eager", fullgraph=True)
    with simulated_npu() as launches:
        assert_same_bits(case.run(**SINGLE_LAUNCH), case.run(compiled, **SINGLE_LAUNCH))
        # A compiled forward keeps only z, so its backward first launches the rest of it again.
        assert len(launches) == 2 + 3
        with torch.autocast("cpu", BF16):
            results = wide.run(**SINGLE_LAUNCH)
    for name, expected in wide.reference().items():
        assert_matches(results[name], expected, BF16, name)
