"""Builds this rank's part of the model from a job's settings."""

from functools import partial

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.experimental_attention_variant.csa import CompressedSparseAttention
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from tileweave_megatron import dsv4, with_tileweave
from tileweave_recipes.config import Config
from tileweave_recipes.trainers.megatron import (
    settings_of,
    uses_fused_mhc,
    uses_grouped_gemm,
    v4_settings,
)
from tileweave_recipes.trainers.megatron.layers import rms_norm, stock_layer_spec
from tileweave_recipes.trainers.megatron.pretrained import add_multipliers, extra_settings


def transformer_config(config: Config) -> TransformerConfig:
    model, layout, stock = config.model, config.layout, settings_of(config)
    dtype = getattr(torch, config.train.dtype)
    is_moe = [int(layer >= model.num_dense_layers) for layer in range(model.num_layers)]
    settings = {
        "transformer_impl": "local",
        "perform_initialization": False,
        "num_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_eps,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "num_attention_heads": model.num_heads,
        "num_query_groups": model.num_kv_heads,
        "kv_channels": model.head_dim,
        "qk_layernorm": model.qk_norm,
        "ffn_hidden_size": model.dense_size,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "activation_func_clamp_value": model.swiglu_limit,
        "bias_activation_fusion": True,
        "cross_entropy_loss_fusion": dtype == torch.bfloat16,
        "num_moe_experts": model.num_experts,
        "moe_layer_freq": is_moe if model.num_dense_layers else 1,
        "moe_ffn_hidden_size": model.expert_size,
        "moe_shared_expert_intermediate_size": model.shared_expert_size or None,
        "moe_router_topk": model.top_k,
        "moe_router_pre_softmax": model.top_k == 1,
        "moe_router_dtype": "fp32",
        "moe_token_dispatcher_type": stock.dispatcher,
        "moe_grouped_gemm": uses_grouped_gemm(config),
        # Balanced within each sequence, so the loss does not depend on how a batch is split.
        "moe_router_load_balancing_type": "seq_aux_loss",
        "moe_aux_loss_coeff": model.aux_loss_weight,
        "enable_mhc_connections": model.mhc != "none",
        "use_fused_mhc": uses_fused_mhc(config),
        "mhc_num_residual_streams": model.num_streams,
        "mhc_sinkhorn_iterations": model.sinkhorn_iters,
        "expert_model_parallel_size": layout.ep,
        "tensor_model_parallel_size": layout.tp,
        "sequence_parallel": layout.tp > 1,
        "pipeline_model_parallel_size": layout.pp,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
    }
    if layout.pp > 1:
        stages = "|".join("t" * len(stage) for stage in config.stages)
        settings["pipeline_model_parallel_layout"] = f"E{stages}L"
    if router := model.sigmoid_router:
        settings.update(
            moe_router_score_function="sigmoid",
            moe_router_topk_scaling_factor=router.scale,
            moe_router_enable_expert_bias=True,
            moe_router_bias_update_rate=router.bias_rate,
            moe_router_num_groups=model.scores_per_group and router.num_groups,
            moe_router_group_topk=model.scores_per_group and router.groups_per_token,
        )
    if config.train.recompute:
        settings.update(
            recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
        )
    if latent := model.latent_attention:
        settings.update(
            qk_layernorm=True,
            num_query_groups=model.num_heads,
            q_lora_rank=latent.query_rank,
            kv_lora_rank=latent.key_value_rank,
            qk_head_dim=model.head_dim,
            qk_pos_emb_head_dim=latent.rope_dim,
            v_head_dim=latent.value_dim,
            rope_type="rope",
            rotary_base=model.rope_base,
        )
    if v4 := model.deepseek_v4:
        settings.update(v4_settings.transformer_settings(config, v4))
        settings.update(dsa_kernel_backend="cudnn" if stock.fused_attention else "none")
    for extra in extra_settings(config).values():
        settings.update(extra)
    return (MLATransformerConfig if latent or v4 else TransformerConfig)(**settings)


def build_model(config: Config, device: torch.device) -> LanguageModule:
    """Its matrices hold no values yet."""
    settings, model = transformer_config(config), config.model
    if v4 := model.deepseek_v4:
        build = partial(HybridModel, hybrid_layer_pattern=v4_settings.layer_pattern(config, v4))
        spec = dsv4.stack_spec(settings)
    else:
        build = partial(GPTModel, position_embedding_type="rope", rotary_base=model.rope_base)
        layers = config.stages[parallel_state.get_pipeline_model_parallel_rank()]
        spec = TransformerBlockSubmodules(
            [stock_layer_spec(settings, layer >= model.num_dense_layers) for layer in layers],
            layer_norm=rms_norm,
        )
    if not config.kernels.stock:
        spec = with_tileweave(
            spec,
            settings,
            dispatch=settings_of(config).dispatch,
            backend=config.kernels.backend,
            transport=config.kernels.transport,
            fp8=config.kernels.fp8,
            shifted=model.mhc == "shifted",
        )
    built = build(
        settings,
        spec,
        vocab_size=model.vocab_size,
        max_sequence_length=config.train.seq_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model.tie_embeddings,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    ).to(device)
    if model.pretrained:
        add_multipliers(built, config)
    return built


def idle_weights(model: torch.nn.Module, config: Config) -> set[torch.nn.Parameter]:
    """Those that no loss of this job reaches. Megatron gives them a gradient of zeros."""
    parts = []
    for module in model.modules():
        if isinstance(module, CompressedSparseAttention):
            if config.train.seq_length < module.compress_ratio:  # No key is compressed.
                parts += [module.compressor, module.indexer]
            elif not module.config.dsa_indexer_loss_coeff:
                parts += [module.indexer]
    return {weight for part in parts if part for weight in part.parameters()}
