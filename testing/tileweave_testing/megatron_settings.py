"""Settings that several tests share, and how a CPU trains under those that need a GPU."""

from dataclasses import replace

from tileweave_testing.adapters import watch_calls, watch_log

BUCKETS = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 1000}
PLAIN = {"use_distributed_optimizer": False}
BF16 = {"bf16": True, "moe_router_topk": 4}  # Rounding would flip a close choice of experts.
GROUPED = {"spec": "grouped", "moe_grouped_gemm": True}
OVERLAP = {"ep": 2, "mhc": False, "overlap_moe_expert_parallel_comm": True, **BF16}
DELAYED = {**OVERLAP, "delay_wgrad_compute": True}
DROP_AND_PAD = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
DEEPEP = {"ep": 2, "moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "deepep"}
HYBRIDEP = DEEPEP | {"moe_flex_dispatcher_backend": "hybridep"}
DSV4 = {
    "pattern": "WECE/WE",
    "num_layers": 4,
    "mtp_num_layers": 1,
    "transformer_impl": "transformer_engine",
    "multi_latent_attention": True,
    "experimental_attention_variant": "dsv4_hybrid",
    "qk_layernorm": True,
    "q_lora_rank": 16,
    "v_head_dim": 16,
    "qk_pos_emb_head_dim": 8,
    "output_projection_groups": 2,
    "output_projection_lora_rank": 8,
    "csa_compress_ratios": [0, 0, 4, 0, 0],
    "csa_window_size": 4,
    "dsa_kernel_backend": "none",
    "dsa_indexer_n_heads": 2,
    "dsa_indexer_head_dim": 16,
    "dsa_indexer_topk": 2,
    "dsa_indexer_loss_coeff": 0.01,
    "moe_router_score_function": "sqrtsoftplus",
    "moe_router_enable_expert_bias": True,
    "moe_num_hash_layers": 1,
    "hash_moe_vocab_size": 64,
    "activation_func_clamp_value": 10.0,
    "mhc_norm_eps_inside_sqrt": True,
    "mhc_keep_mappings_in_fp32": True,
}
"""DeepSeek-V4, shrunk."""
SMALL_V4 = """
    model=deepseek-v4-flash model.vocab_size=256 model.num_layers=3 model.hidden_size=32
    model.num_heads=4 model.head_dim=16 model.num_experts=4 model.top_k=2 model.expert_size=16
    model.swiglu_limit=0.3 model.init_std=0.1 model.sinkhorn_iters=3
    model.deepseek_v4={compress_ratios:[0,4,128],num_hash_layers:1,window:8,query_rank:16,rope_dim:8}
    model.deepseek_v4={output_groups:2,output_rank:8,index_heads:32,index_dim:8,index_top_k:4}
    model.deepseek_v4.yarn_length=64
"""
"""The same for `tileweave train`, with sizes at which the clamp, the indexer and YaRN matter."""


def selective(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


def offloads(*modules):
    return {
        "fine_grained_activation_offloading": True,
        "offload_modules": list(modules),
        "min_offloaded_tensor_size": 1,
    }


def graphs(*scopes, impl="transformer_engine"):
    return {"cuda_graph_impl": impl, "cuda_graph_modules": list(scopes)}


def train_on_stand_ins(value):
    """Stock's training and ours; the ops that we called, our log, and what we offloaded."""
    from tileweave_testing.megatron_job import Job
    from tileweave_testing.megatron_stand_ins import all_stand_ins, graph_layers

    if value.config.get("cuda_graph_impl"):
        value = replace(value, change=graph_layers)
    # Stock's SequentialMLP cannot take rows past the counts.
    unbounded = {k: v for k, v in value.unchecked.items() if "rank_capacity" not in k}
    theirs = replace(value, unchecked=unbounded)
    overlaps = value.config.get("overlap_moe_expert_parallel_comm")
    if overlaps and value.config["enable_mhc_connections"]:  # Stock's fails under that schedule.
        schedule = dict.fromkeys(("overlap_moe_expert_parallel_comm", "delay_wgrad_compute"), False)
        theirs = replace(theirs, unchecked=unbounded | schedule)
    with all_stand_ins():
        stock = Job(theirs, swapped=False).train()
    with all_stand_ins() as moved, watch_calls() as calls, watch_log() as log:
        return stock, Job(value, swapped=True).train(), set(calls), log, moved
