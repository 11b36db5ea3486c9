"""With other activations and with biases, a model trains as the stock one does."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from megatron.core.activations import fast_gelu, squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu

from tileweave_testing.megatron_cases import assert_same_training, case, names, run_selected
from tileweave_testing.megatron_settings import BUCKETS, GROUPED, PLAIN, train_on_stand_ins


def draw_biases(model):
    for name, bias in model.named_parameters():
        if "experts" in name and "bias" in name:
            bias.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(sum(name.encode())))


THEIRS = {"options": {"dispatch": "megatron"}}
BIASES = {"add_bias_linear": True, "moe_shared_expert_intermediate_size": None}
DEFAULT = {"activation_func": F.gelu, "gated_linear_unit": False}
GPT_OSS = {
    "activation_func": quick_gelu,
    "glu_linear_offset": 1.0,
    "activation_func_clamp_value": 0.5,
}
CAP = {"activation_func_tanh_clamp_scale": 0.7}
RELU2 = {"activation_func": squared_relu, "gated_linear_unit": False}
plain = partial(case, ep=2, mhc=False, num_layers=1)
biased = partial(plain, **BIASES, change=draw_biases)

USUAL = {
    "default": biased(**DEFAULT, ddp=BUCKETS),
    "gpt_oss_grouped": biased(**GPT_OSS, **THEIRS, **GROUPED, bias_activation_fusion=True),
    "capped": plain(**CAP, activation_func_tanh_clamp_scale_linear=0.4, glu_linear_offset=0.5),
}
FULL = {
    "default_theirs": biased(**DEFAULT, **THEIRS, mhc=True, ddp=PLAIN),
    "default_tp": biased(**DEFAULT, tp=2, etp=1, activation_func_clamp_value=0.1),
    "gpt_oss": biased(**GPT_OSS, ddp=PLAIN),
    "gpt_oss_delayed": biased(
        **GPT_OSS,
        **GROUPED,
        ddp=BUCKETS,
        unchecked={"overlap_dispatch_backward_with_experts_wgrad": True},
    ),
    "swiglu_biases_on_input": biased(
        moe_router_topk=1, moe_router_pre_softmax=True, moe_apply_probs_on_input=True
    ),
    "geglu": plain(activation_func=F.gelu),
    "geglu_tanh": plain(activation_func=fast_gelu, **THEIRS),
    "reglu": plain(activation_func=F.relu),
    "relu2_capped": plain(**RELU2, **CAP),
    "relu2_expert_tp": plain(**RELU2, ep=1, tp=2),
}


@pytest.fixture(scope="module")
def two_ranks(request):
    return run_selected(request, 2, train_on_stand_ins, USUAL | FULL)


@pytest.mark.parametrize("name", names(USUAL, FULL))
def test_training_matches_stock(two_ranks, name):
    for stock, swapped, calls, log, _ in two_ranks(name):
        assert_same_training(stock, swapped)
        assert calls & {"mega_moe", "grouped_experts"}
        assert not any("own experts run" in line for line in log)
