# The published shape of DeepSeek-V4-Flash, with its prediction layer. It needs framework=megatron.
vocab_size: 129280
num_layers: 43
hidden_size: 4096
num_heads: 64
num_kv_heads: 1
head_dim: 512
qk_norm: true
num_experts: 256
top_k: 6
expert_size: 2048
shared_expert_size: ${.expert_size}
swiglu_limit: 10
aux_loss_weight: 0.0001
mhc: classic
num_streams: 4
deepseek_v4:
  compress_ratios: [0, 0,
    4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
    4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4]
