"""What becomes of each TransformerConfig setting that bears on the layers Tileweave replaces."""

import logging
import re
from dataclasses import fields, replace
from typing import Any, NamedTuple

from megatron.core.transformer import TransformerConfig

from tileweave_adapters.report import warn_once
from tileweave_megatron.activation import FUNCTIONS
from tileweave_megatron.options import Options
from tileweave_megatron.precision import recipe_of, unfollowed
from tileweave_megatron.run_config import flags_that_call_experts

RELEVANT = re.compile("moe|expert|mhc|activation|glu|gated_linear|recompute|residual")
"""A field whose name matches must be in one of the tables below."""

HONOURED = frozenset(
    """
    num_moe_experts moe_ffn_hidden_size moe_layer_freq moe_apply_probs_on_input
    expert_model_parallel_size expert_tensor_parallel_size expert_tensor_parallel_num_weight_shards
    gated_linear_unit glu_linear_offset activation_func_clamp_value
    activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear

    moe_router_load_balancing_type moe_router_topk moe_router_topk_limited_devices
    moe_router_num_groups moe_router_group_topk moe_router_pre_softmax
    moe_router_topk_scaling_factor moe_router_score_function moe_router_dtype moe_router_skip_muon
    moe_router_enable_expert_bias moe_router_bias_update_rate moe_router_quantile_balancing_ema
    moe_router_quantile_balancing_estimation_scope moe_router_qb_num_bins
    moe_router_force_load_balancing moe_router_force_biased moe_router_fusion
    moe_router_aux_loss_fusion moe_enable_routing_replay moe_num_hash_layers hash_moe_vocab_size
    moe_aux_loss_coeff moe_z_loss_coeff moe_input_jitter_eps moe_grad_scale_func
    moe_per_layer_logging moe_token_dropping moe_expert_capacity_factor moe_token_drop_policy
    moe_pad_expert_input_to_capacity

    moe_shared_expert_intermediate_size moe_shared_expert_gate
    moe_shared_expert_glu_interleave_size use_grouped_gemm_for_shared_expert

    enable_mhc_connections mhc_num_residual_streams mhc_sinkhorn_iterations mhc_init_gating_factor
    mhc_norm_eps_inside_sqrt mhc_keep_mappings_in_fp32 mhc_learned_output_contract

    recompute_granularity recompute_method recompute_num_layers recompute_modules
    mhc_recompute_layer_num moe_layer_recompute distribute_saved_activations
    num_microbatches_with_partial_activation_checkpoints gdp_num_chunk_states_to_recompute
    apply_residual_connection_post_layernorm dsa_indexer_rotate_activation
    activation_offload_fraction cpu_offloading_activations mhc_recompute_attn_cuda_graph_split
    moe_use_norm_before_up_proj moe_shortcut_post_norm moe_shortcut_disable_mtp
    moe_shortcut_parallel residual_stream_recompute_num_layers
    """.split()  # noqa: SIM905
)
"""Tileweave computes the same, or leaves the work to the part of Megatron that reads it."""

REPLACED = frozenset(
    """
    moe_token_dispatcher_type moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms
    moe_enable_deepep moe_deepep_num_sms moe_hybridep_num_sms moe_hybridep_num_blocks_permute
    moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms_preprocessing
    moe_hybridep_routing_map_mode moe_hybridep_pad_uneven_dispatch_inputs moe_ncclep_zero_copy
    moe_permute_fusion moe_permute_fusion_into_hybridep moe_shared_expert_overlap
    moe_router_padding_for_quantization moe_router_padding_for_fp8
    moe_grouped_gemm moe_use_grouped_tensor bias_activation_fusion use_te_activation_func
    use_fused_mhc mhc_fused_backend activation_func_fp8_input_store
    """.split()  # noqa: SIM905
)
"""Chooses or tunes a kernel or dispatcher that Tileweave may replace. The maths is the same."""

DEPENDENT = frozenset(
    """
    moe_megakernel_backend_config gtp_expert_remat_nccl_ub
    moe_paged_stash_page_size moe_paged_stash_buffer_size_factor_cuda
    moe_paged_stash_buffer_size_factor_cpu
    moe_pad_experts_for_cuda_graph_inference inference_moe_disable_fused_quant_kernels
    inference_moe_router_backend inference_moe_nvfp4_recipe inference_moe_token_dispatcher_type
    """.split()  # noqa: SIM905
)
"""Has no effect without another setting, which is refused."""


class Rule(NamedTuple):
    allowed: tuple[Any, ...]  # The first is what the error suggests.
    reason: str


_UNQUANTIZED = "the kernels read rows in BF16, FP16 or FP32"
_OWN_ORDER = "the kernels sum in an order of their own"
_SPLIT = "Megatron's schedule runs the layer's parts one by one"
_GRAPHS = "Megatron's graphs capture parts of its own layers"
_OFFLOAD = "Megatron offloads from its own layers"

REFUSED = {
    "batch_invariant_mode": Rule((False,), _OWN_ORDER),
    "transformer_impl": Rule(("transformer_engine", "local"), "the layers are for training"),
    "gtp_weight_remat_size": Rule((1,), "weights are read in place"),
    "expert_gtp_weight_remat_size": Rule((1,), "weights are read in place"),
}

REFUSED_WITH_MOE = {
    "activation_func": Rule(
        tuple(FUNCTIONS),
        "the kernels have torch's silu, gelu and relu, and Megatron's squared_relu, quick_gelu "
        "and fast_gelu",
    ),
    "moe_dispatch_fwd_dtype": Rule(("bf16",), _UNQUANTIZED),
    "moe_combine_bwd_dtype": Rule(("bf16",), _UNQUANTIZED),
    "moe_mlp_glu_interleave_size": Rule((None,), "all gate rows come before all up rows"),
    "moe_single_grouped_weight": Rule((False,), "the kernels read plain tensors"),
    "moe_single_grouped_bias": Rule((False,), "the kernels read plain tensors"),
    "moe_virtual_expert_load_balance": Rule((False,), "each expert stays on its rank"),
    "moe_megakernel_backend": Rule((None,), "Tileweave takes its place"),
    "moe_paged_stash": Rule((False,), "it stashes only Transformer Engine's activations"),
    "moe_ep_invariant_combine": Rule((False,), _OWN_ORDER),
    "moe_training_matches_inference": Rule((False,), _OWN_ORDER),
}

MEGATRONS_DISPATCH = {
    "cuda_graph_impl": Rule(("none",), _GRAPHS),
    "overlap_moe_expert_parallel_comm": Rule((False,), _SPLIT),
    "delay_wgrad_compute": Rule((False,), _SPLIT),
    "overlap_dispatch_backward_with_experts_wgrad": Rule((False,), _SPLIT),
    "moe_shortcut_connection": Rule((False,), _SPLIT),
    "moe_latent_size": Rule((None,), "its projections lie around Megatron's dispatcher"),
    "moe_expert_rank_capacity_factor": Rule((None,), "Megatron's dispatcher drops those tokens"),
    "cpu_offloading": Rule((False,), _OFFLOAD),
    "fine_grained_activation_offloading": Rule((False,), _OFFLOAD),
}
"""Any other value needs Megatron's MoE layer."""

MEGATRONS_MHC = {
    "cuda_graph_impl": Rule(("none", "full_iteration"), _GRAPHS),
    "moe_shortcut_connection": Rule((False,), _SPLIT),
    "fp32_residual_connection": Rule((False,), "the fused streams have the activations' dtype"),
    "fused_residual_rmsnorm": Rule((False,), "the fused streams are the residual"),
    "wide_residual": Rule((None,), "the fused streams are the residual"),
}
"""Any other value needs Megatron's hyper-connections."""

_REFUSED_WHEN_SHIFTED = {
    "enable_mhc_connections": Rule((True,), "shifted=True is a form of mHC"),
    "mtp_num_layers": Rule((None, 0), "multi-token prediction layers have classic mHC"),
    "overlap_moe_expert_parallel_comm": Rule((False,), "its schedule carries no shifted mix"),
}
_REFUSED_WHEN_MHC_OVERLAPS = {
    "mtp_num_layers": Rule((None, 0), "overlap_moe_expert_parallel_comm hands them no mHC streams"),
    "fused_residual_rmsnorm": Rule(
        (False,), "only Megatron's mHC takes it, and that cannot overlap"
    ),
}
_SHIFTED_CLOSE = {
    "mhc_learned_output_contract": Rule((False,), "the shifted form closes with its last `pre`")
}


def unclassified_fields() -> list[str]:
    known = {*HONOURED, *REPLACED, *DEPENDENT, *REFUSED, *REFUSED_WITH_MOE}
    known |= {*MEGATRONS_DISPATCH, *MEGATRONS_MHC}
    names = (field.name for field in fields(TransformerConfig))
    return [name for name in names if RELEVANT.search(name) and name not in known]


def why_megatrons_dispatch(config: TransformerConfig) -> list[str]:
    return _reasons(config, MEGATRONS_DISPATCH) + flags_that_call_experts()


def why_megatrons_mhc(config: TransformerConfig) -> list[str]:
    norms = sorted({"attn_norm", "mlp_norm"}.intersection(config.offload_modules or ()))
    offloads = bool(norms) and config.fine_grained_activation_offloading
    offloads &= not config.overlap_moe_expert_parallel_comm  # Megatron's mHC fails under it.
    return _reasons(config, MEGATRONS_MHC) + [f"offload_modules={norms} ({_OFFLOAD})"] * offloads


def check_settings(config: TransformerConfig, options: Options, is_hybrid: bool = False) -> None:
    """Raises one ValueError that names every setting that cannot be honoured, or logs how."""
    has_experts = bool(config.num_moe_experts)
    rules = REFUSED | (REFUSED_WITH_MOE if has_experts else {})
    if options.shifted:
        rules |= _REFUSED_WHEN_SHIFTED | (_SHIFTED_CLOSE if is_hybrid else {})
    if config.enable_mhc_connections and config.overlap_moe_expert_parallel_comm:
        rules |= _REFUSED_WHEN_MHC_OVERLAPS
    for name in unclassified_fields():
        if hasattr(TransformerConfig, name):
            rules[name] = Rule((getattr(TransformerConfig, name),), "it is newer than Tileweave")
    problems = [
        f"{name}={_show(getattr(config, name))}: {reason}; set {name}={_show(allowed[0])}"
        for name, (allowed, reason) in rules.items()
        if getattr(config, name) not in allowed
    ]
    dispatch = why_megatrons_dispatch(config) if has_experts else []
    mhc = why_megatrons_mhc(config) if config.enable_mhc_connections else []
    if own := options.own_dispatch:
        problems += [f"{reason} needs Megatron's dispatch; leave {own} out" for reason in dispatch]
    if options.shifted:
        problems += [f"{reason} needs Megatron's mHC, which is not shifted" for reason in mhc]
    if problems:
        raise ValueError(
            "Tileweave cannot train this Megatron configuration. Change these settings, or keep "
            "the stock spec:\n" + "\n".join(f"- {problem}" for problem in problems)
        )
    if dispatch and options.dispatch == "auto":
        warn_once(
            f"the job has {', '.join(dispatch)}", "dispatch 'auto' chose 'megatron'", logging.INFO
        )
    if mhc:
        warn_once(f"mHC is set beside {', '.join(mhc)}", "it stays Megatron's own")
    if has_experts and (recipe := recipe_of(config, options)) != options.fp8:
        replace(options, fp8=recipe)  # Raises for a backend without FP8.
        warn_once("the job has blockwise FP8", "the routed experts follow it", logging.INFO)
    if has_experts and (names := unfollowed(config, options)):
        warn_once(
            f"Tileweave's kernels do not follow {' or '.join(names)}",
            f"the routed experts, mlp.experts of every MoE layer, stay in {config.params_dtype}",
        )


def _reasons(config: TransformerConfig, rules: dict[str, Rule]) -> list[str]:
    return [
        f"{name}={_show(getattr(config, name))} ({reason})"
        for name, (allowed, reason) in rules.items()
        if getattr(config, name) not in allowed
    ]


def _show(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)
