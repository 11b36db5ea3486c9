"""`mega_moe` across processes, whose simulated Ascend kernels write to each other's memory."""

import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tileweave import PeerError, mega_moe
from tileweave.transports.session import session_for
from tileweave_kernels.npu.megakernel.launches import Table
from tileweave_testing.ascend_simulator import SINGLE_LAUNCH, check_clamped, delayed, simulated_npu
from tileweave_testing.ep_cases import SplitCase
from tileweave_testing.moe_cases import assert_same_bits
from tileweave_testing.ranks import run_ranks

pytestmark = pytest.mark.ascend


def split_case(num_tokens, ids=None, **keywords):
    return SplitCase(num_tokens, ids, dtype=torch.bfloat16, **keywords)


def poison_windows(rank):
    """Between two passes of the group."""
    dist.barrier()
    for buffers in session_for(dist.group.WORLD, torch.device("cpu"), 60).buffers.values():
        for name in ("received", "returned"):
            buffers.windows[rank][name].fill_(torch.nan)
    dist.barrier()


def launching_late(seconds, change=lambda peers: peers):
    """The ranks have agreed on the pass by then, and this one has not cleared its counters."""
    launch = Table.launch

    def late(table, *arguments):
        time.sleep(seconds)
        return launch(table, *arguments[:-1], change(arguments[-1]))

    return patch.object(Table, "launch", late)


def results_match(rank, size):
    ragged = [21, 0, 140, 6][:size]
    cases = [
        split_case(ragged, experts=2 * size, top_k=3, hidden=40, lowest_id=-1),
        split_case(ragged[::-1], experts=size, hidden=33, width=19, pair=True, layout="EIO"),
        split_case([4] * size, [[0, 1]] * 4 * size, experts=2 * size),
        split_case([4] + [0] * (size - 1), [[0, 1]] * 4, experts=2 * size),
        split_case([0] * size, experts=2 * size),
        # The windows grow, and are then larger than a call needs.
        *(split_case(t * (size // 2), hidden=16, width=8) for t in ([3, 5], [3, 300], [1, 1])),
    ]
    with simulated_npu(3) as launches:
        for number, case in enumerate(cases):
            with delayed(number * size + rank):
                started = case.start(**SINGLE_LAUNCH)
                poison_windows(rank)
                case.check(results := case.own.finish(*started))
                poison_windows(rank)
            assert [launch.table.plan.num_ranks for launch in launches] == [size] * 2
            alone = case.share_of(case.whole.run(**SINGLE_LAUNCH))
            assert_same_bits(alone, results)
            launches.clear()
        clamped = split_case([24] * size, limit=0.5)
        check_clamped(clamped.whole, clamped.run(**SINGLE_LAUNCH), clamped.share_of)
        launches.clear()
        cases[0].check(cases[0].run(transport="collective", **SINGLE_LAUNCH))
        assert {launch.table.plan.num_ranks for launch in launches} == {1}
        with pytest.raises(ValueError, match="transport='pull' cannot run"):
            cases[0].run(transport="pull", **SINGLE_LAUNCH)
        with pytest.raises(ValueError, match="launch"):
            cases[0].run(backend="npu", launch="megakernel" if rank else "auto", timeout=20)


@pytest.mark.parametrize("size", [2, 4])
def test_results_match_the_reference_and_one_ranks_bits(size):
    run_ranks(size, results_match, size)


def passes_follow_each_other(rank):
    cases = [split_case([5, 9], seed=seed) for seed in (1, 2)]
    with simulated_npu():
        expected = [case.run(**SINGLE_LAUNCH) for case in cases]
        for late in range(2):
            with launching_late(0.05 * (rank == late)):
                started = [case.start(**SINGLE_LAUNCH) for case in cases]
                for case, begun, separate in zip(cases, started, expected, strict=True):
                    assert_same_bits(separate, case.own.finish(*begun))

        def layers(x, *others, wrap=lambda layer, x: layer(x), **keywords):
            for _ in range(2):
                x = wrap(lambda x: mega_moe(x, *others, **keywords), x)
            return x

        def gradients(**keywords):
            y, leaves = cases[0].start(function=layers, **SINGLE_LAUNCH, **keywords)
            y.backward(cases[0].own.dy)
            return dict(enumerate(leaf.grad for leaf in leaves))

        for reentrant in (False, True):
            again = gradients(wrap=lambda f, x, r=reentrant: checkpoint(f, x, use_reentrant=r))
            assert_same_bits(gradients(), again)


def test_passes_follow_each_other_with_a_late_rank_and_under_checkpointing():
    run_ranks(2, passes_follow_each_other)


def repeat(rank):
    case = split_case([256, 256], experts=8, top_k=4, hidden=16, width=8)
    with simulated_npu():
        case.check(expected := case.run(**SINGLE_LAUNCH))
        for run in range(40):
            with delayed(2 * run + rank), launching_late(0.02 * (run % 5 == rank)):
                assert_same_bits(expected, case.run(**SINGLE_LAUNCH))


def test_forty_runs_give_the_same_bits():
    run_ranks(2, repeat)


def stall(rank, has_handshake):
    case = split_case([5, 9])
    change = (lambda peers: peers) if has_handshake else (lambda peers: peers._replace(turn=0))
    with simulated_npu():
        case.run(**SINGLE_LAUNCH)
        with launching_late(rank * 3, change), pytest.raises(PeerError) as caught:
            case.run(timeout=1.5, **SINGLE_LAUNCH)
    return str(caught.value), caught.value.ranks


def test_a_wait_for_a_stalled_rank_ends_and_names_its_task():
    (message, ranks), _ = run_ranks(2, stall, True)
    assert "waited for rank 1 in op 'dispatch', expert" in message
    assert "is dispatch(row=0, column=0, expert=" in message
    assert "The limit of 1.5 s has passed" in message
    assert ranks == (1,)


def test_without_the_handshake_a_late_rank_clears_its_peers_signals():
    _, (message, _) = run_ranks(2, stall, False)
    assert "in op 'up_proj', expert" in message
    assert "has count 1 of 2" in message
