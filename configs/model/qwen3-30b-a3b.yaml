# The published shape of Qwen3-30B-A3B. It has no mHC; model.mhc=classic adds it.
vocab_size: 151936
num_layers: 48
hidden_size: 2048
num_heads: 32
num_kv_heads: 4
head_dim: 128
qk_norm: true
rope_base: 1000000.0
num_experts: 128
top_k: 8
expert_size: 768
shared_expert_size: 0
aux_loss_weight: 0.001
mhc: none
