"""What only a GPU can show: real sizes, captured graphs and offsets past 32 bits."""

import pytest
import torch

from tileweave_testing.accuracy import assert_matches
from tileweave_testing.memory import empty_is_nan
from tileweave_testing.mhc_cases import MhcCase, assert_same_bits, mhc_case

pytestmark = pytest.mark.gpu
forms = pytest.mark.parametrize("shifted", [False, True], ids=["classic", "shifted"])


def case_of(*sizes, dtype=torch.bfloat16, **keywords):
    return mhc_case(*sizes, dtype=dtype, device="cuda", **keywords)


@pytest.mark.parametrize(
    ("hidden", "streams", "shifted", "dtype"),
    [
        (2048, 4, False, torch.bfloat16),
        (5120, 4, True, torch.bfloat16),
        (7168, 4, False, torch.bfloat16),
        (16384, 4, False, torch.bfloat16),
        (1001, 2, True, torch.bfloat16),
        (1000, 8, False, torch.bfloat16),
        (2048, 4, True, torch.float16),
        (7168, 4, False, torch.float32),
    ],
    ids=str,
)
def test_model_sizes(hidden, streams, shifted, dtype):
    for tokens in (1, 3, 21, 112, 129, 1001):
        case = case_of(tokens, hidden, streams, shifted=shifted, dtype=dtype)
        with empty_is_nan():
            ours = case.run(backend="triton")
        case.check(ours)
    if dtype != torch.float32:
        case.check_beside_plain_pytorch(ours)


@forms
def test_the_same_bits_while_another_stream_is_busy(shifted):
    case, noise = case_of(4001, 2048, shifted=shifted), torch.randn(2048, 2048, device="cuda")
    expected, other = case.run(), torch.cuda.Stream()
    for run in range(40):
        with torch.cuda.stream(other):
            for _ in range(run % 4):
                noise @ noise
        assert_same_bits(case.run(), expected)


@forms
def test_a_captured_graph_replays_on_new_values(shifted):
    case, other = (case_of(300, 2048, shifted=shifted, seed=seed) for seed in range(2))
    expected, graph = other.run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.run()
    for static, new in zip(case.inputs + case.grads, other.inputs + other.grads, strict=True):
        if static is not None:
            static.copy_(new)
    graph.replay()
    assert_same_bits(results, expected)


def test_unaligned_tensors_after_aligned_ones():
    case = case_of(33, 2048, shifted=True)
    case.run()
    shifted_by_one = (
        tensors._make(torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape) for x in tensors)
        for tensors in (case.inputs, case.grads)
    )
    case.check(MhcCase(*shifted_by_one, case.maths).run())


@forms
def test_a_residual_of_more_than_2_to_the_31_values(shifted):
    if torch.cuda.mem_get_info()[0] < 28 << 30:
        pytest.skip("needs 28 GiB of free GPU memory")
    case = case_of((1 << 15) + 77, 16384, shifted=shifted)
    assert case.inputs.residual.numel() > 1 << 31
    # With no gradient on the other tokens, the parameters' gradients are the last tokens' too.
    for grad in case.grads:
        grad[:-100] = 0
    results = case.run()
    last = MhcCase(
        case.inputs._make(
            [x if x is None else x[-100:] for x in case.inputs[:5]] + [*case.inputs[5:]]
        ),
        case.grads._make(grad[-100:] for grad in case.grads),
        case.maths,
    )
    for name, expected in last.reference().items():
        assert_matches(results[name][-len(expected) :], expected, torch.bfloat16, name)
