"""The `ascend910b` plans, run tile by tile on CPU ranks."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tileweave import mega_moe
from tileweave.backends import load_backend
from tileweave_kernels.common.signatures import forget_signatures
from tileweave_kernels.npu.moe.on_cpu import TileByTile
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.ep_cases import SplitCase
from tileweave_testing.mhc_cases import mhc_case
from tileweave_testing.moe_cases import assert_same_bits, moe_case
from tileweave_testing.ranks import run_ranks

BACKEND = "torch-ascend910b"


class Replanned(TileByTile):
    def __init__(self, **spec_fields):
        self.spec_fields = spec_fields

    def fit(self, spec, device):
        return replace(spec, **self.spec_fields)


def planned_with(**spec_fields):
    return patch.object(load_backend(BACKEND), "moe", Replanned(**spec_fields))


def match_the_reference(rank, size):
    torch.use_deterministic_algorithms(True)  # Fills fresh tensors with NaN.
    tokens = [70, 0, 37, 1][:size]
    for keywords, plan in (
        ({"experts": 2 * size, "top_k": 3, "lowest_id": -1}, {}),
        ({"experts": size, "top_k": 4, "layout": "EIO"}, {"split": 32, "num_cube_cores": 5}),
        ({"experts": 2 * size, "pair": True, "limit": 0.5}, {"split": 7, "num_cube_cores": 3}),
        ({"experts": 3 * size, "dtype": torch.bfloat16}, {"split": 8, "peer_rotation": False}),
        ({"experts": size, "hidden": 5, "width": 3}, {"backward_interleave": False}),
    ):
        case = SplitCase(tokens, **keywords)
        with planned_with(**plan):
            case.check(case.run(backend=BACKEND))
    for case in (
        SplitCase([8] * size, [[0, 0]] * 8 * size, experts=2 * size),
        SplitCase([2] * size, [-1] * 4 * size, experts=size),
        SplitCase([0] * size, experts=size),
    ):
        case.check(case.run(backend=BACKEND))
    case = mhc_case(40 + rank, shifted=rank % 2 == 1, seed=rank)
    case.check(case.run(backend=BACKEND, token_tile=32))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_both_blocks_match_the_reference(size):
    run_ranks(size, match_the_reference, size)


def train_like_a_framework(rank):
    first, second = SplitCase([5, 9]), SplitCase([40, 3], seed=1)
    alone = first.run(backend=BACKEND)
    started = [case.start(backend=BACKEND) for case in (first, second)]
    assert_same_bits(alone, first.own.finish(*started[0]))
    second.check(second.own.finish(*started[1]))

    def recomputed(*args, **keywords):
        return checkpoint(mega_moe, *args, use_reentrant=False, **keywords)

    assert_same_bits(alone, first.run(function=recomputed, backend=BACKEND))

    main_grads = [torch.ones_like(weight) for weight in first.own.experts]
    first.start(backend=BACKEND, main_grads=main_grads)[0].backward(first.own.dy)
    assert_matches(main_grads[0], alone["dw1"] + 1)

    own, x = first.own, first.own.x.clone().requires_grad_()
    options = {"ep_group": first.group, "backend": BACKEND}
    mega_moe(x, own.ids, own.weights, *own.experts, **options).backward(own.dy)
    assert torch.equal(x.grad, alone["dx"])

    y, leaves = first.start(backend=BACKEND)
    (dx,) = torch.autograd.grad(y, leaves[0], own.dy, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dx.sum().backward()

    with pytest.raises(ValueError, match="expert id 4"):
        replace(own, ids=own.ids.clamp(min=4 * rank)).run(**options)


def test_microbatches_recompute_main_grads_frozen_experts_and_a_bad_id():
    run_ranks(2, train_like_a_framework)


def test_a_bad_id_on_one_rank():
    with pytest.raises(ValueError, match=f"expert id {2**40}"):
        moe_case(1).with_ids([0, 2**40]).run(backend=BACKEND)


def test_the_backward_really_writes_dx_over_dy():
    shared = []

    class Watching(Replanned):
        def run(self, state):
            if state.plan.direction == "backward":
                shared.append(state.buffers["dx_rows"].is_set_to(state.buffers["dy_rows"]))
            super().run(state)

    case = moe_case(hidden=48)
    for interleave in (True, False):
        forget_signatures()
        with patch.object(load_backend(BACKEND), "moe", Watching(backward_interleave=interleave)):
            case.check(case.run(backend=BACKEND))
    assert shared == [True, False]
