"""Specs for Megatron-LM's command line: `--spec tileweave_megatron.specs gpt`, or another name."""

from functools import partial
from typing import Any

from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.transformer.multi_token_prediction import get_mtp_num_layers_to_build
from megatron.training.models.gpt import GPTModelConfig, _te_or_local_layer_spec, default_layer_spec

from tileweave_megatron.options import Options
from tileweave_megatron.summary import log_swap
from tileweave_megatron.swap import layers_of, swap_spec, with_tileweave


def gpt(config: GPTModelConfig, vp_stage: int | None = None, **keywords: Any) -> Any:
    """The spec that Megatron would pick without `--spec`, swapped."""
    settings, options, why_mtp_stays = config.transformer, Options(**keywords), None
    spec = swap_spec(default_layer_spec(config, vp_stage), settings, options)
    if settings.mtp_num_layers and get_mtp_num_layers_to_build(settings, vp_stage):
        given = getattr(config.mtp_layer_spec, "func", config.mtp_layer_spec)
        if given not in (None, _mtp_layer) or config.transformations is not None:
            why_mtp_stays = "the job has a spec for them"
        elif not layers_of(spec):
            config.mtp_layer_spec = partial(_mtp_layer, **keywords)
    log_swap(layers_of(spec), settings, options, why_mtp_stays)
    return spec


def _mtp_layer(config: GPTModelConfig, **keywords: Any) -> Any:
    """Megatron copies a stage's last decoder layer. This is its choice where there is none."""
    spec = _te_or_local_layer_spec(config, None)
    return swap_spec(spec, config.transformer, Options(**keywords))


# The run configs of stored checkpoints name this and `_mtp_layer`.
_mtp_layer_megatron_dispatch = partial(_mtp_layer, dispatch="megatron")

gpt_megatron_experts = partial(gpt, experts="megatron")
gpt_tileweave_experts = partial(gpt, experts="tileweave")
gpt_megatron_dispatch = partial(gpt, dispatch="megatron")
gpt_tileweave_dispatch = partial(gpt, dispatch="tileweave")

hybrid = with_tileweave(hybrid_stack_spec)
hybrid_megatron_experts = with_tileweave(hybrid_stack_spec, experts="megatron")
hybrid_tileweave_experts = with_tileweave(hybrid_stack_spec, experts="tileweave")
hybrid_megatron_dispatch = with_tileweave(hybrid_stack_spec, dispatch="megatron")
hybrid_tileweave_dispatch = with_tileweave(hybrid_stack_spec, dispatch="tileweave")
