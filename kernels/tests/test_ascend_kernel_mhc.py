"""`mega_mhc` through the Ascend kernel in PTO-ISA's simulator."""

import pytest
import torch

from tileweave import MegaMhc, MegaMhcGrad, mega_mhc, mhc_post_mix
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.ascend_simulator import SINGLE_LAUNCH, delayed, simulated_npu
from tileweave_testing.mhc_cases import assert_same_bits, mhc_case

pytestmark = pytest.mark.ascend
both_forms = pytest.mark.parametrize("shifted", [False, True], ids=["classic", "shifted"])
BF16 = torch.bfloat16


def bf16_case(*sizes, **keywords):
    return mhc_case(*sizes, dtype=BF16, **keywords)


@both_forms
@pytest.mark.parametrize(
    ("sizes", "keywords"),
    [
        *(((tokens, 24), {}) for tokens in (1, 3, 21, 112, 129)),
        *(((2, hidden), {}) for hidden in (2048, 5120, 7168)),
        (((3, 7), 301), {}),
        *(((9, 35, streams), {}) for streams in (1, 2, 3, 8)),
        ((21, 40), {"opens": True}),
        ((21, 40), {"norm": False}),
        ((21, 40), {"opens": True, "norm": False, "num_iters": 1}),
        ((21, 40), {"eps_inside_sqrt": False, "projection_eps": 0.1, "round_mixes": True}),
        ((21, 40), {"hc_eps": 0.01, "norm_eps": 0.5, "num_iters": 3}),
    ],
    ids=str,
)
def test_a_pass_is_one_launch_that_matches_the_reference(sizes, keywords, shifted):
    case = bf16_case(*sizes, shifted=shifted, **keywords)
    with simulated_npu() as launches:
        case.check(case.run(**SINGLE_LAUNCH))
    assert [launch.table.plan.direction for launch in launches] == ["forward", "backward"]


@both_forms
def test_it_is_as_accurate_as_plain_pytorch(shifted):
    case = bf16_case(37, 96, shifted=shifted)
    with simulated_npu(24):
        case.check_beside_plain_pytorch(results := case.run(**SINGLE_LAUNCH))
    assert sum(name.startswith("grad_") for name in results) == 8 + shifted


@both_forms
@pytest.mark.parametrize("token_tile", [1, 40, 100])
def test_any_token_tile(token_tile, shifted):
    case = bf16_case(133, 16, shifted=shifted, num_iters=2)
    with simulated_npu():
        case.check(case.run(token_tile=token_tile, **SINGLE_LAUNCH))


def test_a_small_batch_has_a_task_for_every_vector_core():
    case = bf16_case(129, 8, num_iters=1)
    with simulated_npu(4) as launches:
        case.check(case.run(**SINGLE_LAUNCH))
    tasks = [task for task in launches[0].table.plan.tasks if task.op == "post_mix"]
    assert len(tasks) == 2 * 8


@both_forms
@pytest.mark.parametrize("graded", ["new_residual", "residual_mix", "block_input"])
def test_results_without_a_gradient(graded, shifted):
    case = bf16_case(shifted=shifted).with_grads(graded)
    with simulated_npu():
        case.check(case.run(**SINGLE_LAUNCH))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_norm_weight_of_another_dtype(dtype):
    case = bf16_case()
    case = case.with_inputs(norm_weight=case.inputs.norm_weight.to(dtype))
    with simulated_npu():
        case.check(case.run(**SINGLE_LAUNCH))


@both_forms
def test_a_padding_token_of_zeros_and_saturated_logits(shifted):
    case = bf16_case(shifted=shifted)
    case.inputs.residual[2] = case.inputs.previous_output[2] = 0
    case.inputs.bias[::5] = 120
    case.inputs.bias[1::7] = -120
    with simulated_npu():
        case.check(case.run(**SINGLE_LAUNCH))


@both_forms
def test_the_bits_depend_on_neither_the_workspace_nor_the_cores_nor_their_delays(shifted):
    case = bf16_case(50, 16, shifted=shifted, num_iters=2)
    with simulated_npu(poison=False):
        expected = case.run(token_tile=16, **SINGLE_LAUNCH)
    for cores in (1, 3):
        with simulated_npu(cores):
            for seed in range(5):
                with delayed(seed):
                    assert_same_bits(case.run(token_tile=16, **SINGLE_LAUNCH), expected)


def test_the_mix_goes_from_its_rows_to_its_columns():
    streams = torch.arange(1.0, 5, dtype=BF16)[None, :, None].repeat(1, 1, 8)
    output, mix = torch.zeros(1, 8, dtype=BF16), torch.eye(4).roll(1, 1)[None]
    with simulated_npu():
        mixed = mhc_post_mix(output, streams, torch.ones(1, 4), mix, **SINGLE_LAUNCH)
    assert mixed[0].T.tolist() == [[4, 1, 2, 3]] * 8


def test_the_post_mix_alone():
    case = bf16_case(70, 40)
    output, residual, _, post, mix, *_ = case.inputs
    leaves = [tensor.requires_grad_() for tensor in (output, residual, post, mix)]
    with simulated_npu():
        mixed = mhc_post_mix(*leaves, **SINGLE_LAUNCH)
        grads = torch.autograd.grad(mixed, leaves, case.grads.new_residual)
    expected = case.with_grads("new_residual").reference()
    assert_matches(mixed, expected["new_residual"], BF16)
    names = ("previous_output", "residual", "previous_post_mix", "previous_residual_mix")
    for name, grad in zip(names, grads, strict=True):
        assert_matches(grad, expected[f"grad_{name}"], BF16, name)


@pytest.mark.parametrize("opens", [False, True])
def test_closing_a_chain_with_its_weighted_sum(opens):
    case = bf16_case(70, 40, shifted=True, opens=opens, norm=False).with_grads("block_input")
    named = dict(zip(case.inputs._fields, case.inputs[:5], strict=False))
    leaves = {name: tensor.requires_grad_() for name, tensor in named.items() if tensor is not None}
    with simulated_npu():
        summed = MegaMhc(40, **SINGLE_LAUNCH).close(**named)
        grads = torch.autograd.grad(summed, [*leaves.values()], case.grads.block_input)
    expected = case.reference()
    assert_matches(summed, expected["block_input"], BF16)
    for name, grad in zip(leaves, grads, strict=True):
        assert_matches(grad, expected[f"grad_{name}"], BF16, name)


def test_mega_mhc_grad_gives_autograds_nine_gradients():
    case = bf16_case(shifted=True)
    with simulated_npu() as launches:
        *_, cache = mega_mhc(*case.inputs, return_cache=True, **SINGLE_LAUNCH)
        grads = MegaMhcGrad()(*case.grads, *case.inputs, cache)
        assert len(launches) == 2
        expected = case.run(**SINGLE_LAUNCH)
    for name, grad in zip(case.inputs._fields, grads, strict=True):
        assert torch.equal(grad, expected[f"grad_{name}"]), name


def test_a_chain_of_modules_under_the_compiler():
    boundary, x = MegaMhc(24, dtype=BF16, **SINGLE_LAUNCH), torch.randn(2, 5, 24, dtype=BF16)

    def chain(x):
        residual, *mixes, block_input = boundary(*boundary.open(x))
        return boundary.close(block_input, residual, *mixes)

    with simulated_npu() as launches:
        expected = torch.autograd.grad(chain(x).square().sum(), boundary.phi)
        assert len(launches) == 4
        y = torch.compile(chain, backend="aot_eager", fullgraph=True)(x)
        assert torch.equal(*torch.autograd.grad(y.square().sum(), boundary.phi), *expected)
    assert len(launches) == 8
