"""What becomes of each TransformerConfig setting that bears on the layers Tileweave replaces."""

import re
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from megatron.core.transformer import TransformerConfig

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
    moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms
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
"""Has no effect without another setting, which leaves the experts to Megatron."""


class Rule(NamedTuple):
    allowed: tuple[Any, ...]  # The first is what the error suggests.
    reason: str


_UNQUANTIZED = "the kernels read rows in BF16, FP16 or FP32"
_OWN_ORDER = "the kernels sum in an order of their own"
_SPLIT = "Megatron's schedule runs the layer's parts one by one"
_GRAPHS = "Megatron's graphs capture parts of its own layers"
_OFFLOAD = "Megatron offloads from its own layers"

MEGATRONS_BLOCKS = {
    "batch_invariant_mode": Rule((False,), _OWN_ORDER),
    "transformer_impl": Rule(("transformer_engine", "local"), "the layers are for training"),
    "gtp_weight_remat_size": Rule((1,), "weights are read in place"),
    "params_dtype": Rule((torch.bfloat16, torch.float16, torch.float32), _UNQUANTIZED),
}
"""Any other value needs both Megatron's experts and its hyper-connections."""

MEGATRONS_EXPERTS = {
    "expert_gtp_weight_remat_size": Rule((1,), "weights are read in place"),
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
    "moe_megakernel_backend": Rule((None,), "it names other kernels"),
    "moe_paged_stash": Rule((False,), "it stashes only Transformer Engine's activations"),
    "moe_ep_invariant_combine": Rule((False,), _OWN_ORDER),
    "moe_training_matches_inference": Rule((False,), _OWN_ORDER),
}
"""Any other value needs Megatron's experts."""

_IN_MEGATRONS_DISPATCH = {
    "moe_ncclep_zero_copy": Rule((False,), "the kernels do not write into the dispatcher's buffers")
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

NAMED_DISPATCHER = {
    "moe_token_dispatcher_type": Rule(("alltoall", "allgather"), "the config names that dispatcher")
}
"""Any other value keeps Megatron's dispatcher, unless Tileweave's is asked for by name."""

MEGATRONS_MHC = {
    "moe_shortcut_connection": Rule((False,), _SPLIT),
    "fp32_residual_connection": Rule((False,), "the fused streams have the activations' dtype"),
    "fused_residual_rmsnorm": Rule((False,), "the fused streams are the residual"),
    "wide_residual": Rule((None,), "the fused streams are the residual"),
}
"""Any other value needs Megatron's hyper-connections."""

_NO_LAYER_GRAPHS = {
    "cuda_graph_impl": Rule(("none", "full_iteration"), "a layer's graph takes the streams alone")
}
_REFUSED_WHEN_SHIFTED = _NO_LAYER_GRAPHS | {
    "enable_mhc_connections": Rule((True,), "shifted=True is a form of mHC"),
    "mtp_num_layers": Rule((None, 0), "multi-token prediction layers have classic mHC"),
    "overlap_moe_expert_parallel_comm": Rule((False,), "its schedule carries no shifted mix"),
}
_SHIFTED_CLOSE = {
    "mhc_learned_output_contract": Rule((False,), "the shifted form closes with its last `pre`")
}


def unclassified_fields() -> list[str]:
    known = {*HONOURED, *REPLACED, *DEPENDENT, *MEGATRONS_BLOCKS, *MEGATRONS_EXPERTS}
    known |= {*MEGATRONS_DISPATCH, *NAMED_DISPATCHER, *MEGATRONS_MHC}
    names = (field.name for field in fields(TransformerConfig))
    return [name for name in names if RELEVANT.search(name) and name not in known]


def why_megatrons_experts(config: TransformerConfig, options: Options) -> list[str]:
    """Empty if the settings let Tileweave's experts run. `check_settings` has the refusals."""
    if options.experts == "megatron":
        return ["experts='megatron' was passed"]
    if options.own_experts:
        return []
    precisions = [
        f"{each}: the kernels lack that precision" for each in unfollowed(config, options)
    ]
    return precisions + _reasons(config, _expert_rules(options))


def why_megatrons_dispatch(config: TransformerConfig, options: Options) -> list[str]:
    """Empty if the settings let Tileweave's dispatch run. The ranks' hosts count too."""
    if options.own_dispatch:
        return []
    asked = ["dispatch='megatron' was passed"] * (options.dispatch == "megatron")
    return asked or _needs_megatrons_dispatch(config) + _reasons(config, NAMED_DISPATCHER)


def why_megatrons_mhc(config: TransformerConfig, options: Options) -> list[str]:
    overlaps = config.overlap_moe_expert_parallel_comm
    rules = _block_rules() | MEGATRONS_MHC | (_NO_LAYER_GRAPHS if overlaps else {})
    if runs_on_triton(options) and not options.shifted:
        rules["mhc_num_residual_streams"] = Rule((*range(1, 9),), "the kernels take up to 8")
    norms = sorted({"attn_norm", "mlp_norm"}.intersection(config.offload_modules or ()))
    # Megatron's mHC fails under the overlap schedule.
    offloads = bool(norms) and config.fine_grained_activation_offloading and not overlaps
    return _reasons(config, rules) + [f"offload_modules={norms}: {_OFFLOAD}"] * offloads


def runs_on_triton(options: Options) -> bool:
    return options.backend in ("auto", "triton") and torch.cuda.is_available()


def check_settings(config: TransformerConfig, options: Options, is_hybrid: bool = False) -> None:
    """Raises one ValueError that names every setting that rules out what was asked for by name."""
    has_experts = bool(config.num_moe_experts)
    rules = _expert_rules(options) if has_experts and options.own_experts else {}
    if options.shifted:
        rules |= _REFUSED_WHEN_SHIFTED | (_SHIFTED_CLOSE if is_hybrid else {})
    problems = [
        f"{name}={_show(getattr(config, name))}: {reason}; set {name}={_show(allowed[0])}"
        + f", or leave {options.own_experts} out" * (name in _expert_rules(options))
        for name, (allowed, reason) in rules.items()
        if getattr(config, name) not in allowed
    ]
    if has_experts and (own := options.own_dispatch):
        needs = _needs_megatrons_dispatch(config)
        problems += [f"{why}. That needs Megatron's dispatch; leave {own} out" for why in needs]
    if options.shifted and config.enable_mhc_connections:
        needs = why_megatrons_mhc(config, options)
        problems += [f"{why}. That needs Megatron's mHC, which is not shifted" for why in needs]
    if problems:
        raise ValueError(
            "Tileweave cannot train this Megatron configuration. Change these settings, or keep "
            "the stock spec:\n" + "\n".join(f"- {problem}" for problem in problems)
        )
    if has_experts and not why_megatrons_experts(config, options):
        replace(options, fp8=recipe_of(config, options))  # Raises for a backend without FP8.


def _block_rules() -> dict[str, Rule]:
    return MEGATRONS_BLOCKS | {
        name: Rule((getattr(TransformerConfig, name),), "it is newer than Tileweave")
        for name in unclassified_fields()
        if hasattr(TransformerConfig, name)
    }


def _expert_rules(options: Options) -> dict[str, Rule]:
    rules = _block_rules() | MEGATRONS_EXPERTS
    return rules if options.own_dispatch else rules | _IN_MEGATRONS_DISPATCH


def _needs_megatrons_dispatch(config: TransformerConfig) -> list[str]:
    return _reasons(config, MEGATRONS_DISPATCH) + flags_that_call_experts()


def _reasons(config: TransformerConfig, rules: dict[str, Rule]) -> list[str]:
    return [
        f"{name}={_show(getattr(config, name))}: {reason}"
        for name, (allowed, reason) in rules.items()
        if getattr(config, name) not in allowed
    ]


def _show(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)
