"""A repeated launch skips Triton's front end, and hands the driver the same bytes."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from unittest.mock import patch

import pytest
import torch
from triton import knobs
from triton.runtime import JITFunction

from tileweave_kernels.common.signatures import forget_signatures
from tileweave_testing.mhc_cases import mhc_case
from tileweave_testing.moe_cases import grouped_case, moe_case
from tileweave_testing.null_cuda import STREAM, null_cuda

ALLOCATORS = [
    (torch, "empty"),
    (torch, "empty_like"),
    (torch, "zeros"),
    (torch.Tensor, "new_empty"),
    (torch.Tensor, "new_zeros"),
    (torch.Tensor, "clone"),
]


@contextmanager
def replayed_allocations():
    """Yields a function after which the same tensors are handed out again, so that two steps use
    the same addresses."""
    kept, turns = {}, [count()]

    def replay(allocate):
        return lambda *a, **keys: kept.setdefault(next(turns[0]), allocate(*a, **keys)).detach()

    def rewind(forget=False):
        turns[0] = count()
        if forget:
            kept.clear()

    with ExitStack() as stack:
        for owner, name in ALLOCATORS:
            stack.enter_context(patch.object(owner, name, replay(getattr(owner, name))))
        stack.callback(forget_signatures)
        yield rewind


@contextmanager
def hooked(hook):
    knobs.runtime.launch_enter_hook.add(hook)
    yield
    knobs.runtime.launch_enter_hook.remove(hook)


def compare(cuda, step):
    """Returns the step's kernels. A launch hook sends every launch through the front end."""
    seen = []
    front_end = patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run)
    with replayed_allocations() as rewind:
        step()
        rewind(forget=True)
        with hooked(seen.append), cuda.recording() as expected:
            step()
        rewind()
        with front_end as run, cuda.recording() as repeated:
            step()
    assert len(seen) == len(expected) > 0
    assert all(launch.stream == STREAM and launch.parameters for launch in expected)
    assert all(launch.metadata["enable_fp_fusion"] for launch in expected)
    assert repeated == expected
    assert not run.called
    return [launch.function for launch in repeated]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def compare_moe(cuda, launch):
    def kernels(case):
        return compare(cuda, partial(case.run, backend="triton", launch=launch))

    case, longer = (moe_case(tokens, experts=2, dtype=torch.bfloat16) for tokens in (8, 300))
    assert kernels(case) == kernels(longer)
    assert kernels(replace(case, x=misaligned(case.x))) == kernels(case)
    shifted = (misaligned(case.experts[0]), case.experts[1])
    assert kernels(replace(case, experts=shifted)) != kernels(case)


def compare_additions(cuda, launch):
    """Kernels that were compiled for an aligned bias must not get a misaligned factor."""
    for which in (2, 3, 4):
        case = moe_case(8, experts=2, dtype=torch.bfloat16, biases=(True, False), ranks=(16, 0))
        experts = [misaligned(t) if i == which else t for i, t in enumerate(case.experts)]
        step = partial(replace(case, experts=tuple(experts)).run, backend="triton", launch=launch)
        compare(cuda, step)


def compare_grouped(cuda, launch):
    def kernels(case):
        counts = torch.tensor(case.counts)
        return compare(cuda, partial(case.run, backend="triton", launch=launch, counts=counts))

    case, longer = (grouped_case((5, n), 3, dtype=torch.bfloat16, delays=True) for n in (0, 300))
    assert kernels(case) == kernels(longer) != kernels(replace(case, reverse=True))


def compare_mhc(cuda, form):
    def kernels(case):
        return compare(cuda, partial(case.run, backend="triton"))

    keywords = {"streams": 2, "shifted": form == "shifted", "num_iters": 1}
    dtype = torch.bfloat16 if form == "shifted" else torch.float32
    case, longer = (mhc_case(tokens, dtype=dtype, **keywords) for tokens in (8, 300))
    usual = kernels(case)
    assert kernels(longer) == usual
    assert kernels(case.with_inputs(bias=misaligned(case.inputs.bias))) == usual
    assert kernels(case.with_grads("new_residual", "block_input")) != usual
    assert kernels(case.with_inputs(norm_weight=case.inputs.norm_weight.half())) != usual
    output = misaligned(case.inputs.previous_output)
    assert kernels(case.with_inputs(previous_output=output)) == usual


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU every test repeats its launches")
@pytest.mark.parametrize(
    ("block", "variant"),
    [
        ("moe", "megakernel"),
        pytest.param("mhc", "shifted", marks=pytest.mark.full),
        pytest.param("grouped", "megakernel", marks=pytest.mark.full),
        pytest.param("grouped", "staged", marks=pytest.mark.full),
        pytest.param("additions", "staged", marks=pytest.mark.full),
        pytest.param("moe", "staged", marks=pytest.mark.full),
        pytest.param("mhc", "classic", marks=pytest.mark.full),
    ],
)
def test_a_repeated_step_makes_the_same_launches(block, variant):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "0"}
    subprocess.run([sys.executable, __file__, block, variant], env=environment, check=True)


if __name__ == "__main__":
    with null_cuda() as cuda:
        blocks = {
            "moe": compare_moe,
            "grouped": compare_grouped,
            "mhc": compare_mhc,
            "additions": compare_additions,
        }
        blocks[sys.argv[1]](cuda, sys.argv[2])
