"""The megakernel's push and pull between real processes: in the interpreter, or sharing a GPU."""

import os
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import tileweave
from tileweave_testing.accuracy import DEVICE
from tileweave_testing.ep_cases import TRANSPORTS, SplitCase, assert_as_on_one_process, skip_kernels
from tileweave_testing.moe_cases import EVERYTHING, KINDS, assert_same_bits
from tileweave_testing.ranks import run_ranks


def start_rank(**tiling):
    """Lets ranks share a GPU, and makes the tiles so small that a block mixes sources."""
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    os.environ["TILEWEAVE_TIMEOUT"] = "100"
    from tileweave_kernels.triton import tile_table as tiles

    small = {"block_rows": 16, "group": 2, "lag": 1} | tiling
    kinds = tiles.built_in_table().items()
    tiles._in_use = tiles.Table({kind: replace(entry, **small) for kind, entry in kinds})


def small_case(num_tokens, ids=None, **keywords):
    sizes = {"hidden": 32, "width": 16, "experts": 2 * len(num_tokens)}
    return SplitCase(num_tokens, ids, device=DEVICE, **sizes | keywords)


def run(case, **keywords):
    results = case.run(backend="triton", **keywords)
    tileweave.check()
    return results


def match_one_process(rank, num_tokens, keywords):
    start_rank()
    case = small_case(num_tokens, **keywords)
    expected = case.share_of(case.whole.run(backend="triton"))
    case.check(expected)
    for transport in TRANSPORTS:
        assert_as_on_one_process(expected, run(case, transport=transport), transport)


@pytest.mark.parametrize(
    ("num_tokens", "keywords"),
    [
        ([23, 14], {"dtype": torch.bfloat16, "lowest_id": -1, "hidden": 40}),
        pytest.param([5, 0, 19], {"layout": "EIO", "limit": 0.5}, marks=pytest.mark.full),
        pytest.param([3, 9, 0, 1], {"pair": True, "experts": 4}, marks=pytest.mark.full),
        pytest.param([23, 9], {"lowest_id": -1, **EVERYTHING}, marks=pytest.mark.full),
        pytest.param([5, 0, 19], KINDS["ungated"], marks=pytest.mark.full),
    ],
)
def test_every_transport_gives_the_results_of_one_process(num_tokens, keywords):
    run_ranks(len(num_tokens), match_one_process, num_tokens, keywords)


def launch_in_stages(rank, transport, kind):
    start_rank()
    num_tokens = [23, 14, 0][: dist.get_world_size()]
    case = small_case(num_tokens, dtype=torch.bfloat16, lowest_id=-1, **kind)
    expected = case.share_of(case.whole.run(backend="triton"))
    with tileweave.profile() as profile:
        assert_same_bits(expected, run(case, transport=transport, launch="staged"))
    ops = [span.task.op for span in sorted(profile.spans, key=lambda span: span.start)]
    assert "dispatch" not in ops[ops.index("up_proj") : ops.index("reduce")]
    if transport == "pull":
        own, x = case.own, case.own.x.requires_grad_()
        options = {"backend": "triton", "transport": transport, "launch": "staged"}
        y = tileweave.mega_moe(
            x, own.ids, own.weights, *own.experts, ep_group=case.group, **options
        )
        assert torch.equal(torch.autograd.grad(y, x, own.dy)[0], expected["dx"]), "frozen experts"


@pytest.mark.full
@pytest.mark.parametrize(
    ("transport", "size", "kind"),
    [
        ("push", 2, {}),
        ("pull", 3, {}),
        ("push", 2, EVERYTHING),
    ],
)
def test_staged_launches_give_the_same_bits(transport, size, kind):
    run_ranks(size, launch_in_stages, transport, kind)


@pytest.mark.full
def test_ranks_that_share_no_hash_seed_agree():
    run_ranks(2, match_one_process, [3, 2], {}, apart=True)


def reuse_buffers(rank, transport):
    start_rank()
    poisoned = small_case([8, 8])
    poisoned.own.x.fill_(torch.nan), poisoned.own.dy.fill_(torch.nan)
    run(poisoned, transport=transport)
    idle, larger = small_case([3, 0], [[0, 1]] * 3), small_case([2, 17], seed=1)
    started = [case.start(backend="triton", transport=transport) for case in (idle, larger)]
    for case, (y, leaves) in zip((idle, larger), started, strict=True):
        case.check(case.own.finish(y, leaves))


@pytest.mark.full
@pytest.mark.parametrize("transport", ["push", "pull"])
def test_calls_share_growing_buffers_that_earlier_calls_left_nan_in(transport):
    run_ranks(2, reuse_buffers, transport)


def keep_to_a_capacity(rank, launch):
    start_rank()
    options = {"transport": "push", "capacity": 9, "launch": launch}

    def forward(ids):
        y, _ = small_case([3, 3], ids).start(backend="triton", **options)
        try:
            tileweave.check()
        finally:
            assert y.isnan().all()

    with pytest.raises(ValueError, match=r"rank 1 .* 12 rows, over capacity=9"):
        forward([[2, 3]] * 6)
    with pytest.raises(ValueError, match=rf"rank 0 .* expert id {-(2**40)}, outside \[0, 4\)"):
        forward([[-(2**40), 3]] + [[0, 3]] * 5)
    case = small_case([3, 3], [[0, 1]] * 3 + [[0, 3]] * 3)
    case.check(run(case, **options))


@pytest.mark.full
@pytest.mark.parametrize("launch", ["auto", "staged"])
def test_a_fixed_capacity_fails_on_every_rank_and_the_group_goes_on(launch):
    run_ranks(2, keep_to_a_capacity, launch)


def stall_inside_the_kernel(rank):
    start_rank()
    case = small_case([2, 2], [[0, 3]] * 4)
    case.start(backend="triton", transport="push")
    tileweave.check()
    if rank == 1:
        skip_kernels("megakernel")
        case.start(backend="triton", transport="push")
        dist.barrier()
        return None

    def forward():
        case.start(backend="triton", transport="push", timeout=3)
        tileweave.check()

    began = time.monotonic()
    with pytest.raises(tileweave.PeerError) as caught:
        forward()
    dist.barrier()
    assert time.monotonic() - began < 60
    return str(caught.value)


def test_a_wait_inside_the_kernel_ends_and_names_what_it_waited_for():
    message = run_ranks(2, stall_inside_the_kernel)[0]
    assert "rank 1 in op 'up_proj', expert 0: event 'x_rows[0]' has count 1 of 2" in message


def use_different_tiles(rank):
    start_rank(lag=rank)
    with pytest.raises(ValueError, match=f"rank {1 - rank} of ep_group has other tile sizes"):
        run(small_case([1, 1]), transport="pull")


def test_ranks_with_different_tiles_are_told_so():
    run_ranks(2, use_different_tiles)
