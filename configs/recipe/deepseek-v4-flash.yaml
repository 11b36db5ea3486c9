# @package _global_
# A starting point for 256 GPUs of 80 GB. Set data.path and data.tokenizer.
defaults:
  - override /model: deepseek-v4-flash

layout:
  ep: 64
  pp: 4
train:
  steps: 10000
  dtype: bfloat16
  seq_length: 4096
  global_batch_size: 2048
  micro_batch_size: 1
  recompute: true
  lr: 2.2e-4
  schedule: cosine
  warmup_steps: 2000
  validate_every: 500
checkpoint:
  every: 500
