"""The lean plans, which a tile table can choose on Hopper."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tileweave import mega_mhc
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.triton.mhc import launch
from tileweave_kernels.triton.moe.lean import LEAN_MHC
from tileweave_kernels.triton.moe.tiling import Table, using
from tileweave_kernels.triton.offline import gpu_of
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc_graph import MhcSpec
from tileweave_testing.accuracy import DEVICE
from tileweave_testing.mhc_cases import assert_same_bits, mhc_case

pytestmark = [
    pytest.mark.skipif(gpu_of(DEVICE).arch != 90, reason="the lean plans are Hopper's"),
    pytest.mark.usefixtures("nan_memory"),
]
forms = pytest.mark.parametrize("shifted", [False, True], ids=["classic", "shifted"])
LEAN, PLAIN = "sm90_lean", "sm90"


@pytest.fixture(autouse=True)
def targets(monkeypatch):
    """The target of each pass that has run."""
    ran, run = [], launch._run

    def recorded(plan, *arguments):
        ran.append(plan.target)
        run(plan, *arguments)

    monkeypatch.setattr(launch, "_run", recorded)
    with using(LEAN_MHC):
        yield ran


def case_of(tokens=3, hidden=128, **keywords):
    keywords = {"dtype": torch.bfloat16, "device": DEVICE, "num_iters": 1} | keywords
    return mhc_case(tokens, hidden, **keywords)


@forms
@pytest.mark.parametrize("round_mixes", [False, pytest.param(True, marks=pytest.mark.full)])
def test_they_are_as_close_as_plain_pytorch(targets, shifted, round_mixes):
    case = case_of(37, 256, shifted=shifted, round_mixes=round_mixes)
    case.check_beside_plain_pytorch(case.run(backend="triton"))
    assert targets == [LEAN, LEAN]


@forms
@pytest.mark.parametrize(("opens", "norm"), [(True, True), (False, False), (True, False)])
def test_every_form(targets, shifted, opens, norm):
    case = case_of(shifted=shifted, opens=opens, norm=norm)
    case = case.with_grads("post_mix", "residual_mix", "block_input") if opens else case
    case.check(case.run(backend="triton"))
    assert targets == [LEAN, LEAN]


@pytest.mark.full
@forms
@pytest.mark.parametrize(("tokens", "hidden"), [(150, 384), (17, 2176), (9, 4224)])
def test_several_ranges_of_tokens_and_every_height_of_task(shifted, tokens, hidden):
    case = case_of(tokens, hidden, shifted=shifted)
    case.check(case.run(backend="triton"))


@pytest.mark.gpu
@forms
@pytest.mark.parametrize("hidden", [1024, 4096, 7168])
def test_model_sizes_give_the_same_bits_every_time(shifted, hidden):
    case = case_of(2001, hidden, shifted=shifted, num_iters=20)
    expected = case.run()
    case.check_beside_plain_pytorch(expected)
    for _ in range(20):
        assert_same_bits(case.run(), expected)


def test_a_token_that_is_not_finite_spoils_no_other():
    case = case_of(shifted=True)
    expected = case.run(backend="triton")
    case.inputs.residual[2, 0, 0] = torch.inf
    with np.errstate(all="ignore"):
        results = case.run(backend="triton")
    for name in ("block_input", "residual_mix", "grad_residual", "grad_previous_pre_mix"):
        assert torch.equal(results[name][:2], expected[name][:2]), name


@pytest.mark.parametrize(
    ("table", "changes", "expected"),
    [
        (Table({}, mhc_lean_forward=256), {}, [LEAN, PLAIN]),
        (Table({}, mhc_lean_forward=255, mhc_lean_backward=256), {}, [PLAIN, LEAN]),
        (None, {}, [PLAIN, PLAIN]),
        (LEAN_MHC, {"hidden_size": 200}, [PLAIN, PLAIN]),
        (LEAN_MHC, {"hidden_size": 8320}, [PLAIN, PLAIN]),
        (LEAN_MHC, {"dtype": "float16"}, [PLAIN, PLAIN]),
        (LEAN_MHC, {"num_streams": 2}, [PLAIN, PLAIN]),
        (LEAN_MHC, {"closes": True}, [PLAIN, PLAIN]),
    ],
)
def test_the_table_chooses_them_where_they_exist(table, changes, expected):
    spec = MhcSpec(**{"num_tokens": 64, "hidden_size": 256} | changes)
    with using(table):
        plans = [launch.TritonMhc().plan(spec, way, DEVICE) for way in ("forward", "backward")]
    assert [plan.target for plan in plans] == expected
    if changes:
        with pytest.raises(ValueError, match="target='sm90_lean' needs"):
            plan_mhc(spec, "forward", LEAN)


@pytest.mark.parametrize(
    "spoil",
    [torch.Tensor.zero_, lambda x: x[0].detach().zero_(), lambda x: x.untyped_storage().resize_(0)],
    ids=["written", "written through a view", "freed"],
)
def test_the_backward_does_without_a_block_input_that_has_changed(targets, spoil):
    case = case_of(shifted=True)
    outputs, leaves = case.start(backend="triton")
    results = (*outputs[:4], outputs[4].clone())
    spoil(outputs[4])
    case.check(case.finish(results, leaves))
    assert targets == [LEAN, PLAIN]


def test_recomputing_frees_the_block_input_and_keeps_the_lean_backward(targets):
    case, storages = case_of(shifted=True), []

    def boundary(*inputs, **keywords):
        *others, block_input = mega_mhc(*inputs, **keywords)
        storages.append(weakref.ref(block_input.untyped_storage()))
        return *others, block_input.clone()

    started = case.start(partial(checkpoint, boundary, use_reentrant=False), backend="triton")
    gc.collect()
    assert storages[0]() is None
    case.check(case.finish(*started))
    assert targets == [LEAN] * 3


def test_inference_mode(targets):
    case = case_of(shifted=True)
    with torch.inference_mode():
        block_input = mega_mhc(*case.inputs, **case.maths, backend="triton")[4]
    assert relative_error(block_input, case.reference()["block_input"]) < 1e-2
    assert targets == [LEAN]
