"""Slow imports, done once in the process that test ranks fork from."""

import os

# Megatron decorates small functions with torch.compile, which takes a minute to warm up on a CPU.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch._dynamo  # noqa: F401

from tileweave_testing.interpreter import speed_up_interpreter

speed_up_interpreter()
