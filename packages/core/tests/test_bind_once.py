"""A warm step goes straight to its kernels."""

import gc
import subprocess
import sys
import weakref
from dataclasses import replace

import pytest
import torch

from tileweave import MegaMhc, MegaMoe, mega_mhc, mega_moe
from tileweave_kernels.reference.mhc import mhc_reference
from tileweave_testing.mhc_cases import mhc_case
from tileweave_testing.moe_cases import EVERYTHING, grouped_case, moe_case


def moe_step(case, module=None, **keywords):
    leaves = [t.clone().requires_grad_() for t in (case.x, case.weights, *case.experts)]
    x, weights, *parameters = leaves
    experts, own = case.arguments(parameters)
    if module:
        return lambda: module(x, case.ids, weights).backward(case.dy)
    function = getattr(case, "call", mega_moe)
    return lambda: function(x, case.ids, weights, *experts, **own | keywords).backward(case.dy)


def mhc_step(case, module=None):
    leaves = [t if t is None else t.clone().requires_grad_() for t in case.inputs]
    function, leaves = (module, leaves[:5]) if module else (mega_mhc, leaves)
    return lambda: torch.autograd.backward(function(*leaves), case.grads)


def steps():
    """Each is a function of the token count."""
    moe, mhc = MegaMoe(64, 32, 4, 2), MegaMhc(64)
    main_grads = [torch.zeros_like(weight) for weight in moe_case().experts]
    return {
        "mega_moe": lambda n: moe_step(moe_case(n, dtype=torch.bfloat16, limit=10)),
        "everything": lambda n: moe_step(moe_case(n, **EVERYTHING)),
        "main_grads": lambda n: moe_step(moe_case(n), main_grads=main_grads),
        "grouped_experts": lambda n: moe_step(grouped_case((n - 5, 5))),
        "MegaMoe": lambda n: moe_step(moe_case(n), moe),
        "classic": lambda n: mhc_step(mhc_case(n)),
        "shifted": lambda n: mhc_step(mhc_case((1, n), shifted=True)),
        "MegaMhc": lambda n: mhc_step(mhc_case(n), mhc),
    }


def count_calls():
    """In a process that has not run Triton, whose kernels' errors each pass would look for."""
    for name, make in steps().items():
        make(40)()
        for step in (make(40), make(57)):
            files = []
            sys.setprofile(
                lambda f, event, _, add=files.append: event == "call" and add(f.f_code.co_filename)
            )
            step()
            sys.setprofile(None)
            ours = {
                file for file in files if "/tileweave" in file and "test" not in file.split("/")[-2]
            }
            assert 5 < len(ours) <= 10, (name, ours)
            assert len(files) <= 100, (name, len(files))
            print(name, len(ours), "files", len(files), "calls")


def test_a_warm_step_on_native_enters_few_files_and_makes_few_calls():
    subprocess.run([sys.executable, __file__], check=True)


@pytest.mark.parametrize("block", ["moe", "mhc"])
def test_nothing_holds_on_to_a_callers_tensors(backend, block):
    case = moe_case(5, 16, 16, 2) if block == "moe" else mhc_case(3, 16, 2, num_iters=1)
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("these tensors are on the CPU")
    results, leaves = case.start(backend=backend)
    references = [weakref.ref(leaf) for leaf in leaves if leaf is not None]
    case.finish(results, leaves)
    del results, leaves
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_known_signature_still_checks_what_differs():
    case = moe_case()
    case.run()
    with pytest.raises(ValueError, match="same leading axes"):
        replace(case, x=case.x[:7]).run()
    case.run(swiglu_limit=1)
    with pytest.raises(TypeError, match="swiglu_limit=True"):
        case.run(swiglu_limit=True)


def test_one_tensor_may_be_given_twice():
    """The backward of a sum hands one gradient to both its terms."""
    case = mhc_case(shifted=True)
    case = case.with_inputs(previous_post_mix=case.inputs.previous_pre_mix)
    leaves = {id(t): t.clone().requires_grad_() for t in case.inputs}
    inputs = [leaves[id(t)] for t in case.inputs]

    def gradients(function):
        _, pre_mix, post_mix, *_ = function(*inputs)
        return torch.autograd.grad(pre_mix + post_mix, (inputs[1], inputs[3]), case.grads[1])

    for _ in range(2):
        torch.testing.assert_close(gradients(mega_mhc), gradients(mhc_reference))


if __name__ == "__main__":
    count_calls()
