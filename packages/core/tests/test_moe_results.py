"""`mega_moe` on one rank against the FP64 reference, on every backend."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tileweave import Activation, MegaMoe, mega_moe
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.reference.moe import moe_reference
from tileweave_testing.accuracy import BACKENDS, DEVICE, assert_matches
from tileweave_testing.moe_cases import EVERYTHING, KINDS, assert_same_bits, moe_case

pytestmark = pytest.mark.usefixtures("nan_memory")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def case_of(*sizes, **keywords):
    return moe_case(*sizes, device=DEVICE, **keywords)


every_kind = pytest.mark.parametrize(
    ("backend", "kind"),
    [
        pytest.param(backend, kind, id=f"{backend}-{name}", marks=[pytest.mark.full] * is_slow)
        for backend in BACKENDS
        for name, kind in (
            ("swiglu", {}),
            ("everything", EVERYTHING),
            ("ungated", KINDS["ungated"]),
        )
        for is_slow in [bool(kind) and (backend, DEVICE.type) == ("triton", "cpu")]
    ],
)


@pytest.mark.parametrize(
    ("dtype", "layout", "pair"),
    [
        (torch.float32, "EOI", False),
        (torch.float32, "EIO", True),
        (torch.bfloat16, "EOI", False),
        (torch.bfloat16, "EIO", False),
        (torch.float16, "EOI", True),
    ],
)
def test_output_and_gradients_match(backend, dtype, layout, pair):
    case = case_of(37, 72, 40, 3, dtype=dtype, layout=layout, pair=pair, lowest_id=-1)
    case.check(case.run(backend=backend))


@pytest.mark.parametrize("limit", [None, 0.5])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_error_is_close_to_plain_pytorch(backend, dtype, limit):
    case = case_of(48, 128, 64, 2, dtype=dtype, limit=limit)
    ours, plain = case.run(backend=backend), case.run(moe_reference)
    for name, exact in case.reference().items():
        assert relative_error(ours[name], exact) <= 1.5 * relative_error(plain[name], exact), name


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_limit_is_not_rounded_to_16_bits(backend, dtype):
    """Both round 0.3 up, so a 16-bit `torch.clamp` would let this gradient through."""
    one = torch.ones(1, 1, device=DEVICE, dtype=dtype)
    gate_up = one.new_full((1, 2, 1), 0.3).requires_grad_()
    assert gate_up.float().min() > 0.3
    ids = torch.zeros_like(one, dtype=torch.int64)
    mega_moe(one, ids, one, gate_up, one[None], swiglu_limit=0.3, backend=backend).backward()
    assert not gate_up.grad.any()


def test_the_limit_clamps_in_fp32(backend):
    case = case_of(limit=0.5)
    case.check(case.run(backend=backend))


@pytest.mark.parametrize(("value", "has_gradient"), [(20.0, False), (10.0, True)])
def test_gradient_beyond_and_at_the_limit(backend, value, has_gradient):
    one = torch.ones(1, 1, device=DEVICE)
    gate_up = torch.tensor([[[value], [-value]]], device=DEVICE, requires_grad=True)
    y = mega_moe(one, (one * 0).long(), one, gate_up, one[None], swiglu_limit=10, backend=backend)
    y.backward()
    assert y.item() == pytest.approx(-99.9955, abs=1e-4)
    assert (gate_up.grad != 0).flatten().tolist() == [has_gradient] * 2


@every_kind
def test_idle_experts_get_exact_zeros(backend, kind):
    case = case_of(top_k=1, **kind)
    case.with_ids([0, 1, 2, 3] * 2).run(backend=backend)
    case = case.with_ids([0, 2, 0, 0, 2, 0, 2, 0])
    results = case.run(backend=backend)
    case.check(results)
    assert not any(results[name][1::2].any() for name in case.names[2:])


@every_kind
@pytest.mark.parametrize(("dtype", "pair"), [(torch.bfloat16, False), (torch.float32, True)])
def test_main_grads_accumulate_in_fp32(backend, kind, dtype, pair):
    kind = kind | {"activation": "geglu"} if kind and dtype == torch.bfloat16 else kind
    case = case_of(top_k=1, dtype=dtype, pair=pair and not kind, **kind).with_ids(
        [0, 2, 0, 0, 2, 0, 2, 0]
    )
    before = [torch.randn_like(weight, dtype=torch.float32) for weight in case.experts]
    main_grads = [grad.clone() for grad in before]
    for _ in range(2):
        y, leaves = case.start(backend=backend, main_grads=main_grads)
        y.backward(case.dy)
    assert all(weight.grad is None for weight in leaves[2:])
    for after, start, once in zip(
        main_grads, before, [*case.reference().values()][3:], strict=True
    ):
        assert_matches(after - start, 2 * once, dtype)
        assert torch.equal(after[1::2], start[1::2])


@every_kind
def test_results_do_not_depend_on_what_the_workspaces_held(backend, kind, monkeypatch):
    case = case_of(top_k=1, **kind).with_ids([3, 1, 3, 0, 1, 3, 1, 3])
    runs = [case.run(backend=backend) for _ in range(2)]
    monkeypatch.setattr(torch, "empty", torch.zeros)
    zeroed = case.run(backend=backend)
    for run in runs:
        assert_same_bits(run, zeroed)


@every_kind
def test_slots_without_a_route_contribute_nothing(backend, kind):
    case = case_of(3, **kind).with_ids([[0, -1], [-1, 1], [-1, -1]])
    expected = case.reference()
    poisoned = replace(case, weights=case.weights.masked_fill(case.ids < 0, torch.nan))
    results = poisoned.run(backend=backend)
    for name, tensor in expected.items():
        assert_matches(results[name], tensor, name=name)
    assert not results["dweights"][case.ids < 0].any()
    assert not results["y"][2].any()
    assert not results["dx"][2].any()


@every_kind
def test_a_non_finite_token_spoils_only_its_own_experts(backend, kind):
    case = case_of(top_k=1, **kind).with_ids([0, 1, 2, 3] * 2)
    case.x[0] = torch.inf
    case.dy[0] = torch.nan
    results = case.run(backend=backend)
    assert not results["y"][0].isfinite().any()
    for name, tensor in results.items():
        assert tensor[1:].isfinite().all(), name


@pytest.mark.parametrize("ids", [[], [[-1, -1]] * 2], ids=["no tokens", "no routes"])
@every_kind
def test_nothing_to_compute_gives_zeros(backend, kind, ids):
    case = case_of(len(ids), **kind)
    case = replace(case, ids=torch.tensor(ids, device=DEVICE).long().view(len(ids), 2))
    for name, tensor in case.run(backend=backend).items():
        assert tensor.shape == case.reference()[name].shape
        assert not tensor.any()


@every_kind
def test_two_forwards_may_wait_for_their_backwards(backend, kind):
    first, second = case_of(seed=1, **kind), case_of(seed=2, **kind)
    started = [case.start(backend=backend) for case in (first, second)]
    for case, (y, leaves) in zip((first, second), started, strict=True):
        assert_same_bits(case.finish(y, leaves), case.run(backend=backend))


def test_any_strides_and_leading_axes(backend):
    case = case_of(6, 24, 8, dtype=torch.bfloat16)
    gate, up = case.experts[0].chunk(2, 1)
    shifted = torch.cat([case.experts[1].new_zeros(1), case.experts[1].flatten()])[1:]
    case = replace(
        case,
        x=case.x.T.contiguous().T.unflatten(0, (2, 3)),
        ids=case.ids.int().T.contiguous().T.unflatten(0, (2, 3)),
        weights=case.weights.bfloat16().view(2, 3, 2),
        experts=(gate, up.mT.contiguous().mT, shifted.view_as(case.experts[1])),
        dy=case.dy[:1].expand(2, 3, -1),
    )
    case.check(case.run(backend=backend))


def test_frozen_experts_and_no_grad(backend):
    case = case_of()
    x = case.x.clone().requires_grad_()
    y = mega_moe(x, case.ids, case.weights, *case.experts, backend=backend)
    y.backward(case.dy)
    assert_matches(x.grad, case.reference()["dx"])
    with torch.no_grad():
        assert torch.equal(mega_moe(x, case.ids, case.weights, *case.experts, backend=backend), y)


def test_module_under_autocast(backend):
    case = case_of()
    module = MegaMoe(64, 32, 4, 2, backend=backend, device=DEVICE)
    case = replace(case, experts=(module.gate_up_weight.data, module.down_weight.data))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y = module(case.x, case.ids, case.weights)
    y.backward(case.dy)
    assert y.dtype == torch.bfloat16
    assert module.down_weight.grad.dtype == torch.float32
    assert_matches(module.down_weight.grad, case.reference()["dw2"], torch.bfloat16)


def test_matches_the_experts_of_qwen3_moe(backend):
    qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = qwen.Qwen3MoeConfig(hidden_size=64, moe_intermediate_size=32, num_experts=4)
    config._experts_implementation = "eager"
    experts = qwen.Qwen3MoeExperts(config)

    def stock(x, ids, weights, gate_up, down, **_):
        parameters = {"gate_up_proj": gate_up, "down_proj": down}
        return torch.func.functional_call(experts, parameters, (x, ids, weights))

    case = case_of()
    ours = case.run(backend=backend)
    for name, expected in case.run(stock, torch.float64).items():
        assert_matches(ours[name], expected, name=name)


@st.composite
def cases(draw):
    experts, top_k = draw(st.integers(1, 5)), draw(st.integers(1, 3))
    tokens = draw(st.integers(1, 70))
    activation = draw(
        st.sampled_from([Activation(), Activation(interleaved=True), Activation("gelu")])
    )
    case = case_of(
        tokens,
        draw(st.integers(8, 70)),
        draw(st.integers(8, 70)),
        experts,
        top_k,
        layout=draw(st.sampled_from(["EOI", "EIO"])),
        pair=draw(st.booleans()) and activation.halves == 2,
        limit=draw(st.sampled_from([None, 1.0])),
        activation=activation,
        biases=draw(st.tuples(st.booleans(), st.booleans())),
        ranks=draw(st.tuples(*[st.sampled_from([0, 0, 1, 17])] * 2)),
    )
    favourites = draw(st.lists(st.integers(-1, experts - 1), min_size=1, max_size=6))
    picks = torch.randint(len(favourites), (tokens, top_k), generator=torch.manual_seed(tokens))
    return case.with_ids(torch.tensor(favourites)[picks])


@pytest.mark.parametrize("name", [name for name in BACKENDS if name != "triton"])
@settings(max_examples=60)
@given(cases())
def test_random_shapes_and_routings(name, case):
    case.check(case.run(backend=name))


@settings(max_examples=6)
@given(cases(), st.sampled_from(["megakernel", "staged"]))
def test_random_shapes_and_routings_on_triton(case, launch):
    case.check(case.run(backend="triton", launch=launch))
