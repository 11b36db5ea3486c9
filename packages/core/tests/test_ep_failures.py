"""What the ranks of a group see when one of them errs, stalls, skips a call or dies."""

import logging
import os
import re
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tileweave
from tileweave.transports import unavailable
from tileweave_testing.ep_cases import TRANSPORTS, SplitCase, before_pass, pretend_separate_hosts
from tileweave_testing.moe_cases import assert_same_bits, moe_case
from tileweave_testing.ranks import run_ranks

NAMES_A_WAIT = r"in op '[\w ]+', expert [\w ]+: event '[^']+' has count \d+ of \d+\. "


def everyone_to_everyone(size):
    return SplitCase([size] * size, list(range(size)) * size * 2, experts=size)


def peer_error_of(action):
    with pytest.raises(tileweave.PeerError) as caught:
        action()
    return caught.value


def lose_the_last_rank(rank, size, transport, direction):
    case = everyone_to_everyone(size)
    case.run(transport=transport)
    if rank == size - 1:
        before_pass(direction, lambda: os.kill(os.getpid(), signal.SIGKILL))
    began = time.monotonic()
    error = peer_error_of(lambda: case.run(transport=transport, timeout=100))
    assert time.monotonic() - began < 50, "a death is noticed without waiting for the limit"
    assert "earlier failure" in str(peer_error_of(case.run))
    return error


@pytest.mark.parametrize("direction", [pytest.param("forward", marks=pytest.mark.full), "backward"])
@pytest.mark.parametrize(("transport", "size"), [("push", 3), ("pull", 2), ("collective", 3)])
def test_a_killed_rank_is_named_and_leaves_no_memory_behind(transport, size, direction):
    before = set(Path("/dev/shm").glob("*tileweave*"))
    *errors, _ = run_ranks(size, lose_the_last_rank, size, transport, direction, may_die=[size - 1])
    for error in errors:
        assert size - 1 in error.ranks
        assert re.search(NAMES_A_WAIT, str(error))
    assert set(Path("/dev/shm").glob("*tileweave*")) == before


def stall_in_a_task(rank, transport, finished):
    case = everyone_to_everyone(2)
    case.run(transport=transport)
    if rank == 0:
        error = peer_error_of(lambda: case.run(transport=transport, timeout=1))
        finished.touch()
        return str(error)

    def stall(*_):
        while not finished.exists():
            time.sleep(0.05)
        raise KeyboardInterrupt

    before_pass("forward", stall)
    with pytest.raises(KeyboardInterrupt):
        case.run(transport=transport)
    return None


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_stalled_rank_is_named_when_the_limit_passes(transport, tmp_path):
    message = run_ranks(2, stall_in_a_task, transport, tmp_path / "finished")[0]
    waited = {
        "push": "op 'up_proj', expert 0: event 'x_rows[0]'",
        "pull": "op 'dispatch', expert 0: event 'published'",
        "collective": "op 'reduce', expert 0: event 'returned'",
    }
    assert f"waited for rank 1 in {waited[transport]} has count 1 of 2" in message
    assert "The limit of 1 s has passed" in message


def never_call(rank, separate_hosts):
    if separate_hosts:
        pretend_separate_hosts()
    case = everyone_to_everyone(3)
    case.run()
    os.environ["TILEWEAVE_TIMEOUT"] = "2"
    return None if rank == 1 else peer_error_of(case.run)


@pytest.mark.parametrize("separate_hosts", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_rank_that_never_calls_is_named(separate_hosts):
    first, _, last = run_ranks(3, never_call, separate_hosts)
    for error in (first, last):
        assert error.ranks == (1,)
        assert "op 'forward', expert any: event 'all ranks here' has count 2 of 3" in str(error)


def get_out_of_step(rank):
    case = SplitCase([3, 4])
    started = case.start()
    skip = case.start if rank == 1 else lambda: case.own.finish(*started)
    assert "'backward of call 1' on rank 0; 'forward' on rank 1" in str(peer_error_of(skip))
    started = [case.start(), case.start()]
    error = peer_error_of(lambda: case.own.finish(*started[rank]))
    assert "'backward of call 2' on rank 0; 'backward of call 3' on rank 1" in str(error)
    assert error.ranks == (1 - rank,)


def test_a_skipped_or_reordered_backward_is_an_error_on_every_rank():
    run_ranks(2, get_out_of_step)


def make_mistakes(rank, separate_hosts):
    if separate_hosts:
        pretend_separate_hosts()

    def call(problem=None, **keywords):
        (problem or moe_case(experts=2)).run(ep_group=dist.group.WORLD, **keywords)

    for name, options in {
        "hidden_size: 64 on rank 0; 32 on rank 1": {"problem": moe_case(8, 32, experts=2)},
        "intermediate_size": {"problem": moe_case(width=8, experts=2)},
        "num_local_experts": {"problem": moe_case(hidden=64, width=32, experts=300)},
        "top_k": {"problem": moe_case(experts=2, top_k=1)},
        "dtype": {"dtype": torch.bfloat16},
        "the activation's limit: None on rank 0; 10.0": {"problem": moe_case(experts=2, limit=10)},
        "the activation's name: 'swiglu'": {"problem": moe_case(experts=2, activation="geglu")},
        "what is added to down_weight": {"problem": moe_case(experts=2, biases=(False, True))},
        "what is added to gate_up_weight.*rank=4": {"problem": moe_case(experts=2, ranks=(4, 0))},
        "transport: 'auto' on rank 0; 'collective' on rank 1": {"transport": "collective"},
        "capacity": {"capacity": 100},
    }.items():
        with pytest.raises(ValueError, match=f"disagree on {name}"):
            call(**options) if rank else call()

    good = moe_case(experts=2)
    for capacity in (None, 100):
        for bad_id in (4, -2, 2**40):
            with pytest.raises(ValueError, match=rf"expert id {bad_id}, outside \[0, 4\)"):
                call(good.with_ids([bad_id if rank else 0] * 16), capacity=capacity)
    with pytest.raises(ValueError, match=r"topk_weights has shape \(8, 1\)"):
        call(replace(good, weights=good.weights[:, : 2 - rank]))
    with pytest.raises(ValueError, match="backend='none' is unknown"):
        call(backend="none" if rank else "auto")
    case = SplitCase([3, 4])
    case.check(case.run())


@pytest.mark.parametrize("separate_hosts", [False, True])
def test_one_ranks_mistake_fails_on_all_and_the_group_goes_on(separate_hosts):
    run_ranks(2, make_mistakes, separate_hosts)


def run_across_hosts(rank):
    case, messages = SplitCase([3, 4]), []
    expected = case.run(transport="collective")
    tileweave.close()
    pretend_separate_hosts()
    logger = logging.getLogger("tileweave")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: messages.append(record.getMessage()))
    for _ in range(2):
        assert_same_bits(expected, case.run())
    (choice,) = (message for message in messages if message.startswith("transport"))
    assert "chose 'collective'" in choice
    assert "another host" in choice
    assert "another host" in unavailable("pull", dist.group.WORLD, torch.device("cpu"))
    with pytest.raises(ValueError, match=r"transport='push' cannot run: .* another host"):
        case.run(transport="push")


def test_across_hosts_auto_is_collective_and_push_does_not_fall_back():
    run_ranks(2, run_across_hosts)


def set_a_bad_limit_or_group(rank):
    with pytest.raises(ValueError, match=r"x is on cpu, and ep_group only carries \['cuda'\]"):
        SplitCase([1, 1], group=dist.new_group(backend="cuda:gloo")).run()
    os.environ["TILEWEAVE_TIMEOUT"] = "soon"
    with pytest.raises(ValueError, match="TILEWEAVE_TIMEOUT='soon' must be a positive number"):
        SplitCase([1, 1]).run()


def test_a_group_for_another_device_and_a_bad_limit_in_the_environment_are_named():
    run_ranks(2, set_a_bad_limit_or_group)


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"ep_group": -100}, TypeError),
        ({"capacity": 0}, ValueError),
        ({"capacity": 1.5}, TypeError),
        ({"timeout": 0}, ValueError),
        ({"timeout": float("inf")}, ValueError),
        ({"timeout": "1"}, TypeError),
    ],
)
def test_a_bad_option_is_named(keywords, error):
    ((name, value),) = keywords.items()
    with pytest.raises(error, match=re.escape(f"{name}={value!r}")):
        moe_case().run(**keywords)
    with pytest.raises(error, match=name):
        tileweave.MegaMoe(8, 8, 2, 1, **keywords)
