"""A MoE decoder that Tileweave trained, for transformers 5.27 or newer. Apache-2.0 licence.

It is DeepSeek-V3's model with a choice of attention, router and residual connection. Exports carry
a copy of this file, so it imports only torch and transformers.

Shapes: B sequences of S tokens, hidden size H, n residual streams.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeAttention
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.utils.output_capturing import OutputRecorder

Sublayer = Callable[[Tensor], Tensor]


class TileweaveConfig(PreTrainedConfig):
    model_type = "tileweave"
    keys_to_ignore_at_inference = ("past_key_values", "cache")

    vocab_size: int = 256
    hidden_size: int = 128
    num_hidden_layers: int = 2
    rms_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    num_attention_heads: int = 4
    num_key_value_heads: int = 4
    head_dim: int = 32  # Of latent attention, only the part that is rotated.
    use_qk_norm: bool = False
    attention_bias: bool = False
    attention_dropout: float = 0.0
    max_position_embeddings: int = 64
    rope_parameters: dict[str, Any] | None = None
    q_lora_rank: int | None = None
    kv_lora_rank: int | None = None  # None is grouped-query attention, and a number latent.
    qk_nope_head_dim: int | None = None
    v_head_dim: int | None = None

    first_k_dense_replace: int = 0
    dense_intermediate_size: int = 256
    intermediate_size: int = 64  # Of a routed expert.
    shared_expert_intermediate_size: int = 0
    hidden_act: str = "silu"
    swiglu_limit: float | None = None

    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    scoring_func: str = "softmax"  # Or sigmoid, with a bias that only the choice sees.
    routed_scaling_factor: float = 1.0
    n_group: int = 1
    topk_group: int = 1
    output_router_logits: bool = False

    hc_form: str = "none"  # Or classic or shifted.
    hc_mult: int | None = None
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6
    hc_rms_offset: float | None = None  # See `OffsetRMSNorm`. None puts rms_norm_eps in the root.

    def __post_init__(self, **kwargs: Any) -> None:
        if self.qk_nope_head_dim is not None:
            self.qk_rope_head_dim, self.rope_interleave = self.head_dim, True
            self.qk_head_dim = self.qk_nope_head_dim + self.head_dim
        super().__post_init__(**kwargs)


class LatentAttention(v3.DeepseekV3Attention):
    def __init__(self, config: TileweaveConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.q_a_layernorm, self.kv_a_layernorm = (
            v3.DeepseekV3RMSNorm(rank, config.rms_norm_eps) if config.use_qk_norm else nn.Identity()
            for rank in (config.q_lora_rank, config.kv_lora_rank)
        )


class MLP(v3.DeepseekV3MLP):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if (limit := self.config.swiglu_limit) is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return self.down_proj(self.act_fn(gate) * up)


class Router(nn.Module):
    def __init__(self, config: TileweaveConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.num_local_experts, config.hidden_size))
        if config.scoring_func == "sigmoid":
            self.e_score_correction_bias = nn.Buffer(torch.zeros(len(self.weight)).float())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, and the weights and ids of each token's experts."""
        config, top_k = self.config, self.config.num_experts_per_tok
        logits = nn.functional.linear(x.float(), self.weight.float())
        if config.scoring_func == "sigmoid":
            ranked = (scores := logits.sigmoid()) + self.e_score_correction_bias
        else:
            ranked, scores = logits, logits.softmax(-1)
        if config.topk_group < config.n_group:
            groups = ranked.unflatten(1, (config.n_group, -1))
            totals = groups.topk(top_k // config.topk_group).values.sum(-1)
            left_out = totals.argsort(descending=True)[:, config.topk_group :, None]
            ranked = groups.scatter(1, left_out.expand(-1, -1, groups.shape[2]), -torch.inf)
        ids = ranked.flatten(1).topk(top_k).indices
        weights = scores.gather(1, ids)
        if top_k > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return logits, weights * config.routed_scaling_factor, ids


class MoE(nn.Module):
    def __init__(self, config: TileweaveConfig) -> None:
        super().__init__()
        self.gate = Router(config)
        # Both have @use_experts_implementation. transformers looks for those words in this file.
        kind = MixtralExperts if config.swiglu_limit is None else v4.DeepseekV4Experts
        self.experts = kind(config)
        width = config.shared_expert_intermediate_size
        self.shared_experts = MLP(config, width) if width else None

    def forward(self, x: Tensor) -> Tensor:
        _, weights, ids = self.gate(tokens := x.flatten(0, -2))
        output = self.experts(tokens, ids, weights).view_as(x)
        return output if self.shared_experts is None else output + self.shared_experts(x)


class Residual(nn.Module):
    def forward(self, hidden: Tensor, sublayer: Sublayer) -> Tensor:
        return hidden + sublayer(hidden)


class OffsetRMSNorm(nn.Module):
    """Megatron-Core adds its epsilon to the root mean square, not to the mean square."""

    def __init__(self, offset: float) -> None:
        super().__init__()
        self.offset = offset

    def forward(self, x: Tensor) -> Tensor:
        return x / (x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5 + self.offset)


class HyperConnection(v4.DeepseekV4HyperConnection):
    """Takes the embedding [B, S, H] or the streams [B, S, n, H], and returns the streams.

    In the shifted form, a sublayer reads the streams with the weights that the connection before
    it computed. Those travel as one more column of the streams.
    """

    def __init__(self, config: TileweaveConfig) -> None:
        super().__init__(config)
        self.is_shifted = config.hc_form == "shifted"
        if config.hc_rms_offset is not None:
            self.input_norm = OffsetRMSNorm(config.hc_rms_offset)

    def forward(self, hidden: Tensor, sublayer: Sublayer) -> Tensor:
        if hidden.ndim == 3:
            streams, x = hidden.unsqueeze(2).repeat(1, 1, self.hc_mult, 1), hidden
        elif self.is_shifted:
            streams, x = hidden[..., :-1].contiguous(), _read_shifted(hidden)
        else:
            streams = hidden
        post, comb, collapsed = super().forward(streams)
        output = sublayer(x if self.is_shifted else collapsed)
        written = comb.mT @ streams.float() + post.unsqueeze(-1) * output.unsqueeze(2)
        if self.is_shifted:
            flat, n = self.input_norm(streams.flatten(2).float()), self.hc_mult
            logits = nn.functional.linear(flat, self.fn[:n].float()) * self.scale[0] + self.base[:n]
            written = torch.cat([written, logits.sigmoid().unsqueeze(-1) + self.hc_eps], -1)
        return written.to(hidden.dtype)


def _read_shifted(hidden: Tensor) -> Tensor:
    return (hidden[..., :-1] * hidden[..., -1:].float()).sum(2).to(hidden.dtype)


class FinalNorm(v3.DeepseekV3RMSNorm):
    """It first joins the streams."""

    def __init__(self, config: TileweaveConfig) -> None:
        super().__init__(config.hidden_size, config.rms_norm_eps)
        self.form = config.hc_form

    def forward(self, hidden: Tensor) -> Tensor:
        if self.form != "none":
            hidden = _read_shifted(hidden) if self.form == "shifted" else hidden.mean(2)
        return super().forward(hidden)


class TileweaveDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: TileweaveConfig, layer_idx: int) -> None:
        super().__init__()
        attention = LatentAttention if config.kv_lora_rank else Glm4MoeAttention
        self.self_attn = attention(config, layer_idx)
        is_dense = layer_idx < config.first_k_dense_replace
        self.mlp = MLP(config, config.dense_intermediate_size) if is_dense else MoE(config)
        self.input_layernorm, self.post_attention_layernorm = (
            v3.DeepseekV3RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(2)
        )
        self.attn_hc, self.ffn_hc = (
            Residual() if config.hc_form == "none" else HyperConnection(config) for _ in range(2)
        )

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        hidden_states = self.attn_hc(
            hidden_states, lambda x: self.self_attn(self.input_layernorm(x), **kwargs)[0]
        )
        return self.ffn_hc(hidden_states, lambda x: self.mlp(self.post_attention_layernorm(x)))


class TileweavePreTrainedModel(v3.DeepseekV3PreTrainedModel):
    config_class = TileweaveConfig
    _no_split_modules: ClassVar = ["TileweaveDecoderLayer"]
    _keep_in_fp32_modules_strict: ClassVar = ["e_score_correction_bias", "attn_hc", "ffn_hc"]
    _can_record_outputs: ClassVar = {
        "hidden_states": TileweaveDecoderLayer,
        "attentions": [LatentAttention, Glm4MoeAttention],
        "router_logits": OutputRecorder(Router, index=0),
    }

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Router | MixtralExperts | v4.DeepseekV4Experts | HyperConnection):
            for weight in module.parameters():
                init.normal_(weight, std=self.config.initializer_range)
            for bias in module.buffers():
                init.zeros_(bias)


class TileweaveModel(TileweavePreTrainedModel, v3.DeepseekV3Model):
    def __init__(self, config: TileweaveConfig) -> None:
        v3.DeepseekV3PreTrainedModel.__init__(self, config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            TileweaveDecoderLayer(config, index) for index in range(config.num_hidden_layers)
        )
        self.norm = FinalNorm(config)
        self.rotary_emb = v3.DeepseekV3RotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()


class TileweaveForCausalLM(TileweavePreTrainedModel, v3.DeepseekV3ForCausalLM):
    def __init__(self, config: TileweaveConfig) -> None:
        v3.DeepseekV3PreTrainedModel.__init__(self, config)
        self.model = TileweaveModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
