"""Every model of the installed transformers that has experts, shrunk, against its eager self.

A model that a new release adds is found here, and must match or be refused.
"""

import copy

import pytest
import torch

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_testing.published_models import (
    OWN,
    SOURCES,
    find_class,
    shrunk_settings,
    with_random_weights,
)
from tileweave_testing.transformers_cases import results, token_batch
from tileweave_transformers import apply, llama4
from tileweave_transformers.experts import is_experts

USUAL = ("gemma4", "glm5_next", "gpt_oss", "hy_v4", "llama4", "muse_spark")
"""Those with code of their own. The others run in the full tier."""


def tiny(name):
    kind = find_class(name, ("ForCausalLM", "TextModel", "Model"))
    config = kind.config_class(**shrunk_settings(kind.config_class) | OWN.get(name, {}))
    config._experts_implementation = config._attn_implementation = "eager"
    return with_random_weights(kind, config)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name not in USUAL)) for name in SOURCES]
)
def test_logits_and_every_gradient_match(name, calls, log):
    stock, stock_calls = tiny(name), []
    actual = results(apply(copy.deepcopy(stock)))
    for module in stock.modules():
        if is_experts(module) or llama4.is_experts(module):
            module.register_forward_hook(lambda *_: stock_calls.append(1))
    expected = results(stock)
    assert calls.count("mega_moe") == len(stock_calls) > 0
    assert ("mega_mhc" in calls) == ("HyperConnection(" in SOURCES[name])
    if "GatedResidual(" in SOURCES[name]:
        assert "GatedResidual is no boundary that MegaMhc computes" in log[0]
    else:
        assert [line.partition("; ")[2] for line in log] == ["left nothing"]
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert relative_error(actual[key], value) < 2e-4, key


@pytest.mark.full
@pytest.mark.parametrize("name", ["glm5_next", "hy_v4", "hy_v4_vl", "llama4"])
def test_layers_of_our_own_keep_the_cache_and_checkpointing(name, calls):
    def next_output(model):
        first = model(input_ids=token_batch(0), use_cache=True)
        return model(input_ids=token_batch(1, length=1), cache=first.cache, use_cache=True)[0]

    stock = tiny(name)
    ours = apply(copy.deepcopy(stock))
    with torch.no_grad():
        assert relative_error(next_output(ours), next_output(stock)) < 2e-4
    calls_a_forward = calls.count("mega_moe") // 2
    ours.activation_checkpointing_enable()
    results(ours.train())
    assert calls.count("mega_moe") == 4 * calls_a_forward
