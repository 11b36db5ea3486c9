"""Both blocks under PyTorch's checkpoint policies, modes, hooks and transforms."""

from dataclasses import replace
from functools import partial
from itertools import product, starmap

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from tileweave import mega_mhc, mega_moe
from tileweave_testing.accuracy import BACKENDS, DEVICE
from tileweave_testing.ep_cases import TRANSPORTS, SplitCase
from tileweave_testing.memory import storage_freed
from tileweave_testing.mhc_cases import mhc_case
from tileweave_testing.moe_cases import EVERYTHING, assert_same_bits, grouped_case, moe_case
from tileweave_testing.ranks import run_ranks

SAVED = {
    "nothing": lambda op: False,
    "matmuls": lambda op: "mm" in str(op),
    "everything": lambda op: True,
}


def two_boundaries(*inputs, **keywords):
    streams, _, post, mix, block_input = mega_mhc(*inputs, **keywords)
    return mega_mhc(block_input.tanh(), streams, None, post, mix, *inputs[5:], **keywords)


def two_layers(x, *others, layer=mega_moe, **keywords):
    return layer(layer(x, *others, **keywords).tanh(), *others, **keywords)


def kind_on(kind, backend):
    is_slow = kind not in ("moe", "mhc") and (backend, DEVICE.type) == ("triton", "cpu")
    return pytest.param((kind, backend), id=f"{kind}-{backend}", marks=[pytest.mark.full] * is_slow)


@pytest.fixture(
    params=starmap(kind_on, product(["moe", "lora", "grouped", "delayed", "mhc"], BACKENDS))
)
def choice(request):
    return request.param


@pytest.fixture
def backend(choice):
    return choice[1]


@pytest.fixture
def block(choice):
    kind, _ = choice
    more = EVERYTHING if kind in ("lora", "delayed") else {}
    if kind in ("moe", "lora"):
        return moe_case(5, 16, 16, 2, device=DEVICE, lowest_id=-1, **more), two_layers
    if kind == "mhc":
        return mhc_case(5, 16, 2, device=DEVICE, num_iters=2), two_boundaries
    case = grouped_case((3, 1), 1, 16, 16, device=DEVICE, delays=kind == "delayed", **more)
    return case, partial(two_layers, layer=case.call)


def selectively(function, saves):
    def policy(_, op, *arguments, **keywords):
        return CheckpointPolicy.MUST_SAVE if saves(op) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


def restrided(tensor):
    """The same values, with the axes stored in reverse order and a gap after each value."""
    room = tensor.new_zeros((*tensor.shape[::-1], 2))[..., 0]
    return room.permute([*reversed(range(tensor.dim()))]).copy_(tensor)


def hooks(only_saved_by_us=lambda tensor: tensor.dim() != 3):
    """Weights are read in place with any strides, which may change the order of a sum."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach(), lambda t: restrided(t) if only_saved_by_us(t) else t
    )


class Copying(TorchDispatchMode):
    """Returns a copy of each new tensor, as modes that trace, cache or offload do."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not function._schema.returns[0].alias_info
        return result.clone() if is_new else result


@pytest.mark.parametrize("saved", SAVED)
def test_selective_checkpointing_changes_no_bit(block, backend, saved):
    case, function = block
    results = case.run(selectively(function, SAVED[saved]), backend=backend)
    assert_same_bits(results, case.run(function, backend=backend))


def test_a_dispatch_mode_in_either_pass_changes_no_bit(block, backend):
    case, _ = block
    expected = case.run(backend=backend)
    with Copying():
        started = case.start(backend=backend)
    assert_same_bits(case.finish(*started), expected)
    started = case.start(backend=backend)
    with Copying():
        assert_same_bits(case.finish(*started), expected)


def test_a_saved_tensor_hook_may_return_other_strides(block, backend):
    case, _ = block
    with hooks():
        assert_same_bits(case.run(backend=backend), case.run(backend=backend))
    with hooks(lambda _: True):
        case.check(case.run(backend=backend))


def free_between_the_passes(case, **keywords):
    expected, (results, leaves) = case.run(**keywords), case.start(**keywords)
    outputs = results if isinstance(results, tuple) else [results]
    with storage_freed(*(leaf for leaf in leaves if leaf is not None), *outputs):
        pass
    assert_same_bits(getattr(case, "own", case).finish(results, leaves), expected)


def test_the_caller_may_free_and_restore_arguments_and_results(block, backend):
    free_between_the_passes(block[0], backend=backend)


@pytest.mark.parametrize("leaf", [0, -1])
def test_storage_that_is_still_freed_is_an_error(block, backend, leaf):
    case, _ = block
    results, leaves = case.start(backend=backend)
    with storage_freed(leaves[leaf]), pytest.raises(RuntimeError, match="has been freed"):
        case.finish(results, leaves)


def in_a_group(rank, backend, transports, kind):
    case = SplitCase([5, 3], hidden=16, width=16, **kind)
    own = case.own  # Each tensor gets storage of its own, which can then be freed.
    experts = tuple(weight.clone() for weight in own.experts)
    case.own = replace(own, x=own.x.clone(), weights=own.weights.clone(), experts=experts)
    for transport in transports:
        options = {"backend": backend, "transport": transport}
        expected = case.run(function=two_layers, **options)
        for saves in SAVED.values():
            assert_same_bits(case.run(function=selectively(two_layers, saves), **options), expected)
        with Copying(), hooks():
            assert_same_bits(case.run(function=two_layers, **options), expected)
        free_between_the_passes(case, **options)


@pytest.mark.full
@pytest.mark.parametrize(
    ("backend", "transports"),
    [
        ("native", TRANSPORTS),
        ("torch", TRANSPORTS),
        ("torch-ascend910b", ["collective"]),
        ("triton", TRANSPORTS),
    ],
)
@pytest.mark.parametrize("kind", [{}, EVERYTHING])
def test_all_of_that_holds_between_ranks(backend, transports, kind):
    if backend == "triton" and DEVICE.type == "cuda":
        pytest.skip("these ranks use CPU tensors, which need Triton's interpreter")
    run_ranks(2, in_a_group, backend, transports, kind)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda f, x: torch.func.grad(f)(x), "cannot run under torch.func"),
        (lambda f, x: torch.vmap(f)(x[None]), "cannot run under torch.func"),
        (lambda f, x: torch.jit.trace(f, x), "torch.jit.trace cannot record"),
    ],
    ids=["grad", "vmap", "trace"],
)
def test_transforms_are_refused_by_name(transform, message):
    moe, grouped, mhc = moe_case(), grouped_case((2, 1)), mhc_case()
    with pytest.raises(RuntimeError, match=message):
        transform(
            lambda x: grouped.call(x, None, grouped.weights, *grouped.experts).sum(), grouped.x
        )
    with pytest.raises(RuntimeError, match=message):
        transform(lambda x: mega_moe(x, moe.ids, moe.weights, *moe.experts).sum(), moe.x)
    with pytest.raises(RuntimeError, match=message):
        transform(lambda x: mega_mhc(x, *mhc.inputs[1:])[0].sum(), mhc.inputs.previous_output)
