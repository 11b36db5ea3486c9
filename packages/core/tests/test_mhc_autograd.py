"""The boundary inside PyTorch's machinery: autograd, autocast, checkpoints and the compiler."""

import gc
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from tileweave import MegaMhcGrad, mega_mhc, mhc_post_mix
from tileweave.mhc import signature
from tileweave.mhc.ops import mhc_backward, mhc_forward
from tileweave_kernels.common.mhc import MhcInputs, MhcOptions
from tileweave_testing.accuracy import BACKENDS, DEVICE, assert_matches
from tileweave_testing.mhc_cases import assert_same_bits, mhc_case

backends = pytest.mark.parametrize("backend", BACKENDS)
forms = pytest.mark.parametrize(
    "form",
    [{}, {"shifted": True}, {"opens": True, "norm": False}],
    ids=["classic", "shifted", "opening"],
)


def case_of(tokens=5, hidden=16, **keywords):
    return mhc_case(tokens, hidden, device=DEVICE, num_iters=2, **keywords)


@backends
@forms
def test_the_backward_by_hand_is_autograds(backend, form):
    case = case_of((2, 2), **form)
    with torch.no_grad():
        *_, cache = mega_mhc(*case.inputs, **case.maths, backend=backend, return_cache=True)
    grads = MegaMhcGrad()(*case.grads, *case.inputs, cache)
    expected = case.run(backend=backend)
    for name, given, grad in zip(MhcInputs._fields, case.inputs, grads, strict=True):
        assert grad is None if given is None else torch.equal(grad, expected[f"grad_{name}"]), name


def test_the_backward_by_hand_with_no_gradients_gives_zeros():
    case = case_of(shifted=True)
    *_, cache = mega_mhc(*case.inputs, return_cache=True)
    assert not any(grad.any() for grad in MegaMhcGrad()(*[None] * 5, *case.inputs, cache))


@backends
def test_two_forwards_before_their_backwards(backend):
    cases = [case_of(3, seed=seed) for seed in range(2)]
    started = [case.start(backend=backend) for case in cases]
    results = [case.finish(*state) for case, state in zip(cases, started, strict=True)]
    for case, result in zip(cases, results, strict=True):
        assert_same_bits(result, case.run(backend=backend))


def test_a_backward_leaves_its_gradients_and_its_cache_alone():
    case = case_of()
    before = [grad.clone() for grad in case.grads]
    outputs, leaves = case.start(backend="torch")
    first, second = (
        torch.autograd.grad(outputs, leaves.residual, case.grads, retain_graph=True)[0]
        for _ in range(2)
    )
    assert torch.equal(first, second)
    assert all(map(torch.equal, case.grads, before))


def test_the_same_bits_on_every_run():
    case = mhc_case(512, 64, dtype=torch.bfloat16, device=DEVICE)
    expected = case.run(token_tile=100)
    for _ in range(39):
        assert_same_bits(case.run(token_tile=100), expected)


@forms
def test_little_is_kept_beyond_inputs_and_results(form):
    case, kept = case_of(32, 64, dtype=torch.bfloat16, **form), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        outputs, leaves = case.start()
    own = {x.data_ptr() for x in (*outputs, *leaves) if x is not None}
    assert sum(x.nbytes for x in kept if x.data_ptr() not in own) == 32 * 104


@pytest.mark.parametrize(("mode", "kept"), [(torch.no_grad, False), (torch.enable_grad, True)])
def test_no_grad_keeps_no_cache(monkeypatch, mode, kept):
    caches, run = [], signature.run

    def watched(*arguments):
        results = run(*arguments)
        caches.append(StorageWeakRef(results[-1].untyped_storage()))
        return results

    monkeypatch.setattr(signature, "run", watched)
    with mode():
        outputs, _ = case_of().start()
    gc.collect(0)
    assert [not cache.expired() for cache in caches] == [kept]
    assert all(output.requires_grad == kept for output in outputs)


def test_inference_mode_first_does_not_spoil_training():
    case = case_of(hidden=18)
    with torch.inference_mode():
        block_input = mega_mhc(*case.inputs, **case.maths)[-1]
    assert torch.equal(case.run()["block_input"], block_input)


@backends
def test_autocast_changes_nothing(backend):
    case = case_of(3)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = case.run(backend=backend)
    assert_same_bits(results, case.run(backend=backend))


def test_autocast_lets_a_narrow_output_join_fp32_streams():
    case = case_of()
    narrow = case.inputs.previous_output.bfloat16()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = case.with_inputs(previous_output=narrow).run()
    expected = case.with_inputs(previous_output=narrow.float()).run()
    expected["grad_previous_output"] = expected["grad_previous_output"].bfloat16()
    assert_same_bits(results, expected)


@forms
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(form, reentrant):
    case = case_of(**form)

    def checkpointed(*leaves, **maths):
        return checkpoint(partial(mega_mhc, **maths), *leaves, use_reentrant=reentrant)

    outputs, leaves = case.start(checkpointed)
    torch.autograd.backward(outputs, case.grads)
    expected = case.run()
    for name, leaf in leaves._asdict().items():
        assert leaf is None or torch.equal(leaf.grad, expected[f"grad_{name}"]), name


def test_a_second_derivative_is_refused():
    outputs, leaves = case_of().start()
    (grad,) = torch.autograd.grad(outputs[-1].sum(), leaves.residual, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@forms
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)]
)
def test_torch_compile_takes_the_whole_graph(form, compiler):
    torch.compiler.reset()
    compiled = torch.compile(mega_mhc, fullgraph=True, backend=compiler)
    for tokens in (3, 5, 9):
        case = case_of((2, tokens), **form)
        # The second call makes the token count dynamic, so the third compiles nothing.
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 9 else "default"):
            results = case.run(compiled)
        for name, expected in case.run().items():
            assert_matches(results[name], expected, name=name)


def test_torch_compile_takes_the_post_mix():
    output, residual, _, post, mix = case_of().inputs[:5]
    compiled = torch.compile(mhc_post_mix, fullgraph=True, backend="aot_eager")
    grads = [
        torch.autograd.grad(function(output, residual.requires_grad_(), post, mix).sum(), residual)
        for function in (compiled, mhc_post_mix)
    ]
    assert torch.equal(*grads[0], *grads[1])


@forms
def test_opcheck(form):
    case, settings = case_of(**form), (*MhcOptions(num_iters=2), None, "auto", "auto")
    leaves = [None if x is None else x.clone().requires_grad_() for x in case.inputs]
    assert set(torch.library.opcheck(mhc_forward, (*leaves, *settings)).values()) == {"SUCCESS"}

    new_residual, pre_mix, *_, statistics = mhc_forward(*case.inputs, *settings)
    kept = (new_residual if new_residual.numel() else None, pre_mix, statistics)
    report = torch.library.opcheck(mhc_backward, (*case.inputs, *case.grads, *kept, *settings))
    assert set(report.values()) == {"SUCCESS"}
