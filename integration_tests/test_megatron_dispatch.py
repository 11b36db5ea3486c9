"""With Megatron's own MoE layer around Tileweave's experts, a model trains as the stock one does.

`REAL` cases run as they would anywhere. `CONTRACTS` run Megatron's code over stand-ins for what
needs a GPU; test_megatron_launch_lines.py has those comparisons without them.
"""

import pytest
import torch

from tileweave_testing.megatron_cases import (
    assert_same_training,
    case,
    names,
    run_ranks,
    run_selected,
)
from tileweave_testing.megatron_settings import (
    BF16,
    BUCKETS,
    DEEPEP,
    DELAYED,
    DROP_AND_PAD,
    GROUPED,
    HYBRIDEP,
    OVERLAP,
    PLAIN,
    graphs,
    offloads,
    selective,
    train_on_stand_ins,
)

OURS = {"options": {"dispatch": "megatron"}}
UNQUANTISED = {"options": {"experts": "tileweave"}}
MHC = {"mhc": True}
SOME_DENSE = {"spec": "megatron", "moe_layer_freq": [0, 1]}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
REAL = {
    "alltoall": case(**OURS, ep=2, ddp=BUCKETS),
    "allgather": case(**OURS, ep=2, mhc=False, moe_token_dispatcher_type="allgather"),
    "shared_overlap": case(**OURS, ep=2, moe_shared_expert_overlap=True),
    "plain_optimizer": case(**OURS, ep=2, ddp=PLAIN, activation_func_clamp_value=0.5),
    "overlap_delayed": case(**DELAYED, ddp=BUCKETS),
    "overlap_mhc": case(**DELAYED | MHC, ddp=BUCKETS),
    "own_dispatch_unstacked": case(ep=2, options={"stack_experts": False}, ddp=BUCKETS),
    "context_parallel": case(**OURS, cp=2, ep=2),
}
REAL_FULL = {
    "own_dispatch_context_parallel": case(cp=2, ep=2),
    "own_dispatch_unstacked_capacity": case(
        ep=2, options={"stack_experts": False}, ddp=PLAIN, moe_expert_capacity_factor=0.5
    ),
    "own_dispatch_unstacked_tp": case(tp=2, options={"stack_experts": False}),
    "overlap": case(**OVERLAP),
    "overlap_mhc_dense_layer": case(**OVERLAP | MHC, spec="megatron", moe_layer_freq=[0, 1]),
    "overlap_mhc_recompute": case(**OVERLAP | MHC, **selective("layernorm")),
    "overlap_mhc_recompute_full": case(**OVERLAP | MHC, **RECOMPUTE),
    "overlap_mhc_fp32_mixes": case(**OVERLAP | MHC, mhc_keep_mappings_in_fp32=True),
    "overlap_delayed_bf16_gradients": case(**DELAYED, ddp={"grad_reduce_in_fp32": False}),
    "one_expert_a_rank": case(
        **OURS,
        ep=2,
        num_moe_experts=2,
        moe_router_topk=1,
        moe_router_pre_softmax=True,
        moe_apply_probs_on_input=True,
    ),
    "drop_and_pad": case(**OURS, ep=2, **DROP_AND_PAD),
    "fp64_router": case(**OURS, ep=2, moe_router_dtype="fp64"),
    "bf16": case(**OURS, ep=2, **BF16, ddp=BUCKETS),
    "uneven_buckets": case(**OURS, moe_ffn_hidden_size=18, ddp=BUCKETS),
    "recompute_moe": case(**OURS, ep=2, **selective("moe", "layernorm")),
    "recompute_mhc": case(**OURS, ep=2, **selective("mhc")),
    "recompute_full": case(**OURS, ep=2, **RECOMPUTE),
    "hybrid": case(**OURS, ep=2, pattern="*E"),
    "prediction": case(**OURS, ep=2, spec="megatron", mhc=False, mtp_num_layers=1),
    "tp2": case(**OURS, tp=2),
    "tp2_whole_experts": case(**OURS, tp=2, ep=2, etp=1),
    "pp2": case(**OURS, pp=2, vpp=2, num_layers=4),
}
CONTRACTS = {
    "deepep": case(**DEEPEP),
    "hybridep_budget": case(
        **HYBRIDEP, **UNQUANTISED, unchecked={"moe_expert_rank_capacity_factor": 8.0, "fp8": "e4m3"}
    ),
    "engine_delayed": case(**DELAYED | DEEPEP, **GROUPED, ddp=BUCKETS),
    "latent": case(ep=2, moe_latent_size=16),
    "offload_experts": case(ep=2, num_layers=3, **GROUPED, **offloads("expert_fc1", "moe_act")),
    "graph_router": case(**graphs("attn", "moe_router", "moe_preprocess"), ep=2),
    "graph_moe": case(**graphs("moe"), ep=2, mhc=False, **DROP_AND_PAD, ddp=BUCKETS),
}
CONTRACTS_FULL = {
    "hybridep": case(**HYBRIDEP, mhc=False),
    "deepep_shared_overlap": case(**OURS, **DEEPEP, moe_shared_expert_overlap=True),
    "engine_recompute_act": case(**OURS, ep=2, **GROUPED, **selective("moe_act", "layernorm")),
    "own_dispatch_recompute_act": case(ep=2, **GROUPED, **selective("moe_act")),
    "engine_delayed_bf16_gradients": case(**DELAYED, **GROUPED, ddp={"grad_reduce_in_fp32": False}),
    "engine_beside_dispatch": case(
        ep=2,
        **GROUPED,
        ddp=BUCKETS,
        unchecked={"overlap_dispatch_backward_with_experts_wgrad": True},
    ),
    "fp8_router_padding": case(
        options={"dispatch": "megatron", "experts": "tileweave"},
        ep=2,
        moe_router_topk=1,
        moe_router_pre_softmax=True,
        unchecked={"fp8": "e4m3", "moe_router_padding_for_quantization": True},
    ),
    "own_dispatch_fp8": case(ep=2, **UNQUANTISED, unchecked={"fp8": "e4m3"}),
    "hybridep_fp8_overlap": case(
        **DELAYED | HYBRIDEP, **GROUPED, **UNQUANTISED, unchecked={"fp8": "e4m3"}
    ),
    "shortcut": case(ep=2, pattern="*E", mhc=False, moe_shortcut_connection=True),
    "latent_without_mhc": case(ep=2, mhc=False, moe_latent_size=16),
    "offload_attention": case(ep=2, **offloads("qkv_linear", "core_attn", "attn_proj")),
    "offload_layers": case(ep=2, cpu_offloading=True, cpu_offloading_num_layers=1),
    "offload_norms": case(ep=2, **offloads("attn_norm", "mlp_norm")),
    "offload_delayed": case(
        **DELAYED, **GROUPED, num_layers=3, **offloads("expert_fc1", "moe_act")
    ),
    "offload_overlap_mhc": case(**OVERLAP | MHC, num_layers=3, **offloads("core_attn", "mlp_norm")),
    "graph_attention": case(**graphs("attn"), ep=2),
    "graph_router_alone": case(**graphs("moe_router"), ep=2, **selective("layernorm")),
    "graph_dense_among_moe": case(**graphs("attn", "mlp"), ep=2, **SOME_DENSE),
    "graph_dense_alone": case(**graphs("mlp"), ep=2, **SOME_DENSE),
    "graph_dropout": case(**graphs("attn", "moe_router"), ep=2, hidden_dropout=0.2),
    "graph_split": case(
        **graphs("attn"), **selective("mhc"), ep=2, mhc_recompute_attn_cuda_graph_split=True
    ),
    "graph_hybrid": case(
        **graphs("attn", "mlp"), ep=2, pattern="*E-", num_layers=3, moe_layer_freq=[0, 1, 0]
    ),
    "graph_local": case(**graphs("attn", impl="local"), ep=2),
    "graph_layer": case(**graphs(), ep=2, mhc=False, **DROP_AND_PAD),
    "graph_overlap": case(**graphs("attn", "moe_router", "moe_preprocess"), **OVERLAP | HYBRIDEP),
}
ON_CPU = REAL | REAL_FULL | CONTRACTS | CONTRACTS_FULL


@pytest.fixture(scope="module")
def two_ranks(request):
    return run_selected(request, 2, train_on_stand_ins, ON_CPU)


@pytest.mark.parametrize("name", names(REAL | CONTRACTS, REAL_FULL | CONTRACTS_FULL))
def test_training_matches_stock(two_ranks, name):
    has_mhc = ON_CPU[name].config.get("enable_mhc_connections", True)
    is_left = name == "offload_norms"
    for stock, swapped, calls, log, moved in two_ranks(name):
        assert_same_training(stock, swapped)
        experts = "mega_moe" if name.startswith("own_dispatch") else "grouped_experts"
        assert calls & {"mega_moe", "grouped_experts"} == {experts}
        assert ("mega_mhc" in calls) == (has_mhc and not is_left)
        assert any("left mHC (" in line for line in log) == (has_mhc and is_left)
        assert not any("own experts run" in line for line in log)
        assert bool(moved) == name.startswith("offload")
        assert (2, 32, 16) not in moved, "the experts' weights were offloaded"


def evaluate_and_train(rank):
    from tileweave_testing.megatron_job import Job

    # In FP32 only a mistake would show, so the schedule is set after Megatron's check for BF16.
    plain, tokens = case(ep=2), torch.arange(16).view(2, 8)
    overlapped = case(ep=2, unchecked={"overlap_moe_expert_parallel_comm": True})
    results = []
    for value, swapped in ((plain, False), (overlapped, True)):
        job = Job(value, swapped)
        with torch.no_grad():
            logits = job.models[0](tokens, None, None)
        results.append((logits, job.train()))
    return results


def test_overlapped_mhc_is_exact_in_fp32_and_runs_outside_its_schedule():
    for (expected, stock), (logits, ours) in run_ranks(2, evaluate_and_train):
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
        assert_same_training(stock, ours)
