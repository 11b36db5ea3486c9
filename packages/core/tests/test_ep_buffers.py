"""The shared buffers: how they grow, who shares them, and when they go."""

import gc
import os
import stat

import pytest
import torch
import torch.distributed as dist

import tileweave
from tileweave.transports.buffers import Buffers
from tileweave.transports.session import session_for
from tileweave.transports.shared_memory import Segment, attach
from tileweave_testing.ep_cases import TRANSPORTS, SplitCase, shared_mappings
from tileweave_testing.memory import empty_is_nan
from tileweave_testing.moe_cases import assert_same_bits
from tileweave_testing.ranks import run_ranks


def buffers():
    return list(session_for(dist.group.WORLD, torch.device("cpu"), 60).buffers.values())


def grow(rank, transport):
    sizes = []
    for num_tokens, ids in [
        ((3, 5), None),
        ((3, 300), None),
        ((1, 1), None),
        ((80, 300), [0] * 760),
    ]:
        case = SplitCase(num_tokens, ids)
        case.check(case.run(transport=transport))
        (only,) = buffers()
        sizes.append(only.num_rows)
    assert len(shared_mappings()) == 4, (
        "a mailbox and a window for each rank; the old ones are gone"
    )
    return sizes


@pytest.mark.parametrize("transport", ["push", "pull"])
def test_buffers_grow_on_all_ranks_together(transport):
    assert run_ranks(2, grow, transport) == [[13, 750, 750, 938]] * 2


def poison_the_buffers(rank):
    case = SplitCase([5, 3], [[0, -1], [1, 1], [1, 3], [3, -1]] * 2, dtype=torch.bfloat16)
    for transport in TRANSPORTS:
        expected = case.run(transport=transport)
        for window in (each.windows[rank] for each in buffers()):
            for part in window.values():
                if part.is_floating_point():
                    part.fill_(torch.nan)
        with empty_is_nan():
            assert_same_bits(expected, case.run(transport=transport))


def test_what_earlier_calls_left_in_the_buffers_changes_nothing():
    run_ranks(2, poison_the_buffers)


def share_and_close(rank):
    cases = [SplitCase([4, 4], seed=seed, width=width) for seed, width in enumerate((32, 32, 8))]
    started = [case.start() for case in cases]
    assert len(buffers()) == 1
    SplitCase([4, 4], hidden=16).run()
    assert len(buffers()) == 2
    tileweave.close()
    tileweave.close()
    assert not shared_mappings()
    assert not any("memfd:tile" in os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))
    for case, (y, leaves) in zip(cases, started, strict=True):
        case.check(case.own.finish(y, leaves))


def test_layers_share_buffers_and_close_frees_them_without_losing_a_backward():
    run_ranks(2, share_and_close)


def use_several_groups(rank):
    pairs = {(a, b): dist.new_group([a, b]) for a, b in ((0, 1), (2, 3), (0, 2), (1, 3))}
    groups = [group for members, group in pairs.items() if rank in members]
    cases = [SplitCase([3, 6], group=group, seed=seed) for seed, group in enumerate(groups)]
    started = [case.start() for case in (*cases, SplitCase([1, 2, 3, 4]))]
    for case, (y, leaves) in zip(cases, started, strict=False):
        case.check(case.own.finish(y, leaves))
    for group in groups:
        dist.destroy_process_group(group)
    del pairs, groups, group, cases, case, started, y
    gc.collect()
    assert len(shared_mappings()) == 8, "only the default group's are left"


def test_several_groups_live_in_one_process_and_take_their_buffers_with_them():
    run_ranks(4, use_several_groups)


def overflow(rank):
    crowded, exact = SplitCase([4, 4], [[2, 3]] * 8), SplitCase([4, 4], [[2, 3]] * 6 + [[0, 1]] * 2)
    for transport in TRANSPORTS:
        with pytest.raises(ValueError, match=r"rank 1 .* would receive 16 rows, over capacity=12"):
            crowded.run(transport=transport, capacity=12)
        exact.check(exact.run(transport=transport, capacity=12))
    assert {each.num_rows for each in buffers()} == {12}


def test_overflowing_a_fixed_capacity_raises_on_every_rank():
    run_ranks(2, overflow)


def test_passes_on_two_streams_are_ordered(monkeypatch):
    """These streams compare as torch's own do, since they are."""
    waits = []

    class Stream(torch.Stream):
        def wait_stream(self, other):
            waits.append((self.stream_id, other.stream_id))

    streams = [Stream(stream_id=index, device_index=0, device_type=1) for index in (1, 1, 2, 1)]
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: streams.pop(0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    shared = Buffers(dict, 0, torch.device("cuda", 0))
    while streams:
        shared.reserve(0, 0, list)
    assert waits == [(2, 1), (1, 2)]


def test_a_segment_is_private_and_has_no_name_to_leave_behind():
    segment = Segment(100)
    address = segment.address
    status = os.stat(address.path)
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    attach(address)[:2] = b"hi"
    assert attach(address)[:2] == b"hi"
    with pytest.raises(OSError, match="another host"):
        attach(address._replace(name="tileweave-of-another-host"))
    del segment
    assert not address.is_open()
