"""Two processes that share one GPU, with the shipped tiles. They take turns on the card."""

import os

import pytest
import torch

import tileweave
from tileweave.moe.self_test import self_test
from tileweave.transports.options import GroupOptions
from tileweave_testing.ep_cases import TRANSPORTS, SplitCase, assert_as_on_one_process, before_pass
from tileweave_testing.moe_cases import assert_same_bits
from tileweave_testing.ranks import run_ranks

pytestmark = pytest.mark.gpu


def make_case(num_tokens, width=768, seed=0):
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    os.environ["TILEWEAVE_TIMEOUT"] = "60"
    sizes = {"hidden": 512, "width": width, "experts": 8, "top_k": 4}
    return SplitCase(
        num_tokens, device="cuda", dtype=torch.bfloat16, lowest_id=-1, seed=seed, **sizes
    )


def match_one_process(rank, transport, width, launch):
    options = {"transport": transport, "launch": launch}
    for seed, num_tokens in enumerate(([700, 300], [3, 0], [2500, 4000], [1, 1])):
        case = make_case(num_tokens, width, seed)
        expected = case.share_of(case.whole.run())
        case.check(expected)
        first = case.run(**options)
        assert_as_on_one_process(expected, first, transport)
        for _ in range(2):
            assert_same_bits(first, case.run(**options))
        tileweave.check()
    tileweave.close()
    assert_same_bits(first, case.run(**options))


@pytest.mark.parametrize(
    ("transport", "width", "launch"),
    [
        *((transport, 768, "auto") for transport in TRANSPORTS),
        ("push", 1536, "auto"),
        ("push", 768, "staged"),
        ("pull", 768, "staged"),
    ],
)
def test_two_processes_give_the_results_of_one(transport, width, launch):
    run_ranks(2, match_one_process, transport, width, launch)


def pass_the_self_test(rank):
    options = GroupOptions(make_case([1, 1]).group, "auto", None, None)
    assert self_test("triton", options, 200, torch.device("cuda", 0)) is None


def test_the_kernels_pass_their_self_test():
    run_ranks(2, pass_the_self_test)


def lose_a_peer(rank):
    case = make_case([300, 200])
    case.run(transport="push")
    torch.cuda.synchronize()
    if rank:
        before_pass("forward", lambda: os._exit(1))
    case.start(transport="push", timeout=600)
    with pytest.raises(tileweave.PeerError, match="Rank 1 has exited"):
        tileweave.check()


def test_a_kernel_whose_peer_has_died_stops():
    run_ranks(2, lose_a_peer, may_die=[1])


def read_nothing_back(rank):
    case, other = make_case([300, 200]), make_case([300, 200], seed=1)
    options = {"transport": "push", "capacity": 1500}
    expected = other.run(**options)
    torch.cuda.set_sync_debug_mode("error")
    results = other.run(**options)
    torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(expected, results)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.run(**options)
    for name in ("x", "ids", "weights", "dy"):
        getattr(case.own, name).copy_(getattr(other.own, name))
    torch._foreach_copy_(case.own.experts, other.own.experts)
    for _ in range(3):
        graph.replay()
        tileweave.check()
        assert_same_bits(expected, results)


def test_a_fixed_capacity_reads_nothing_back_and_can_be_captured():
    run_ranks(2, read_nothing_back)
