# About 0.2 billion parameters, for one accelerator.
num_layers: 8
hidden_size: 768
num_heads: 12
num_kv_heads: 4
head_dim: 64
num_experts: 32
top_k: 4
expert_size: 384
shared_expert_size: 384
mhc: classic
