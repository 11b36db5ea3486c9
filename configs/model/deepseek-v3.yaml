# The published shape of DeepSeek-V3, without its multi-token prediction layer.
# It has no mHC; model.mhc=classic adds it.
vocab_size: 129280
num_layers: 61
hidden_size: 7168
init_std: 0.006
num_heads: 128
num_kv_heads: 128
head_dim: 128
qk_norm: true
latent_attention:
  query_rank: 1536
  key_value_rank: 512
  rope_dim: 64
  value_dim: 128
num_dense_layers: 3
dense_size: 18432
num_experts: 256
top_k: 8
expert_size: 2048
shared_expert_size: 2048
sigmoid_router:
  num_groups: 8
  groups_per_token: 4
  scale: 2.5
aux_loss_weight: 0.0001
mhc: none
