# @package _global_
# Fine-tuning a Hugging Face MoE under DeepSpeed. Set data.path, and model.pretrained to a hub name
# or a folder.
defaults:
  - override /framework: deepspeed
  - override /layout: single

framework:
  zero_stage: 2
model:
  pretrained: ibm-granite/granite-3.1-1b-a400m-instruct
  aux_loss_weight: 0.001
data:
  tokenizer: ${model.pretrained}
train:
  steps: 200
  dtype: bfloat16
  seq_length: 512
  global_batch_size: 8
  micro_batch_size: 1
  lr: 2.0e-5
  warmup_steps: 10
  weight_decay: 0.0
