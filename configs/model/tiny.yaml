# DeepSeek's structure at a size that trains in seconds on a CPU. It allows ep, tp and pp of 2.
num_layers: 2
hidden_size: 128
num_heads: 4
num_kv_heads: 4
head_dim: 32
num_experts: 8
top_k: 2
expert_size: 64
shared_expert_size: 64
mhc: classic
num_streams: 4
