"""Other activations, biases and LoRA: their results, their gradients' memory, and their errors."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from tileweave import Activation, Lora, MegaMoe, mega_moe
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.reference.moe import activation_reference, moe_reference
from tileweave_plan.moe.activation import NAMES
from tileweave_testing.accuracy import BACKENDS, DEVICE, assert_matches
from tileweave_testing.moe_cases import KINDS, assert_same_bits, grouped_case, moe_case

pytestmark = pytest.mark.usefixtures("nan_memory")
EVERY_BACKEND = [*BACKENDS, *["torch-ascend910b"] * (DEVICE.type == "cpu")]
backends = pytest.mark.parametrize("backend", EVERY_BACKEND)
ACTIVATIONS = [
    *map(Activation, NAMES[1:]),
    Activation(limit=0.8, alpha=1.702, offset=1),
    Activation(limit=0.4, limit_after=True),
    Activation(gate_cap=2, up_cap=5, offset=-0.5),
    Activation("geglu", limit=1, gate_cap=0.7, interleaved=True),
    Activation("relu2", gate_cap=1.5),
    Activation("silu", limit=1, alpha=2),
]
ALL = {"biases": (True, True), "ranks": (5, 8)}


def case_of(*sizes, **keywords):
    return moe_case(*sizes, device=DEVICE, **keywords)


def test_the_reference_computes_what_the_models_define():
    z = 4 * torch.randn(64, 2, dtype=torch.float64)
    g, u = z.chunk(2, 1)
    low, clamped = g.clamp(max=7), u.clamp(-7, 7)
    for activation, expected in (
        (Activation(limit=7, alpha=1.702, offset=1), low * (1.702 * low).sigmoid() * (clamped + 1)),
        (Activation(limit=7, limit_after=True), F.silu(g).clamp(max=7) * clamped),
        (Activation(gate_cap=4, up_cap=3), 4 * (g / 4).tanh() * g.sigmoid() * 3 * (u / 3).tanh()),
        (Activation("geglu_tanh", gate_cap=1e30), F.gelu(g, approximate="tanh") * u),
        (Activation("relu2", gate_cap=4), (4 * (z / 4).tanh()).relu() ** 2),
    ):
        torch.testing.assert_close(activation_reference(z, activation), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.name)
def test_every_activation_matches(backend, activation):
    for scale in (0.02, 3) if activation.gate_cap else (3,):
        case = case_of(9, 16, 12, 1, 1, activation=activation, scale=scale)
        case.check(case.run(backend=backend))


@backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_errors_are_close_to_plain_pytorchs(backend, kind, dtype):
    if backend == "triton" and DEVICE.type == "cpu" and dtype != torch.bfloat16:
        pytest.skip("the random shapes cover FP32 in the interpreter")
    case = case_of(48, 72, 40, 2, dtype=dtype, lowest_id=-1, **KINDS[kind])
    ours, plain = case.run(backend=backend), case.run(moe_reference)
    for name, exact in case.reference().items():
        bound = 1e-5 if dtype == torch.float32 else 1.5 * relative_error(plain[name], exact)
        assert relative_error(ours[name], exact) <= bound, name


@pytest.mark.parametrize("backend", [name for name in EVERY_BACKEND if name != "triton"])
@pytest.mark.parametrize("tokens", [2, 700])
@pytest.mark.parametrize("activation", [Activation(interleaved=True), "swiglu", "relu2"])
def test_many_tiles_and_a_rank_of_several(backend, activation, tokens):
    case = case_of(tokens, 300, 270, 2, activation=activation, biases=(True, True), ranks=(70, 130))
    case.check(case.run(backend=backend))


@backends
def test_a_pair_of_weights_shares_one_bias_and_one_lora(backend):
    case = case_of(5, 16, 16, 2, pair=True, layout="EIO", **ALL)
    case.check(case.run(backend=backend))


def test_factors_may_have_any_strides(backend):
    """PEFT keeps the experts on the last axis of B."""
    case = case_of(5, 16, 16, 2, **ALL)
    turned = [t.movedim(0, -1).contiguous().movedim(-1, 0) for t in case.experts]
    case = replace(case, experts=tuple(turned))
    case.check(case.run(backend=backend))


@backends
@pytest.mark.parametrize("frozen", ["dw1 dw2", "dw1 dw2 da1 db2 dgate_up_bias", "da1 db1 da2 db2"])
def test_any_parameters_may_be_frozen(backend, frozen):
    case = replace(case_of(5, 16, 16, 2, **ALL), frozen=frozen.split())
    case.check(case.run(backend=backend))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_lora_allocates_nothing_of_a_weights_size(backend):
    case = replace(moe_case(8, 256, 128, 8, ranks=(4, 4)), frozen=("dw1", "dw2"))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        case.run(backend=backend)
    largest = max(event.self_cpu_memory_usage for event in run.events())
    assert 0 < largest < case.experts[1][0].nbytes


@backends
@pytest.mark.parametrize("delays", [False, True])
def test_main_grads_may_leave_out_frozen_tensors(backend, delays):
    case = grouped_case((3, 0, 2), 1, 16, 16, device=DEVICE, delays=delays, reverse=True, **ALL)
    case = replace(case, frozen=("dw1", "dw2", "ddown_bias"))
    pairs = zip(case.names[2:], case.experts, strict=True)
    grads = {name: None if name in case.frozen else torch.ones_like(t) for name, t in pairs}
    case.gradients(*case.start(backend=backend, main_grads=[*grads.values()]))
    for name, expected in [*replace(case, delays=False).reference().items()][3:]:
        assert_matches(grads[name] - 1, expected, name=name)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "triton"])
def test_the_factors_gradients_have_the_same_bits_on_any_threads(backend):
    case = case_of(512, experts=8, top_k=4, dtype=torch.bfloat16, **ALL)
    first, threads = case.run(backend=backend), torch.get_num_threads()
    try:
        for turn in range(10):
            torch.set_num_threads(1 + turn % 3 if backend == "native" else threads)
            assert_same_bits(case.run(backend=backend), first)
    finally:
        torch.set_num_threads(threads)


def test_the_module_owns_biases_and_takes_lora():
    case = moe_case(activation="gelu", layout="EIO", **ALL)
    module = MegaMoe(
        64, 32, 4, 2, layout="EIO", activation="gelu", gate_up_bias=True, down_bias=True
    )
    assert 0 < module.down_bias.abs().max() <= 32**-0.5
    case = replace(case, experts=(*module.parameters(), *case.experts[4:]))
    lora = case.arguments(case.experts)[1]["lora"]
    with torch.autocast("cpu", torch.bfloat16):
        module(case.x, case.ids, case.weights, lora).backward(case.dy)
    for parameter, expected in zip(
        module.parameters(), [*case.reference().values()][3:7], strict=True
    ):
        assert_matches(parameter.grad, expected, torch.bfloat16)
    assert [*MegaMoe(64, 32, 4, 2).state_dict()] == ["gate_up_weight", "down_weight"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_holds_the_whole_call(dynamic):
    case = replace(case_of(**KINDS["gpt-oss"], ranks=(3, 4)), frozen=("dw1", "dw2", "ddown_bias"))
    case = replace(case, activation=replace(case.activation, limit=None, up_cap=3), limit=2.0)
    compiled = torch.compile(mega_moe, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_same_bits(case.run(compiled), case.run())


CASE = moe_case(**ALL)
W1, W2, BIAS, _, A, B, *_ = CASE.experts


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"activation": "mish"}, ValueError, "activation='mish' is unknown; use one of"),
        ({"activation": F.silu}, TypeError, "must be a name or a tileweave.Activation"),
        ({"activation": "gelu"}, ValueError, r"activation='gelu' .* must be \(4, 32, 64\)"),
        ({"activation": Activation(limit=1), "swiglu_limit": 2}, ValueError, "has its own"),
        ({"gate_up_weight": W1.chunk(2, 1), "activation": "relu"}, TypeError, "needs one tensor"),
        ({"gate_up_bias": BIAS[:, :32]}, ValueError, r"gate_up_bias has shape .* \(4, 64\)"),
        ({"down_bias": BIAS.half()}, TypeError, "down_bias has dtype torch.float16"),
        ({"down_bias": True}, TypeError, "down_bias is a bool"),
        ({"lora": Lora(A, B)}, TypeError, "lora is a Lora; pass a pair"),
        ({"lora": (A, B)}, TypeError, r"lora\[0\] is a Tensor; pass a tileweave.Lora"),
        ({"lora": (None, Lora(A, B))}, ValueError, r"lora\[1\].a has shape .* \(4, 5, 32\)"),
        ({"lora": (Lora(A, B.mT), None)}, ValueError, r"lora\[0\].b has shape .* \(4, 64, 5\)"),
        ({"lora": (Lora(A[:, :0], B[..., :0]), None)}, ValueError, r"lora\[0\].a has shape"),
        ({"lora": (Lora(A, B, torch.nan), None)}, ValueError, r"lora\[0\].scale=nan"),
        ({"down_bias": BIAS, "main_grads": (W1, W2)}, TypeError, "one tensor for each of"),
    ],
)
def test_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        mega_moe(
            CASE.x, CASE.ids, CASE.weights, **{"gate_up_weight": W1, "down_weight": W2} | change
        )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"limit": -1}, "limit=-1 must be positive"),
        ({"limit_after": True}, "needs a limit"),
        ({"name": "geglu", "alpha": 2}, "alpha=2.0 is for 'swiglu' and 'silu'"),
        ({"name": "gelu", "interleaved": True}, "interleaved=True needs a gate"),
        ({"offset": "1"}, "offset='1' must be a number"),
    ],
)
def test_bad_activation(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Activation(**fields)
