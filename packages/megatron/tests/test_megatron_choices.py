"""With the default keywords the swap takes what it can do, leaves the rest and says so once."""

import logging
from itertools import combinations
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu

from tileweave_megatron import specs, with_tileweave
from tileweave_megatron.dispatch import moe_layer
from tileweave_megatron.layer import TileweaveLayer
from tileweave_testing.adapters import watch_log
from tileweave_testing.megatron_job import transformer_config
from tileweave_testing.megatron_settings import graphs, offloads, selective
from tileweave_testing.megatron_specs import SPECS, stack_spec

EXPERTS, DISPATCH, MHC = "the routed experts", "the token dispatcher", "mHC"
FLEX = {"moe_token_dispatcher_type": "flex"}
MXFP8 = {"fp8": "e4m3", "fp8_recipe": "mxfp8"}
BLOCKWISE = {"fp8": "e4m3", "fp8_recipe": "blockwise"}
DSV4_FLASH = {
    "moe_paged_stash": True,
    **MXFP8,
    **FLEX,
    **graphs(impl="full_iteration"),
    "moe_flex_dispatcher_backend": "hybridep",
    "moe_mlp_glu_interleave_size": 32,
    "moe_expert_rank_capacity_factor": 1.5,
    "use_transformer_engine_op_fuser": True,
    "experimental_attention_variant": "dsv4_hybrid",
    "moe_router_score_function": "sqrtsoftplus",
    "moe_router_enable_expert_bias": True,
    "moe_num_hash_layers": 3,
    "activation_func_clamp_value": 10.0,
    "mtp_num_layers": 1,
}
"""NVIDIA's recipe for DeepSeek-V4-Flash."""

# By what is left to Megatron. The message names the first setting of each.
LEFT = {
    (): [
        {"activation_func": squared_relu, "gated_linear_unit": False},
        {"activation_func_clamp_value": 10.0},
        {"activation_func_tanh_clamp_scale": 5.0},
        {"activation_func_tanh_clamp_scale_linear": 5.0},
        {"glu_linear_offset": 1.0},
        {"add_bias_linear": True},
        {"moe_apply_probs_on_input": True},
        {"moe_shared_expert_overlap": True, "moe_shared_expert_gate": True},
        {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True},
        {"moe_token_dispatcher_type": "allgather"},
        {"expert_tensor_parallel_size": 2},
        BLOCKWISE,
        BLOCKWISE | {"fp8_param": True},
        selective("moe", "layernorm", "mhc"),
        {"recompute_granularity": "full"},
        {"mhc_num_residual_streams": 2, "mhc_keep_mappings_in_fp32": True},
        {"use_fused_mhc": True},
        {"normalization": "LayerNorm", "layernorm_zero_centered_gamma": True},
        {"mtp_num_layers": 1},
    ],
    (DISPATCH,): [
        FLEX | {"moe_flex_dispatcher_backend": "deepep"},
        FLEX | {"moe_flex_dispatcher_backend": "hybridep"},
        {"moe_latent_size": 16},
        {"moe_expert_rank_capacity_factor": 1.5},
        graphs("attn"),
        graphs("attn", "moe_router", "moe_preprocess"),
        graphs("attn", impl="local"),
        graphs(impl="full_iteration"),
        {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True},
        {"overlap_dispatch_backward_with_experts_wgrad": True},
        offloads("expert_fc1", "moe_act"),
        {"cpu_offloading": True},
    ],
    (EXPERTS, DISPATCH): [
        DSV4_FLASH,
        MXFP8,
        MXFP8 | {"fp8_param": True},
        {"fp8": "hybrid", "fp8_recipe": "blockwise"},
        {"fp8": "e4m3", "fp8_recipe": "tensorwise"},
        {"fp8": "hybrid", "fp8_recipe": "delayed"},
        {"fp8_recipe_attrs": {"x_block_scaling_dim": 2}} | BLOCKWISE,
        {"fp4": "e2m1"},
        {"quant_recipe": object()},
        {"use_kitchen": True},
        {"activation_func": F.mish},
        {"moe_mlp_glu_interleave_size": 32},
        {"moe_single_grouped_weight": True},
        {"moe_single_grouped_bias": True},
        {"moe_paged_stash": True},
        {"moe_megakernel_backend": "mok"},
        {"moe_virtual_expert_load_balance": True},
        {"moe_ep_invariant_combine": True},
        {"moe_training_matches_inference": True},
        {"moe_dispatch_fwd_dtype": "mxfp8"},
        {"moe_combine_bwd_dtype": "mxfp8"},
        {"moe_ncclep_zero_copy": True, "moe_flex_dispatcher_backend": "ncclep"} | FLEX,
        {"expert_gtp_weight_remat_size": 2},
    ],
    (MHC,): [{"fused_residual_rmsnorm": True}],
    (MHC, DISPATCH): [{"moe_shortcut_connection": True}, offloads("attn_norm", "mlp_norm")],
    (MHC, EXPERTS, DISPATCH): [
        {"batch_invariant_mode": True},
        {"gtp_weight_remat_size": 2},
        {"transformer_impl": "inference_optimized"},
    ],
}
CASES = [(settings, set(left)) for left, each in LEFT.items() for settings in each]
CLAMP_BEFORE_BIAS = {
    "activation_func": quick_gelu,
    "add_bias_linear": True,
    "bias_activation_fusion": True,
    "activation_func_clamp_value": 7.0,
}


def swap(settings, build=SPECS["layer"], **keywords):
    """The stock spec, ours and the message. Megatron refuses many of these settings on a CPU."""
    config = transformer_config(bf16=True)
    stock = build(config)
    vars(config).update(settings)
    with watch_log() as log:
        spec = with_tileweave(stock, config, **keywords)
    [message] = log
    return stock, spec, message


def left_by(message):
    swapped = message.partition("; left")[0]
    return {part for part in (EXPERTS, DISPATCH, MHC) if part not in swapped}


@pytest.mark.parametrize(("settings", "left"), CASES, ids=["-".join(each) for each, _ in CASES])
def test_what_a_setting_leaves(settings, left):
    stock, spec, message = swap(settings)
    assert left_by(message) == left
    assert message.startswith("WARNING" if left else "INFO")
    assert not left or next(iter(settings)) in message
    assert issubclass(spec.module, TileweaveLayer) == (MHC not in left)
    mlp = spec.submodules.mlp
    assert mlp is stock.submodules.mlp if EXPERTS in left else mlp.func is moe_layer
    assert swap(settings, stack_spec)[2] == message


@pytest.mark.full
def test_no_two_settings_are_refused_or_leave_more_than_each_does():
    for (first, by_first), (second, by_second) in combinations(CASES, 2):
        settings = first | second
        left = left_by(swap(settings)[2])
        if first.keys().isdisjoint(second) and "overlap_moe_expert_parallel_comm" not in settings:
            assert left == by_first | by_second, settings


def test_a_clamp_before_the_bias_stays_megatrons():
    assert left_by(swap(CLAMP_BEFORE_BIAS)[2]) == {EXPERTS, DISPATCH}
    with patch("megatron.core.parallel_state.get_pipeline_model_parallel_rank", return_value=0):
        assert not left_by(swap(CLAMP_BEFORE_BIAS, SPECS["grouped"])[2])
    with pytest.raises(ValueError, match="bias_activation_fusion=True makes SequentialMLP clamp"):
        swap(CLAMP_BEFORE_BIAS, experts="tileweave")


def test_the_experts_can_be_chosen_by_name():
    stock, spec, message = swap({}, experts="megatron")
    assert spec.submodules.mlp is stock.submodules.mlp
    assert "swapped mHC; left the routed experts and their dispatcher (experts='mega" in message
    _, spec, message = swap(MXFP8, experts="tileweave")
    assert spec.submodules.mlp.func is moe_layer
    assert message.startswith("WARNING")
    assert "unquantised, in torch.bfloat16, despite fp8='e4m3' with fp8_recipe='mxfp8'" in message
    assert not left_by(swap(FLEX, dispatch="tileweave")[2])
    assert "left mHC's writes (hidden_dropout=0.1" in swap({"hidden_dropout": 0.1})[2]


@pytest.mark.parametrize("whose", ["megatron", "tileweave"])
@pytest.mark.parametrize("part", ["experts", "dispatch"])
def test_each_choice_has_named_specs(whose, part):
    assert getattr(specs, f"gpt_{whose}_{part}").keywords == {part: whose}
    assert getattr(getattr(specs, f"hybrid_{whose}_{part}").params["options"], part) == whose


@pytest.mark.parametrize(
    ("capability", "settings", "untuned", "left"),
    [
        ((9, 0), {}, None, set()),
        ((9, 0), BLOCKWISE, "FP8", set()),
        ((9, 0), {"params_dtype": torch.float32}, "FP32", set()),
        ((9, 0), {"mhc_num_residual_streams": 16}, None, {MHC}),
        ((10, 0), {}, "this GPU (sm_100)", set()),
        ((8, 0), MXFP8, "this GPU (sm_80)", {EXPERTS, DISPATCH}),
        ((10, 0), {"batch_invariant_mode": True}, None, {EXPERTS, DISPATCH, MHC}),
    ],
)
def test_the_message_knows_the_gpu(capability, settings, untuned, left):
    with (
        patch("tileweave_megatron.settings.torch.cuda.is_available", return_value=True),
        patch.object(torch.cuda, "get_device_capability", return_value=capability),
    ):
        message = swap(settings)[2]
    assert f"tiles are untuned for {untuned}" in message if untuned else "untuned" not in message
    assert left_by(message) == left
    assert message.startswith("WARNING") == bool(untuned or left)


def test_the_message_outlasts_megatrons_logging_level(capfd, monkeypatch):
    config, ours = transformer_config(), logging.getLogger("tileweave")
    spec = SPECS["layer"](config)
    vars(config).update(MXFP8)
    monkeypatch.setattr("tileweave_adapters.report._logged", set())
    monkeypatch.setattr(logging.root, "handlers", [])
    levels = logging.root.level, ours.level
    logging.root.setLevel(40)
    try:
        for _ in range(2):  # As for two virtual stages.
            with_tileweave(spec, config)
    finally:
        logging.root.setLevel(levels[0]), ours.setLevel(levels[1])
    assert capfd.readouterr().err.count("fp8_recipe='mxfp8'") == 1
