"""An error on one rank reaches all of them, and ranks never pair different calls."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import tileweave
from tileweave_testing.accuracy import DEVICE, assert_matches
from tileweave_testing.ep_cases import SplitCase, before_pass, pretend_separate_hosts
from tileweave_testing.moe_cases import moe_case
from tileweave_testing.ranks import run_ranks


def layers(**keywords):
    torch.manual_seed(0)
    return [tileweave.MegaMoe(64, 32, 4, 2, **keywords) for _ in range(2)]


def fail(*_):
    raise MemoryError("no room")


def err_and_go_on(rank, separate_hosts):
    if separate_hosts:
        pretend_separate_hosts()
    case, (first, second) = moe_case(seed=rank), layers(ep_group=dist.group.WORLD, timeout=60)
    arguments = (case.x, case.ids, case.weights)
    three = (case.x, case.ids[:, [0, 1, 0]], case.weights[:, [0, 1, 0]])

    def call(x=case.x, **keywords):
        weights = (first.gate_up_weight, first.down_weight)
        tileweave.mega_moe(x, *arguments[1:], *weights, ep_group=first.ep_group, **keywords)

    def with_a_bad(variable):
        os.environ[variable] = "soon"
        try:
            call()
        finally:
            del os.environ[variable]

    for message, mistake in {
        "top_k=2": lambda: first(*three),
        "x is a NoneType": lambda: call(None),
        "capacity=0": lambda: call(capacity=0),
        "timeout='1'": lambda: call(timeout="1"),
        "TILEWEAVE_TIMEOUT='soon'": lambda: with_a_bad("TILEWEAVE_TIMEOUT"),
        "TILEWEAVE_SPARE_SMS='soon'": lambda: with_a_bad("TILEWEAVE_SPARE_SMS"),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake() if rank else first(*arguments)
        assert_matches(second(*arguments), layers()[1](*arguments))

    with pytest.raises(RuntimeError if rank else ValueError, match="inplace operation"):
        spoil_a_saved_tensor(first, case, rank)
    with pytest.raises(MemoryError if rank else ValueError, match="no room"):
        fail_in_a_recomputation(first, case, rank)
    assert_matches(second(*arguments), layers()[1](*arguments))


def spoil_a_saved_tensor(layer, case, rank):
    x = case.x.clone()
    y = layer(x, case.ids, case.weights)
    if rank:
        x += 1
    y.sum().backward()


def fail_in_a_recomputation(layer, case, rank):
    before = [fail if rank else torch.clone, torch.clone]
    y = checkpoint(
        lambda x: layer(before.pop()(x), case.ids, case.weights), case.x, use_reentrant=False
    )
    y.sum().backward()


@pytest.mark.parametrize("separate_hosts", [False, True])
def test_an_error_before_a_pass_reaches_every_rank_and_the_next_call_matches(separate_hosts):
    run_ranks(2, err_and_go_on, separate_hosts)


def skip_a_layer(rank):
    """As after an error outside Tileweave that one rank catches."""
    case, modules = moe_case(seed=rank), layers(ep_group=dist.group.WORLD)
    arguments = (case.x, case.ids, case.weights)

    def call(module, **keywords):
        weights = (module.gate_up_weight, module.down_weight)
        return tileweave.mega_moe(*arguments, *weights, ep_group=module.ep_group, **keywords)

    with pytest.raises(
        tileweave.PeerError, match="'MegaMoe number 0' on rank 0; 'MegaMoe number 1'"
    ):
        modules[rank](*arguments)
    with pytest.raises(tileweave.PeerError, match="different layers: 'a' on rank 0; 'b' on rank 1"):
        call(modules[rank], layer="ab"[rank])
    expected = [call(module) for module in modules]
    with pytest.raises(tileweave.PeerError, match="'the weights of call 1' on rank 0"):
        call(modules[rank])

    # What only one rank does to its own modules is no reason for an error.
    if rank:
        modules[0].down_weight = torch.nn.Parameter(modules[0].down_weight.clone())
        layers(ep_group=dist.group.WORLD)
    later = layers(ep_group=dist.group.WORLD)[0]
    for _ in range(3):
        assert torch.equal(call(modules[0]), expected[0])
        assert torch.equal(later(*arguments), expected[0])


def test_ranks_in_different_layers_get_an_error_and_no_result():
    run_ranks(2, skip_a_layer)


def fail_inside_a_pass(rank, options, direction, separate_hosts):
    if separate_hosts:
        pretend_separate_hosts()
    case = SplitCase([4, 4], [0, 1, 2, 3] * 4, hidden=16, width=16)
    case.run(**options)
    if rank:
        before_pass(direction, fail)
    began = time.monotonic()
    with pytest.raises(MemoryError if rank else tileweave.PeerError):
        case.run(timeout=200, **options)
    assert time.monotonic() - began < 100, "the failure is noticed without waiting for the limit"


@pytest.mark.full
@pytest.mark.parametrize(
    ("backend", "transport", "direction", "separate_hosts"),
    [
        ("native", "push", "forward", False),
        ("native", "collective", "backward", True),
        ("torch", "pull", "backward", False),
        ("triton", "push", "forward", False),
    ],
)
def test_a_rank_that_fails_inside_a_pass_and_lives_on_keeps_nobody_waiting(
    backend, transport, direction, separate_hosts
):
    if backend == "triton" and DEVICE.type == "cuda":
        pytest.skip("these ranks use CPU tensors, which need Triton's interpreter")
    options = {"backend": backend, "transport": transport}
    run_ranks(2, fail_inside_a_pass, options, direction, separate_hosts)


def freeze_one_rank(rank, backend):
    case = SplitCase([4, 4], [0, 1, 2, 3] * 4, hidden=16, width=16)
    own, options = case.own, {"ep_group": case.group, "backend": backend, "transport": "push"}
    x, *experts = (
        own.x.requires_grad_(),
        *(w.clone().requires_grad_(rank == 0) for w in own.experts),
    )
    y = tileweave.mega_moe(x, own.ids, own.weights, *experts, **options)
    SplitCase([4, 4], hidden=16, width=16, seed=1).start(backend=backend, transport="push")
    y.backward(own.dy)
    if rank == 0:
        assert_matches(experts[0].grad, case.share_of(case.whole.reference())["dw1"])


@pytest.mark.parametrize("backend", ["native", "triton"])
def test_a_rank_with_frozen_experts_still_sends_what_the_others_gradients_need(backend):
    if backend == "triton" and DEVICE.type == "cuda":
        pytest.skip("these ranks use CPU tensors, which need Triton's interpreter")
    run_ranks(2, freeze_one_rank, backend)


def call_from_two_threads(rank):
    case, inside, refused = SplitCase([3, 5]), threading.Event(), threading.Event()
    case.run()
    if rank == 1:
        with suppress(tileweave.PeerError):
            case.run(timeout=20)
        return
    before_pass("forward", lambda: (inside.set(), refused.wait(20)))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(case.run, timeout=20)
        inside.wait(20)
        with pytest.raises(RuntimeError, match="two threads are using one ep_group"):
            case.run()
        refused.set()
        assert isinstance(first.exception(), tileweave.PeerError)


def test_two_threads_on_one_group_are_refused():
    run_ranks(2, call_from_two_threads)
