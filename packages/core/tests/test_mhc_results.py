"""Results and gradients of both backends, against the FP64 reference."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tileweave import mega_mhc, mhc_post_mix
from tileweave_kernels.common.mhc import MhcOutputs
from tileweave_kernels.reference.mhc import post_mix_reference
from tileweave_testing.accuracy import BACKENDS, DEVICE, assert_matches
from tileweave_testing.mhc_cases import assert_same_bits, mhc_case

pytestmark = [pytest.mark.filterwarnings("ignore:.*CuBLAS"), pytest.mark.usefixtures("nan_memory")]
forms = pytest.mark.parametrize("shifted", [False, True], ids=["classic", "shifted"])
MEGATRON = {"eps_inside_sqrt": False, "projection_eps": 1e-6, "round_mixes": True}


def case_of(*sizes, **keywords):
    """Few iterations unless a test asks for more: the interpreter spends its time on them."""
    return mhc_case(*sizes, device=DEVICE, **{"num_iters": 2} | keywords)


def check(backend, *sizes, token_tile=None, **keywords):
    case = case_of(*sizes, **keywords)
    case.check(case.run(backend=backend, token_tile=token_tile))


@forms
@pytest.mark.parametrize(("opens", "norm"), [*itertools.product([False, True], repeat=2)])
def test_every_form(backend, shifted, opens, norm):
    check(backend, 5, 40, shifted=shifted, opens=opens, norm=norm)


@forms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "maths", [pytest.param({}, marks=pytest.mark.full), MEGATRON], ids=["default", "megatron"]
)
def test_16_bit_activations_are_as_close_as_plain_pytorch(backend, shifted, dtype, maths):
    case = case_of(32, 96, shifted=shifted, dtype=dtype, **maths)
    case.check_beside_plain_pytorch(case.run(backend=backend))


@pytest.mark.parametrize(("streams", "shifted"), [(2, False), (2, True), (3, False), (8, True)])
def test_stream_counts(backend, streams, shifted):
    check(backend, 5, 24, streams, shifted=shifted)


@pytest.mark.parametrize("streams", [3, 5, 6, 7])
def test_stream_counts_that_need_padding_through_every_iteration(backend, streams):
    check(backend, 2, 24, streams, num_iters=20)


@pytest.mark.parametrize("num_iters", [1, 11, 20])
def test_iteration_counts(backend, num_iters):
    check(backend, 3, 16, num_iters=num_iters)


@pytest.mark.parametrize("eps_inside_sqrt", [False, True])
def test_each_epsilon_is_where_it_belongs(backend, eps_inside_sqrt):
    epsilons = {"hc_eps": 0.05, "norm_eps": 0.3, "projection_eps": 0.7}
    check(backend, 3, 16, eps_inside_sqrt=eps_inside_sqrt, **epsilons)


@pytest.mark.parametrize("tokens", [0, (2, 0), (), (2, 3), (2, 1, 2), 1, 3, 21], ids=str)
def test_leading_shapes(backend, tokens):
    check(backend, tokens, 16)


@forms
@pytest.mark.parametrize(
    "backend", [pytest.param(b, marks=[pytest.mark.full] * (b == "triton")) for b in BACKENDS]
)
@pytest.mark.parametrize(
    ("tokens", "hidden"), [(112, 64), (129, 64), (300, 17), (1, 2048), (3, 5120), (21, 7168)]
)
def test_awkward_sizes(backend, shifted, tokens, hidden):
    if backend == "triton" and DEVICE.type == "cpu" and hidden > 2048:
        pytest.skip("minutes in the interpreter")
    check(backend, tokens, hidden, shifted=shifted)


@forms
def test_several_tiles_each_way(backend, shifted):
    check(backend, 17, 520, 2, shifted=shifted, token_tile=7)


@pytest.mark.parametrize("name", MhcOutputs._fields)
def test_missing_output_gradients(backend, name):
    case = case_of(3, 16).with_grads(name)
    case.check(case.run(backend=backend))


def test_the_residual_mix_is_applied_transposed(backend):
    case = case_of(1, 16)
    residual = torch.arange(1.0, 5.0, device=DEVICE).view(1, 4, 1).expand(1, 4, 16)
    case = case.with_inputs(
        residual=residual,
        previous_output=torch.zeros_like(case.inputs.previous_output),
        previous_residual_mix=torch.eye(4, device=DEVICE).roll(1, 1)[None],
    )
    new_residual = mega_mhc(*case.inputs, num_iters=1, backend=backend)[0]
    assert new_residual[0].T.tolist() == [[4, 1, 2, 3]] * 16


@pytest.mark.parametrize("scale", [1e-8, 30.0, 1e4])
@pytest.mark.parametrize(("streams", "num_iters"), [(4, 3), (4, 20), (3, 20)])
def test_very_large_and_very_small_logits(backend, streams, num_iters, scale):
    case = case_of(4, 16, streams, num_iters=num_iters)
    case = case.with_inputs(bias=case.inputs.bias * scale, alpha=case.inputs.alpha * min(scale, 1))
    case.check(case.run(backend=backend))


@forms
@pytest.mark.parametrize("eps_inside_sqrt", [False, True])
def test_all_zero_tokens(backend, shifted, eps_inside_sqrt):
    case = case_of(4, 16, shifted=shifted, eps_inside_sqrt=eps_inside_sqrt)
    case.inputs.residual[1] = 0
    case.inputs.previous_output[1] = 0
    results = case.run(backend=backend)
    case.check(results)
    assert not results["block_input"][1].any()


def test_strided_inputs_and_gradients(backend):
    case = case_of(5, 16, shifted=True)
    expected = case.run(backend=backend)
    strided = [
        tensors._make(torch.stack([x, x], -1)[..., 0] for x in tensors)
        for tensors in (case.inputs, case.grads)
    ]
    results = type(case)(*strided, case.maths).run(backend=backend)
    assert_same_bits(results, expected)


def test_the_post_mix_alone(backend):
    case = case_of((2, 3), 40)
    output, residual, _, post, mix = case.inputs[:5]
    narrow = [x.requires_grad_() for x in (output, residual, post, mix)]
    wide = [x.detach().double().requires_grad_() for x in narrow]
    ours, expected = mhc_post_mix(*narrow, backend=backend), post_mix_reference(*wide)
    assert_matches(ours, expected)
    ours.backward(case.grads.new_residual)
    expected.backward(case.grads.new_residual.double())
    for leaf, reference in zip(narrow, wide, strict=True):
        assert_matches(leaf.grad, reference.grad)


def test_a_token_that_is_not_finite_spoils_no_other(backend):
    case = case_of(4, 16, shifted=True, dtype=torch.bfloat16)
    expected = case.run(backend=backend)
    case.inputs.residual[3, 0, 0] = torch.inf
    with np.errstate(all="ignore"):
        results = case.run(backend=backend)
    assert not results["block_input"][3].isfinite().all()
    for name in (*MhcOutputs._fields, "grad_residual", "grad_previous_residual_mix"):
        assert torch.equal(results[name][:3], expected[name][:3]), name


@pytest.mark.parametrize(
    ("backend", "most_tokens", "most_streams", "num_examples"),
    [
        *((b, 40, 9, 40) for b in BACKENDS if b != "triton"),
        pytest.param("triton", 10, 8, 20, marks=pytest.mark.full),
    ],
)
def test_any_sizes(backend, most_tokens, most_streams, num_examples):
    @settings(max_examples=num_examples)
    @given(
        sizes=st.tuples(
            st.integers(2, most_tokens), st.integers(8, 90), st.integers(2, most_streams)
        ),
        token_tile=st.none() | st.integers(1, 20),
        form=st.fixed_dictionaries(
            dict.fromkeys(("shifted", "opens", "norm", "eps_inside_sqrt"), st.booleans())
        ),
        num_iters=st.integers(1, 25),
    )
    def check_one(sizes, token_tile, form, num_iters):
        check(backend, *sizes, token_tile=token_tile, num_iters=num_iters, **form)

    check_one()


def test_a_single_stream(backend):
    case = case_of(3, 16, 1).with_grads("new_residual", "pre_mix", "post_mix", "block_input")
    case.check(case.run(backend=backend))
