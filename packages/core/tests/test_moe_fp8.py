"""FP8 experts, against the reference that quantises at the same places."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import tileweave
from tileweave import backends
from tileweave_kernels.reference.accuracy import FP8_TOLERANCE, relative_error
from tileweave_kernels.reference.fp8 import quantised
from tileweave_kernels.torch.moe.casts import cast
from tileweave_plan.moe import MoeSpec
from tileweave_testing.accuracy import DEVICE, assert_matches
from tileweave_testing.ep_cases import TRANSPORTS, SplitCase
from tileweave_testing.moe_cases import KINDS, assert_same_bits, grouped_case, moe_case
from tileweave_testing.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("nan_memory")
FP8 = {"fp8": "blockwise", "device": DEVICE}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param


def uneven(case):
    """Neighbouring rows, columns and blocks get other scales, so a misplaced one shows."""

    def vary(tensor, step):
        rows, columns = (torch.arange(size, device=DEVICE) for size in tensor.shape[-2:])
        powers = (rows[:, None] // step + 2 * (columns // 128)) % 3 + (columns % 2) * (step == 1)
        return tensor * (2.0 ** (powers - 2)).to(tensor.dtype)

    experts = tuple(vary(t, 128) if t.dim() == 3 else t for t in case.experts)
    return replace(case, x=vary(case.x, 1), dy=vary(case.dy, 1), experts=experts)


def test_a_cast_follows_the_recipe():
    row = torch.tensor([[448.0, 17, 19, 2**-10, 3 * 2**-10], [449, 17, 19, 2**-9, 0], [0] * 5])
    kept = torch.tensor([[448.0, 16, 20, 0, 2**-8], [448, 16, 20, 0, 0], [0] * 5])
    for function in (cast, quantised):
        for power in (-60, 0, 60):
            assert torch.equal(function(row * 2.0**power, 1, 128).float(), kept * 2.0**power)


@pytest.mark.parametrize("block", [(1, 128), (128, 1), (128, 128)])
def test_casts_equal_torch_s_own_for_every_bfloat16(block):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(-1, 256)[:, :250]
    actual, expected = cast(values, *block), quantised(values, *block).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "keywords"),
    [
        ((150, 200, 136, 2, 2), {"dtype": torch.bfloat16, "lowest_id": 0, "limit": 1.0}),
        ((9, 5, 3, 3, 2), {"lowest_id": -1, "pair": True, "layout": "EIO"}),
        ((20, 136, 150, 2, 1), KINDS["gpt-oss"]),
        full((300, 640, 256, 2, 1), {"dtype": torch.float16}),
        full((140, 130, 130, 2, 2), {"activation": "relu2", "biases": (True, False)}),
        full((40, 64, 200, 2, 2), {"activation": "geglu", "biases": (False, True)}),
        ((0, 8, 8, 2, 2), {}),
    ],
)
def test_results_and_gradients(backend, shape, keywords):
    case = uneven(moe_case(*shape, **keywords, **FP8))
    case.check(case.run(backend=backend))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1101, 7168, 2048, 8, 8), (4001, 2880, 720, 32, 4)])
def test_large_experts_are_right_and_repeat(shape):
    case = uneven(moe_case(*shape, dtype=torch.bfloat16, lowest_id=-1, **FP8))
    case.check(results := case.run(backend="triton"))
    for launch in ("staged", "megakernel", "megakernel"):
        assert_same_bits(results, case.run(backend="triton", launch=launch))


@pytest.mark.full
def test_both_launches_give_the_same_bits():
    case = moe_case(12, 136, 8, 2, 2, dtype=torch.bfloat16, biases=(True, True), **FP8)
    assert_same_bits(*(case.run(backend="triton", launch=way) for way in ("staged", "megakernel")))


def test_a_dump_shows_each_cast_bit_for_bit(backend, tmp_path):
    case = moe_case(130, 200, 8, 1, 1, dtype=torch.bfloat16, **FP8)
    case.x.mul_(2.0 ** (torch.arange(200, device=DEVICE) % 23 - 22))
    case.dy.mul_(2.0 ** (torch.arange(130, device=DEVICE)[:, None] % 19 - 120))
    case.dy[case.dy.abs() < 2**-126] = 0  # The interpreter misreads subnormal BF16.
    with tileweave.dump(tmp_path, ops=["cast_x", "cast_dy"]):
        case.run(backend=backend)
    found = {n: t for p in tmp_path.rglob("*.pt") for n, t in torch.load(p)["writes"].items()}
    for name, values in (("x", case.x.cpu()), ("dy", case.dy.cpu())):
        assert torch.equal(found[f"{name}8"], quantised(values, 1, 128).float())
        assert torch.equal(found[f"{name}8t"], quantised(values, 128, 1).float())


def test_the_bound_tells_fp8_from_exact_maths_and_sees_one_wrong_scale():
    case = moe_case(150, 256, 128, 2, 1, **FP8)
    expected, limit = case.reference(), FP8_TOLERANCE[DEVICE.type]
    for name, exact in replace(case, fp8=None).reference().items():
        assert limit < relative_error(expected[name], exact) < 0.1
    x = case.x.clone()
    x[7, 128:] *= 2
    assert relative_error(replace(case, x=x).reference()["y"], expected["y"]) > 2 * limit


def test_zeros_an_idle_expert_and_a_huge_token(backend):
    case = moe_case(6, 130, 16, 3, 1, dtype=torch.bfloat16, **FP8).with_ids([0, 0, 0, 2, 2, 2])
    case.x[0], case.x[1, :128], case.dy[2], case.experts[1][2, :128] = 0, 0, 0, 0
    case.x[3] *= 1e12
    results, expected = case.run(backend=backend), case.reference()
    case.check(results)
    assert not any(results[name][1].any() for name in ("dw1", "dw2"))
    for name in ("y", "dx"):
        for actual, row in zip(results[name], expected[name], strict=True):
            assert_matches(actual, row, name=name, fp8=True)
    assert_same_bits(results, case.run(backend=backend))


@pytest.mark.parametrize("value", [torch.nan, full(torch.inf)])
def test_what_is_not_finite_is_not_clipped(backend, value):
    case = moe_case(4, 8, 8, 4, 1, limit=1.0, **FP8).with_ids([0, 1, 2, 3])
    case.x[0, 3] = case.dy[1, 3] = case.experts[1][2, 0, 0] = value
    results = {
        name: t.isnan().flatten(1).any(1).tolist() for name, t in case.run(backend=backend).items()
    }
    assert results["y"] == [True, False, True, False]
    assert results["dx"][1:] == results["dw1"][1:] == [True, True, False]
    assert results["dw2"] == [True, True, False, False]


def test_an_update_through_data_is_seen(backend):
    layer = tileweave.MegaMoe(8, 8, 2, 2, backend=backend, **FP8)
    case = moe_case(4, 8, 8, 2, 2, **FP8)
    with torch.no_grad():
        before = layer(case.x, case.ids, case.weights)
        layer.down_weight.data *= 2
        assert torch.equal(layer(case.x, case.ids, case.weights), 2 * before)


@pytest.mark.parametrize("delays", [full(False), True])
def test_grouped_experts(backend, delays):
    case = grouped_case((3, 0, 130), 2, 16, 8, reverse=True, delays=delays, **FP8)
    case.check(case.run(backend=backend))


def test_main_grads_are_added_to(backend):
    case = moe_case(6, 16, 8, 2, 2, **FP8)
    main_grads = [torch.ones_like(weight) for weight in case.experts]
    y, _ = case.start(backend=backend, main_grads=main_grads)
    y.backward(case.dy)
    for name, grad in zip(("dw1", "dw2"), main_grads, strict=True):
        assert_matches(grad - 1, case.reference()[name], name=name, fp8=True)


@pytest.mark.full
def test_autocast_and_the_compiler_change_nothing():
    case = moe_case(dtype=torch.bfloat16, biases=(True, True), **FP8)
    expected = case.run()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same_bits(expected, case.run())
    compiled = torch.compile(tileweave.mega_moe, backend="aot_eager", fullgraph=True)
    assert_same_bits(expected, case.run(compiled))


def _over_two_ranks(rank, backend, transports, launch):
    case = SplitCase([100, 40], [0] * 260 + [1, 3] * 10, hidden=136, width=8, fp8="blockwise")
    for transport in transports:
        case.check(case.run(backend=backend, transport=transport, launch=launch))
    own = replace(case.own, fp8="blockwise" if rank else None)
    with pytest.raises(ValueError, match="fp8"):
        own.start(ep_group=case.group, backend=backend)


@pytest.mark.parametrize(
    ("backend", "transports", "launch"),
    [
        ("torch", TRANSPORTS, "auto"),
        full("triton", TRANSPORTS, "auto"),
        full("triton", ["push"], "staged"),
    ],
)
def test_transports(backend, transports, launch):
    if backend == "triton" and DEVICE.type == "cuda":
        pytest.skip("its ranks are CPU processes, which need the interpreter")
    run_ranks(2, _over_two_ranks, backend, transports, launch)


def test_auto_says_once_that_a_cpu_emulates(caplog):
    backends._warn_once.cache_clear()
    case = moe_case(fp8="blockwise")
    with caplog.at_level(logging.INFO, "tileweave"):
        assert_same_bits(case.run(), case.run(backend="torch"))
    assert caplog.text.count("for checking and not for speed") == 1


@pytest.mark.parametrize(
    ("case", "keywords", "message"),
    [
        ({"fp8": "e4m3"}, {}, "fp8='e4m3' is unknown"),
        ({"fp8": True}, {}, "fp8=True is unknown"),
        ({"ranks": (0, 2)}, {}, "not built for lora"),
        *(
            ({}, {"backend": name}, f"backend='{name}' is not built for fp8")
            for name in ("native", "torch-ascend910b")
        ),
    ],
)
def test_refusals(case, keywords, message):
    with pytest.raises(ValueError, match=message):
        moe_case(**FP8 | case).run(**keywords)


@pytest.mark.parametrize("name", ["auto", "triton"])
def test_a_gpu_without_fp8_raises(monkeypatch, name):
    a100 = SimpleNamespace(major=8, minor=0, multi_processor_count=108)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: a100)
    with pytest.raises(ValueError, match=r"not built for fp8=.* needs an NVIDIA GPU of the Ada"):
        backends.select_backend(
            name, torch.device("cuda", 9), MoeSpec(16, 8, 8, 1, 1, fp8="blockwise")
        )
