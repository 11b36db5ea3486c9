# @package _global_
# Pretraining on one accelerator. Set data.path.
defaults:
  - override /model: small

train:
  steps: 2000
  dtype: bfloat16
  seq_length: 1024
  global_batch_size: 32
  micro_batch_size: 8
  lr: 6.0e-4
  schedule: cosine
  warmup_steps: 100
  validate_every: 200
checkpoint:
  every: 500
