"""Stock and swapped Megatron models train alike from the same weights.

Every case accumulates gradients over microbatches, and uses the distributed optimizer unless it
says otherwise. Cases of one layout stand together, because they share process groups.
"""

import pytest
import torch

from tileweave_testing.megatron_cases import (
    assert_same_training,
    case,
    names,
    run_ranks,
    run_selected,
    train_both,
)
from tileweave_testing.megatron_settings import BF16, BUCKETS, selective

DENSE = {"num_moe_experts": None}


def full(method, num_layers):
    return {
        "recompute_granularity": "full",
        "recompute_method": method,
        "recompute_num_layers": num_layers,
    }


ONE_RANK = {
    "megatron_spec": case(spec="megatron"),
    "layer_spec": case(spec="layer"),
    "moe_without_mhc": case(spec="megatron", mhc=False),
    "mhc_without_moe": case(spec="megatron", **DENSE),
    "multi_token_prediction": case(spec="megatron", mhc=False, mtp_num_layers=1),
    "aux_and_z_loss": case(moe_router_load_balancing_type="aux_loss", moe_z_loss_coeff=0.1),
    "expert_bias": case(
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        moe_router_bias_update_rate=0.1,
        moe_router_topk_scaling_factor=2.5,
    ),
    "hash_routing": case(pattern="*E", moe_num_hash_layers=1, hash_moe_vocab_size=64),
    "capacity": case(moe_expert_capacity_factor=0.5),
    "padding_mask": case(padded=True),
    "clamp": case(activation_func_clamp_value=0.5),
    "bf16": case(**BF16),
    "bias_and_dropout": case(spec="megatron", **DENSE, add_bias_linear=True, hidden_dropout=0.2),
    "recompute_each_layer": case(**full("uniform", 1), hidden_dropout=0.2),
    "recompute_mhc": case(**selective("mhc")),
    "hybrid": case(pattern="*E-E", num_layers=4),
}

ONE_RANK_FULL = {
    "norm_built_into_attention": case(spec="built_in_norm"),
    "layer_norm": case(spec="megatron", normalization="LayerNorm"),
    "dense_among_moe": case(spec="megatron", num_layers=3, moe_layer_freq=[0, 1, 0]),
    "cpu_initialization": case(use_cpu_initialization=True),
    "unfused_layers": case(options={"fuse_across_layers": False}),
    "two_streams_eps_inside": case(mhc_num_residual_streams=2, mhc_norm_eps_inside_sqrt=True),
    "group_limited": case(num_moe_experts=8, moe_router_num_groups=4, moe_router_group_topk=2),
    "sinkhorn_router": case(moe_router_load_balancing_type="sinkhorn", moe_aux_loss_coeff=0.0),
    "global_aux_loss": case(moe_router_load_balancing_type="global_aux_loss"),
    "quantile_balancing": case(
        moe_router_load_balancing_type="quantile_balancing", moe_aux_loss_coeff=0.0
    ),
    "fp64_router": case(moe_router_dtype="fp64"),
    "input_jitter": case(moe_input_jitter_eps=0.1),
    "capacity_by_position": case(moe_expert_capacity_factor=0.5, moe_token_drop_policy="position"),
    "capacity_padded": case(moe_expert_capacity_factor=1.0, moe_pad_expert_input_to_capacity=True),
    "no_shared_expert": case(moe_shared_expert_intermediate_size=None),
    "gated_shared_expert": case(moe_shared_expert_gate=True),
    "probs_on_input": case(
        moe_router_topk=1, moe_router_pre_softmax=True, moe_apply_probs_on_input=True
    ),
    "clamp_fused": case(activation_func_clamp_value=0.5, bias_activation_fusion=True),
    "allgather_dispatcher": case(moe_token_dispatcher_type="allgather"),
    "mlp_in_chunks": case(mlp_chunks_for_training=2),
    "bf16_fp32_mappings": case(**BF16, mhc_keep_mappings_in_fp32=True),
    "bf16_gradients": case(**BF16, ddp={"grad_reduce_in_fp32": False}),
    "plain_optimizer": case(ddp={"use_distributed_optimizer": False}),
    "dropout": case(hidden_dropout=0.2),
    "bias": case(spec="megatron", **DENSE, add_bias_linear=True),
    "recompute_pairs": case(**full("uniform", 2), num_layers=3),
    "recompute_first_layer": case(**full("block", 1), num_layers=3),
    "recompute_moe": case(**selective("moe", "layernorm"), padded=True),
    "recompute_mlp": case(**selective("mlp", "shared_experts")),
    "recompute_mhc_blocks": case(**selective("mhc"), num_layers=3, mhc_recompute_layer_num=2),
    "recompute_mhc_dropout": case(**selective("mhc"), hidden_dropout=0.2),
    "recompute_unfused_norms": case(
        spec="megatron", normalization="LayerNorm", **selective("mhc", "layernorm")
    ),
    "hybrid_without_mhc": case(pattern="*E", mhc=False),
    "hybrid_mean_close": case(pattern="*E", mhc_learned_output_contract=False, hidden_dropout=0.2),
    "hybrid_recompute": case(pattern="*E-E", num_layers=4, **full("uniform", 2)),
    "hybrid_recompute_mhc": case(
        pattern="*E-E", num_layers=4, **selective("mhc"), mhc_recompute_layer_num=3
    ),
}

INTERPRETED = {"triton_interpreter": case(options={"backend": "triton"}, num_layers=1)}

TWO_RANKS = {
    "ep2": case(ep=2),
    "ep2_bf16": case(ep=2, **BF16, ddp=BUCKETS),
    "tp2": case(tp=2),
    "pp2": case(pp=2, num_layers=4),
    "virtual_pp2": case(pp=2, vpp=2, num_layers=8, spec="layer"),
}

TWO_RANKS_FULL = {
    "ep2_capacity_padding": case(ep=2, moe_expert_capacity_factor=0.5, padded=True),
    "ep2_recompute": case(ep=2, **full("uniform", 1)),
    "ep2_shared_overlap": case(ep=2, moe_shared_expert_overlap=True),
    "ep2_hybrid": case(ep=2, pattern="*E"),
    "tp2_dropout_padding": case(tp=2, hidden_dropout=0.2, padded=True),
    "tp2_cpu_initialization": case(tp=2, use_cpu_initialization=True),
    "tp2_saved_in_parts": case(
        tp=2,
        **DENSE,
        sequence_parallel=False,
        distribute_saved_activations=True,
        **full("uniform", 1),
    ),
    "pp2_recompute_mhc": case(
        pp=2, num_layers=4, **selective("mhc"), deallocate_pipeline_outputs=True
    ),
    "pp2_hybrid": case(pp=2, pattern="*E|-E", num_layers=4),
}

FOUR_RANKS = {
    "ep2_dp2_overlap": case(ep=2, ddp=BUCKETS),
    "ep2_dp2_plain_optimizer": case(ep=2, ddp={"use_distributed_optimizer": False}),
    "tp2_ep2": case(tp=2, ep=2),
    "tp2_ep2_whole_experts": case(tp=2, ep=2, etp=1),
    "etp2_ep2": case(etp=2, ep=2),
}

FOUR_RANKS_FULL = {
    "ep4": case(ep=4),
    "tp2_ep4": case(tp=2, ep=4, etp=1),
    "tp2_ep2_bf16_overlap": case(tp=2, ep=2, **BF16, ddp=BUCKETS),
    "tp2_pp2_recompute": case(tp=2, pp=2, num_layers=4, **full("uniform", 2)),
    "ep2_virtual_pp2_overlap": case(ep=2, pp=2, vpp=2, num_layers=4, ddp=BUCKETS),
    "ep2_pp2_hybrid": case(ep=2, pp=2, pattern="*E|-E", num_layers=4),
    "dp4_overlap": case(ddp=BUCKETS),
}

TRITON = {"device": "cuda", "options": {"backend": "triton"}}
ON_GPU = {
    "fp32": case(**TRITON, spec="megatron"),
    "bf16": case(**TRITON, **BF16, ddp=BUCKETS),
    "recompute_mhc": case(**TRITON, **selective("mhc", "moe"), moe_expert_capacity_factor=0.5),
}
ENGINE = {"spec": "megatron", "transformer_impl": "transformer_engine", **TRITON}
WITH_ENGINE = {
    "sequential": case(**ENGINE, **BF16, moe_grouped_gemm=False, moe_layer_freq=2),
    "grouped": case(**ENGINE, **BF16, moe_grouped_gemm=True, layernorm_zero_centered_gamma=True),
}


@pytest.fixture(scope="module")
def one_rank(request):
    return run_selected(request, 1, train_both, ONE_RANK | ONE_RANK_FULL | INTERPRETED)


@pytest.fixture(scope="module")
def two_ranks(request):
    return run_selected(request, 2, train_both, TWO_RANKS | TWO_RANKS_FULL)


@pytest.fixture(scope="module")
def four_ranks(request):
    return run_selected(request, 4, train_both, FOUR_RANKS | FOUR_RANKS_FULL)


@pytest.fixture(scope="module")
def one_gpu(request):
    return run_selected(request, 1, train_both, ON_GPU)


@pytest.fixture(scope="module")
def with_engine(request):
    pytest.importorskip("transformer_engine.pytorch")
    return run_selected(request, 1, train_both, WITH_ENGINE)


def check(ranks):
    for stock, swapped in ranks:
        assert_same_training(stock, swapped)


@pytest.mark.parametrize("name", names(ONE_RANK, ONE_RANK_FULL))
def test_one_rank(one_rank, name):
    check(one_rank(name))


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="the compiled kernels are tested instead")
@pytest.mark.parametrize("name", INTERPRETED)
def test_triton_kernels_in_the_interpreter(one_rank, name):
    check(one_rank(name))


def train_flex_beside_alltoall(rank):
    """Stock's flex dispatcher needs DeepEP, so its alltoall one stands for it."""
    from tileweave_testing.megatron_job import Job

    flex = case(ep=2, moe_token_dispatcher_type="flex", options={"dispatch": "tileweave"})
    return Job(case(ep=2), swapped=False).train(), Job(flex, swapped=True).train()


def test_our_dispatch_by_name_takes_the_place_of_the_flex_dispatcher():
    check(run_ranks(2, train_flex_beside_alltoall))


@pytest.mark.parametrize("name", names(TWO_RANKS, TWO_RANKS_FULL))
def test_two_ranks(two_ranks, name):
    check(two_ranks(name))


@pytest.mark.parametrize("name", names(FOUR_RANKS, FOUR_RANKS_FULL))
def test_four_ranks(four_ranks, name):
    check(four_ranks(name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_GPU)
def test_triton_kernels(one_gpu, name):
    check(one_gpu(name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_ENGINE)
def test_transformer_engine_specs(with_engine, name):
    check(with_engine(name))
