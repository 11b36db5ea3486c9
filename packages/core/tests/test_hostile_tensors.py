"""Whatever a tensor is, or becomes between the passes, a call gives PyTorch's result or raises."""

import os

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

import tileweave
from tileweave import MegaMhcGrad, mega_mhc, mega_moe
from tileweave_kernels.common.mhc import MhcOutputs
from tileweave_kernels.reference.mhc import mhc_reference
from tileweave_kernels.reference.moe import moe_reference
from tileweave_testing.accuracy import BACKENDS, DEVICE, assert_matches
from tileweave_testing.mhc_cases import mhc_case
from tileweave_testing.moe_cases import KINDS, grouped_case, moe_case

ERRORS = (RuntimeError, TypeError, ValueError)
NUM_EXAMPLES = int(os.environ.get("HOSTILE_EXAMPLES", 150))


class Tagged(torch.nn.Parameter):
    pass


def resized(tensor, num_bytes):
    tensor.untyped_storage().resize_(num_bytes)
    return tensor


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def zero(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


SAME_VALUES = {
    "plain": lambda t: t,
    "negated lazily": lambda t: torch._neg_view(-t),
    "misaligned": misaligned,
    "with gaps": lambda t: torch.stack([t, t], -1)[..., 0],
    "reversed axes": lambda t: (
        t.permute(*range(t.dim())[::-1]).contiguous().permute(*range(t.dim())[::-1])
    ),
    "copy on write": torch._lazy_clone,
    "a subclass": lambda t: Tagged(t, requires_grad=False),
}
OTHER_VALUES = {"zero": zero, "expanded": lambda t: t[:1].expand_as(t)}
UNUSABLE = {
    "freed": lambda t: resized(t, 0),
    "half freed": lambda t: resized(t, t.nbytes // 2),
    "a freed subclass": lambda t: resized(Tagged(t, requires_grad=False), 0),
    "freed and negated": lambda t: resized(torch._neg_view(t), 0),
    "freed with gaps": lambda t: resized(torch.stack([t, t], -1)[..., 0], t.nbytes),
    "sparse": lambda t: t.to_sparse(),
    "nested": lambda t: torch.nested.nested_tensor([t, t]),
    "meta": lambda t: t.to("meta"),
    "shorter": lambda t: t[1:],
    "flat": lambda t: t.flatten()[1:],
    "double": lambda t: t.double(),
    "a wrapper": lambda t: TwoTensor(t, t.clone()),
}
BETWEEN_PASSES = {
    "released": lambda t: t.new_empty(0),
    "a shard": lambda t: t.flatten()[: t.numel() // 2].clone(),
    "shorter": lambda t: t[1:].clone(),
    "narrower": lambda t: t.half(),
    "freed": lambda t: resized(t.clone(), 0),
    "half freed": lambda t: resized(t.clone(), t.nbytes // 2),
    **{name: SAME_VALUES[name] for name in ("misaligned", "with gaps", "reversed axes")},
}


def moe_block(case):
    """The tensors with the upstream gradient last, a call on them, and its plain PyTorch twin."""

    def call(function):
        def run(x, ids, weights, *experts, **keywords):
            stacks, own = case.arguments(experts)
            return (function(x, ids, weights, *stacks, **own, **keywords),)

        return run

    tensors = [case.x, case.ids, case.weights, *case.experts, case.dy]
    return tensors, call(getattr(case, "call", mega_moe)), call(moe_reference)


def mhc_block(case):
    def call(function):
        return lambda *inputs, **keywords: function(*inputs, **case.maths, **keywords)

    return [*case.inputs, *case.grads], call(mega_mhc), call(mhc_reference)


BLOCKS = {
    "moe": moe_block(moe_case(5, 16, 16, 2, device=DEVICE)),
    "moe with more": moe_block(
        moe_case(5, 16, 16, 2, device=DEVICE, pair=True, biases=(True, True), ranks=(2, 3))
    ),
    "transposed": moe_block(moe_case(5, 16, 16, 2, device=DEVICE, **KINDS["gpt-oss"])),
    "mhc": mhc_block(mhc_case(3, 16, 2, shifted=True, device=DEVICE, num_iters=2)),
}


def step(function, tensors, index=None, between=None, **keywords):
    num_results = 1 if len(tensors) != 14 else len(MhcOutputs._fields)
    inputs, grads = tensors[:-num_results], tensors[-num_results:]
    leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    results = function(*inputs, **keywords)
    if between and tensors[index].is_floating_point():
        tensors[index].data = between(tensors[index].detach())
    return [*results, *torch.autograd.grad(results, leaves, grads)]


def try_one(backend, block, index, kind, is_later):
    tensors, ours, plain = BLOCKS[block]
    tensors, index = [tensor.detach().clone() for tensor in tensors], index % len(tensors)
    clean = [tensor.clone() for tensor in tensors]
    if is_later:
        spoil, must_work = None, kind in SAME_VALUES
    else:
        spoil, must_work = (SAME_VALUES | OTHER_VALUES | UNUSABLE)[kind], kind not in UNUSABLE
        tensors[index] = spoil(tensors[index])
        clean[index] = spoil(clean[index]).clone() if kind in OTHER_VALUES else clean[index]
    try:
        results = step(ours, tensors, index, is_later and BETWEEN_PASSES[kind], backend=backend)
        tileweave.check()
    except ERRORS:
        assert not must_work
        return
    if kind == "narrower":
        return  # Its values have changed, as they would for PyTorch's own backward.
    for result, expected in zip(results, step(plain, clean), strict=True):
        result = result.a if isinstance(result, TwoTensor) else result
        torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("backend", [*BACKENDS, *["torch-ascend910b"] * (DEVICE.type == "cpu")])
def test_any_tensor_in_any_place(backend):
    is_interpreted = (backend, DEVICE.type) == ("triton", "cpu")
    kinds = [(kind, False) for kind in SAME_VALUES | OTHER_VALUES | UNUSABLE]
    kinds += [(kind, True) for kind in BETWEEN_PASSES]

    @settings(max_examples=NUM_EXAMPLES // (10 if is_interpreted else 1))
    @given(st.sampled_from([*BLOCKS]), st.integers(0, 13), st.sampled_from(kinds))
    @example("moe", 3, ("released", True))
    @example("moe", 4, ("a shard", True))
    @example("moe", 0, ("shorter", True))
    @example("moe", 3, ("a freed subclass", False))
    @example("mhc", 5, ("released", True))
    def check(block, index, kind):
        try_one(backend, block, index, *kind)

    check()


@pytest.mark.parametrize("spoil", ["released", "shorter", "narrower", "half freed"])
def test_main_grads_that_change_between_the_passes(backend, spoil):
    case = moe_case(5, 16, 16, 2, device=DEVICE)
    main_grads = [torch.zeros_like(weight) for weight in case.experts]
    y, _ = case.start(backend=backend, main_grads=main_grads)
    main_grads[1].data = BETWEEN_PASSES[spoil](main_grads[1])
    with pytest.raises(RuntimeError, match=r"main_grads.*restore it"):
        y.backward(case.dy)


def test_the_gradient_of_sgn_is_a_zero_without_memory(backend):
    for case in (moe_case(5, 16, 16, 2, device=DEVICE), grouped_case((3, 1), device=DEVICE)):
        y, leaves = case.start(backend=backend)
        assert not any(grad.any() for grad in torch.autograd.grad(torch.sgn(y).sum(), leaves))


def test_a_backward_by_hand_checks_its_cache():
    case = mhc_case(3, 16, 2, device=DEVICE)
    *_, cache = mega_mhc(*case.inputs, return_cache=True)
    cache.statistics.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="statistics has been freed"):
        MegaMhcGrad()(*case.grads, *case.inputs, cache)


def test_autocast_reads_no_freed_weight():
    case = moe_case(device=DEVICE)
    resized(case.experts[0], 0)
    with torch.autocast(DEVICE.type, torch.bfloat16), pytest.raises(RuntimeError, match="freed"):
        case.start()


def test_sizes_past_the_limits_are_refused_before_anything_is_copied():
    moe, mhc = moe_case(), mhc_case()
    x, ids, weights = (t[:1].expand(2**30, -1) for t in (moe.x, moe.ids, moe.weights))
    with pytest.raises(ValueError, match="2147483648 routes; pass at most 1073741824"):
        mega_moe(x, ids, weights, *moe.experts)
    many = [t if t is None else t[:1].expand(2**31, *t.shape[1:]) for t in mhc.inputs[:5]]
    with pytest.raises(ValueError, match="2147483648 tokens; pass at most 1073741824"):
        mega_mhc(*many, *mhc.inputs[5:])
    with pytest.raises(ValueError, match="pass at most 1000"):
        mhc.run(num_iters=2**62)
    mhc.check(mhc.run(token_tile=2**62))


@pytest.mark.parametrize("activation", ["relu", "relu2", "reglu", "reglu2"])
def test_a_gate_that_overflows_to_minus_infinity_is_shut(backend, activation):
    case = moe_case(5, 16, 16, 2, device=DEVICE, dtype=torch.float16, activation=activation)
    case.x[:, 0], case.experts[0][:, :, 0] = 300, 0
    case.experts[0][:, 3, 0] = -300
    results, expected = case.run(backend=backend), case.run(moe_reference)
    for name, result in results.items():
        assert result.isfinite().all(), name
        assert_matches(result, case.reference()[name], torch.float16, name)
        assert expected[name].isfinite().all(), name
