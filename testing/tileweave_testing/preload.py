"""Slow imports, done once in the process that test ranks fork from."""

import os
import sys
from types import SimpleNamespace

# Megatron decorates small functions with torch.compile, which takes a minute to warm up on a CPU.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch._dynamo  # noqa: F401

from tileweave_testing.interpreter import speed_up_interpreter

speed_up_interpreter()

# Megatron's Muon is off unless this imports. Release 0.3 has SOAP under another name.
sys.modules["emerging_optimizers.legacy_soap"] = SimpleNamespace(SOAP=None)
