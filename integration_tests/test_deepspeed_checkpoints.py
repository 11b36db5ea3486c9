"""Checkpoints go both ways between the replacement and the stock layer."""

import itertools

import pytest
import torch
from deepspeed.moe.layer import MoE as StockMoE

from tileweave_deepspeed import MoE
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.deepspeed_cases import Net, batch, make_engine, start_deepspeed, train
from tileweave_testing.ranks import run_ranks


def adam(weights):
    return torch.optim.Adam(weights, lr=0.01)


def _resume(rank, folder):
    start_deepspeed()
    batches = [batch(step, rank) for step in range(4)]
    cases = [(0, torch.float32, 2), (1, torch.bfloat16, 2), (2, torch.float16, 1)]
    for stage, dtype, ep in cases:
        unbroken = make_engine(Net(ep, moe=MoE), stage, dtype, adam)
        train(unbroken, batches[:2])
        unbroken.save_checkpoint(folder, f"stage{stage}")
        losses = train(unbroken, batches[2:])
        resumed = make_engine(Net(ep, moe=MoE, seed=1), stage, dtype, adam)
        resumed.load_checkpoint(folder, f"stage{stage}")
        assert torch.equal(train(resumed, batches[2:]), losses)
        torch.testing.assert_close(resumed.weights(), unbroken.weights(), rtol=0, atol=0)

    for stage, (writer, reader) in itertools.product((0, 2), [(MoE, StockMoE), (StockMoE, MoE)]):
        first = make_engine(Net(2, moe=writer), stage, optimizer=adam)
        train(first, batches[:1])
        first.save_checkpoint(folder, f"{writer.__module__}{stage}")
        second = make_engine(Net(2, moe=reader, seed=1), stage, optimizer=adam)
        second.load_checkpoint(folder, f"{writer.__module__}{stage}")
        # The later losses depend on the moments, which Adam reads by position.
        assert_matches(train(second, batches[1:]), train(first, batches[1:]))


def test_resume_is_exact_and_optimizer_state_is_the_stock_layers(tmp_path):
    run_ranks(2, _resume, str(tmp_path))


def _change_ep(rank, folder, ep_sizes):
    start_deepspeed()
    expected = Net(1).weights()
    for writer, reader in [(MoE, StockMoE), (StockMoE, MoE)]:
        for saved_ep, loaded_ep in itertools.permutations(ep_sizes, 2):
            tag = f"{writer.__module__}-{saved_ep}-{loaded_ep}"
            make_engine(Net(saved_ep, moe=writer), 1).save_checkpoint(folder, tag)
            engine = make_engine(Net(loaded_ep, moe=reader, seed=1), 1)
            engine.load_checkpoint(folder, tag, load_module_only=True)
            for name, weight in engine.weights().items():
                assert torch.equal(weight, expected[name]), f"{tag}: {name}"
            assert_matches(engine(batch(0, rank)), Net(1)(batch(0, rank)))


def test_weights_move_between_ep_sizes_and_layers(tmp_path):
    run_ranks(2, _change_ep, str(tmp_path), (1, 2))


@pytest.mark.full
def test_weights_move_between_ep_sizes_on_four_ranks(tmp_path):
    run_ranks(4, _change_ep, str(tmp_path), (2, 4))
