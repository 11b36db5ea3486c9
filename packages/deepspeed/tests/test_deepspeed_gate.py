import inspect

import pytest
import torch
from deepspeed.moe.layer import MoE as StockMoE

import tileweave
import tileweave_deepspeed
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_testing.accuracy import assert_matches
from tileweave_testing.deepspeed_cases import EXPERTS, HIDDEN, Expert, batch

GATES = [
    {},
    {"drop_tokens": False},
    {"capacity_factor": 0.5, "eval_capacity_factor": 2.0, "min_capacity": 1},
    {"capacity_factor": 0.1, "min_capacity": 3, "use_rts": False},
    {"noisy_gate_policy": "Jitter", "top2_2nd_expert_sampling": False},
    {"noisy_gate_policy": "RSample"},
    {"use_residual": True, "use_tutel": True},
]


def run(layer_class, training, used_token, **options):
    torch.manual_seed(0)
    layer = layer_class(HIDDEN, Expert(), EXPERTS, **options).train(training)
    for weight in layer.parameters():
        weight.data.normal_(std=0.2)
    x = batch(0, 0, 30).view(2, 15, HIDDEN).requires_grad_()
    output, l_aux, counts = layer(x, used_token)
    ((output * torch.randn_like(output)).sum() + l_aux).backward()
    grads = {name: weight.grad for name, weight in layer.named_parameters()}
    return {"output": output, "l_aux": l_aux, "counts": counts, "x": x.grad, **grads}


@pytest.mark.parametrize("options", GATES, ids=str)
@pytest.mark.parametrize("k", [1, 2, 3])
def test_results_match_the_stock_layer(k, options):
    is_used = torch.arange(30) % 3 > 0
    for training, used_token in ((True, None), (True, is_used.long()), (False, is_used)):
        expected = run(StockMoE, training, used_token, k=k, **options)
        actual = run(tileweave_deepspeed.MoE, training, used_token, k=k, **options)
        assert actual.keys() == expected.keys()
        # A token with one route left has weight 1, and its gradient is a difference of equals.
        router = "deepspeed_moe.gate.wg.weight"
        assert relative_error(actual[router], expected[router]) < 2e-4
        for name in expected.keys() - {router}:
            assert_matches(actual[name], expected[name], name=name)


def test_only_kept_routes_reach_the_experts(monkeypatch):
    seen, mega_moe = [], tileweave.mega_moe

    def record(x, ids, *args, **kwargs):
        seen.append(ids)
        return mega_moe(x, ids, *args, **kwargs)

    monkeypatch.setattr(tileweave, "mega_moe", record)
    run(tileweave_deepspeed.MoE, True, None, k=2, capacity_factor=100.0)
    run(tileweave_deepspeed.MoE, True, None, k=2, capacity_factor=0.1, min_capacity=2)
    assert [int((ids >= 0).sum()) for ids in seen] == [30 * 2, EXPERTS * 2]


def test_every_stock_argument_can_be_given_by_position():
    defaults = [p.default for p in inspect.signature(StockMoE).parameters.values()][2:]
    layer = tileweave_deepspeed.MoE(HIDDEN, Expert(), *defaults)
    assert layer(batch(0, 0))[0].shape == (8, HIDDEN)
