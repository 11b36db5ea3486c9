"""16-bit matmuls on a processor that has no instructions for them, against FP64."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from tileweave_recipes.compose import load_config
from tileweave_recipes.machine.widening import widen_matmuls
from tileweave_recipes.training import ranks
from tileweave_testing.ranks import run_ranks

NAN = torch.tensor(torch.nan)
CASES = {
    "linear": (F.linear, (2, 9, 1030), (1100, 1030), (1100,)),
    "tall": (torch.mm, (1030, 20), (20, 3)),
    "one row": (F.linear, (1, 40), (24, 40)),
    "scaled": (lambda *t: torch.addmm(*t, beta=0.5, alpha=-2), (9, 1), (9, 1030), (1030, 5)),
    "ignored bias": (lambda a, b: torch.addmm(NAN.to(a.dtype), a, b, beta=0), (9, 1030), (1030, 5)),
    "batched": (torch.bmm, (3, 9, 40), (3, 40, 5)),
    "batched bias": (lambda *t: torch.baddbmm(*t, alpha=3), (3, 9, 5), (3, 9, 40), (3, 40, 5)),
    "attention": (
        lambda *t: F.scaled_dot_product_attention(*t, t[0].new_ones(24, 24).tril()),
        *[(1, 2, 24, 16)] * 3,
    ),
}


def _step(function, tensors, dtype):
    tensors = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
    result = function(*tensors)
    assert result.dtype == dtype
    return [result, *torch.autograd.grad(result, tensors, torch.ones_like(result).tril())]


def _check(rank, dtype):
    torch.manual_seed(0)
    wide = torch.randn(9, 1030), torch.randn(1030, 5)
    before = torch.mm(*wide)
    widen_matmuls(dtype)
    assert torch.equal(torch.mm(*wide), before)

    for name, (function, *shapes) in CASES.items():
        tensors = [torch.randn(shape).to(dtype) for shape in shapes]
        steps = [_step(function, tensors, kind) for kind in (dtype, torch.float64)]
        for actual, exact in zip(*steps, strict=True):
            assert (actual - exact).norm() < torch.finfo(dtype).eps * exact.norm(), name

    left, right = (tensor.to(dtype) for tensor in wide)
    with torch.autocast("cpu", dtype):
        under_autocast = torch.mm(*wide)
    assert torch.equal(under_autocast, left @ right)
    assert not (left[:, :0] @ right[:0]).any()
    for wrong in (right[:1024], right.float(), right[0]):
        with pytest.raises(RuntimeError):
            torch.mm(left, wrong)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_and_their_gradients_are_rounded_once(dtype):
    run_ranks(1, _check, dtype)


def _blocks_of_a_weight(device, config):
    left, right = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((9, 1030), (1030, 5)))
    with torch.profiler.profile(record_shapes=True) as profile:
        left @ right
    return {tuple(e.input_shapes[2]) for e in profile.events() if e.name == "aten::addmm"}


def _in_a_job(rank, config):
    found = []
    for able in ({"avx512_bf16": True}, {}):
        with patch("torch.cpu.get_capabilities", return_value=able):
            found.append(ranks._on_rank(torch.device("cpu"), _blocks_of_a_weight, config))
    return found


def test_a_job_widens_by_blocks_and_only_without_the_instructions():
    config = load_config(["train.dtype=bfloat16"])
    assert run_ranks(1, _in_a_job, config) == [[set(), {(1024, 5), (6, 5)}]]
