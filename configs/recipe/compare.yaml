# @package _global_
# Short jobs that leave no checkpoints, for sweeps that look for the fastest settings.
train:
  steps: 20
  validate_every: 0
checkpoint:
  at_end: false
