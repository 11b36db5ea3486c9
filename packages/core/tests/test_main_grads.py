"""`main_grads` change exactly when `.grad` would, and by as much."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tileweave import mega_moe
from tileweave_testing.accuracy import DEVICE, assert_matches
from tileweave_testing.moe_cases import moe_case

CASE = moe_case(5, 16, 16, 2, device=DEVICE, pair=True, biases=(False, True))
NAMES = CASE.names[2:]
BACKWARDS = {
    "whole": lambda y, leaves: y.backward(CASE.dy),
    "grad of x": lambda y, leaves: torch.autograd.grad(y, leaves[0], CASE.dy),
    "into x": lambda y, leaves: y.backward(CASE.dy, inputs=[leaves[0]]),
    "into x and down": lambda y, leaves: y.backward(CASE.dy, inputs=[leaves[0], leaves[4]]),
    "into up": lambda y, leaves: y.backward(CASE.dy, inputs=[leaves[3]]),
}


def under_a_mode(*arguments, **keywords):
    with FlopCounterMode(display=False):
        return mega_moe(*arguments, **keywords)


def assert_as_grad(case, backward, function=mega_moe, **keywords):
    y, leaves = case.start(function, **keywords)
    backward(y, leaves)
    main_grads = [torch.ones_like(weight) for weight in case.experts]
    y, others = case.start(function, main_grads=main_grads, **keywords)
    backward(y, others)
    for leaf, other, main_grad in zip(leaves[2:], others[2:], main_grads, strict=True):
        assert other.grad is None
        if leaf.grad is None:
            assert (main_grad == 1).all()
        else:
            assert_matches(main_grad, leaf.grad + 1)


@pytest.mark.parametrize("backward", BACKWARDS)
def test_each_kind_of_backward(backend, backward):
    assert_as_grad(CASE, BACKWARDS[backward], backend=backend)


@pytest.mark.parametrize("frozen", [NAMES, NAMES[:1], NAMES[1:3]])
def test_frozen_parameters(backend, frozen):
    assert_as_grad(replace(CASE, frozen=frozen), BACKWARDS["whole"], backend=backend)


@pytest.mark.parametrize("backward", BACKWARDS)
@pytest.mark.parametrize("how", ["mode", "compiled", "copied weights"])
def test_operators_and_weights_that_are_no_leaves(how, backward):
    def on_copies(x, ids, weights, pair, down, **keywords):
        return mega_moe(x, ids, weights, [half * 1 for half in pair], down * 1, **keywords)

    compiled = torch.compile(mega_moe, fullgraph=True, backend="aot_eager")
    function = {"mode": under_a_mode, "compiled": compiled}.get(how, on_copies)
    assert_as_grad(CASE, BACKWARDS[backward], function)


def test_autograd_grad_of_a_weight_returns_it():
    main_grads = [torch.zeros_like(weight) for weight in CASE.experts]
    CASE.check(CASE.run(main_grads=main_grads))
    assert not any(grad.any() for grad in main_grads)


@pytest.mark.parametrize("shared", ["gate and up", "overlapping", "two strides"])
def test_gradients_that_share_memory_add_up(backend, shared):
    gate, _, down, bias = CASE.experts
    case = replace(CASE, experts=(gate, gate, down, bias))
    room = torch.zeros(2 * gate.numel(), device=DEVICE)
    first = room[: gate.numel()].view_as(gate)
    second = {
        "gate and up": first,
        "overlapping": room[7 : 7 + gate.numel()].view_as(gate),
        "two strides": room[gate.numel() :].view_as(gate).mT,
    }[shared]
    expected = case.reference()
    first.add_(expected["dgate"])
    second.add_(expected["dup"])
    wanted = room.clone()
    room.zero_()
    main_grads = [first, second, torch.zeros_like(down), torch.zeros_like(bias)]
    case.start(backend=backend, main_grads=main_grads)[0].backward(case.dy)
    assert_matches(room, wanted)
