# @package _global_
# A starting point for two nodes of eight 80 GB GPUs. Set data.path and data.tokenizer.
defaults:
  - override /model: qwen3-30b-a3b

layout:
  ep: 16
train:
  steps: 10000
  dtype: bfloat16
  seq_length: 4096
  global_batch_size: 512
  micro_batch_size: 1
  recompute: true
  lr: 3.0e-4
  schedule: cosine
  warmup_steps: 500
  validate_every: 500
checkpoint:
  every: 500
