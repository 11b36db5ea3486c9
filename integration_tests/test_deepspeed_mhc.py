"""MegaMhc under the engine's mixed precision."""

import torch
from torch import nn

import tileweave
from tileweave_kernels.reference.mhc import mhc_reference
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.deepspeed_cases import HIDDEN, batch, make_engine, start_deepspeed, train
from tileweave_testing.ranks import run_ranks


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.boundaries = nn.ModuleList(tileweave.MegaMhc(HIDDEN) for _ in range(2))
        self.blocks = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(2))
        for boundary in self.boundaries:
            nn.init.ones_(boundary.alpha)

    def forward(self, x):
        state = self.boundaries[0].open(x.to(self.blocks[0].weight.dtype))
        for boundary, block in zip(self.boundaries, self.blocks, strict=True):
            residual, _, *mixes, block_input = boundary(*state)
            state = block(block_input), residual, None, *mixes
        return self.boundaries[-1].close(*state).float().square().mean()


def assert_fp32_coefficients(boundary, inputs, outputs):
    expected = mhc_reference(*inputs, *boundary.parameters())
    for actual, wanted in zip(outputs[1:4], expected[1:4], strict=True):
        assert actual.dtype == torch.float32
        assert_matches(actual, wanted)


def _trains(rank):
    start_deepspeed()
    batches = [batch(0, rank)] * 3
    expected = train(make_engine(Chain()), batches)
    assert expected[-1] < 0.9 * expected[0]
    autocast = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    partitioned = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}
    for stage, dtype, config, stored in [
        (0, torch.bfloat16, {}, torch.bfloat16),
        (1, torch.float16, {}, torch.float16),
        (2, torch.bfloat16, {}, torch.bfloat16),
        (2, torch.float32, autocast, torch.float32),
        (3, torch.bfloat16, partitioned, torch.float32),
        (3, torch.float16, partitioned, torch.float32),
    ]:
        model = Chain()
        first = model.boundaries[0]
        first.register_forward_hook(assert_fp32_coefficients)
        losses = train(make_engine(model, stage, dtype, **config), batches)
        assert_matches(losses, expected, torch.bfloat16, f"ZeRO {stage}, {dtype}")
        assert {first.phi.dtype, first.alpha.dtype, first.bias.dtype} == {stored}


def test_coefficients_are_fp32_and_parameters_too_where_deepspeed_allows():
    run_ranks(2, _trains)
