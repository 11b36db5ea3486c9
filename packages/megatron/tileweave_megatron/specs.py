"""Specs for Megatron-LM's command line: `--spec tileweave_megatron.specs gpt`, or `hybrid`."""

from typing import Any

from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.training.models.gpt import GPTModelConfig, default_layer_spec

from tileweave_megatron.swap import with_tileweave

__all__ = ["gpt", "hybrid"]


def gpt(config: GPTModelConfig, vp_stage: int | None = None) -> Any:
    """The spec that Megatron would pick without `--spec`, swapped."""
    return with_tileweave(default_layer_spec(config, vp_stage), config.transformer)


hybrid = with_tileweave(hybrid_stack_spec)
