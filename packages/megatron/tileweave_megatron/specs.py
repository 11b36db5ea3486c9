"""Specs for Megatron-LM's command line: `--spec tileweave_megatron.specs gpt`, or another name."""

from typing import Any

from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.transformer.multi_token_prediction import get_mtp_num_layers_to_build
from megatron.training.models.gpt import GPTModelConfig, _te_or_local_layer_spec, default_layer_spec

from tileweave_megatron.options import Options
from tileweave_megatron.swap import layers_of, report_on, swap_spec, with_tileweave

__all__ = ["gpt", "gpt_megatron_dispatch", "hybrid", "hybrid_megatron_dispatch"]

_AUTO, _MEGATRON = Options(), Options(dispatch="megatron")


def gpt(config: GPTModelConfig, vp_stage: int | None = None) -> Any:
    """The spec that Megatron would pick without `--spec`, swapped."""
    return _gpt(config, vp_stage, _AUTO, _mtp_layer)


def gpt_megatron_dispatch(config: GPTModelConfig, vp_stage: int | None = None) -> Any:
    return _gpt(config, vp_stage, _MEGATRON, _mtp_layer_megatron_dispatch)


def _gpt(config: GPTModelConfig, vp_stage: int | None, options: Options, mtp_layer: Any) -> Any:
    settings = config.transformer
    spec = swap_spec(default_layer_spec(config, vp_stage), settings, options)
    report = report_on(spec, settings)
    if settings.mtp_num_layers and get_mtp_num_layers_to_build(settings, vp_stage):
        if config.mtp_layer_spec not in (None, mtp_layer) or config.transformations is not None:
            report.leave("the multi-token prediction layers", "the job has a spec for them")
        elif not layers_of(spec):
            config.mtp_layer_spec = mtp_layer
            report.swapped["multi-token prediction layer specs"] += 1
    report.log()
    return spec


# A checkpoint's run config records these by name.
def _mtp_layer(config: GPTModelConfig) -> Any:
    """Megatron copies a stage's last decoder layer. This is its choice where there is none."""
    return swap_spec(_te_or_local_layer_spec(config, None), config.transformer, _AUTO)


def _mtp_layer_megatron_dispatch(config: GPTModelConfig) -> Any:
    return swap_spec(_te_or_local_layer_spec(config, None), config.transformer, _MEGATRON)


hybrid = with_tileweave(hybrid_stack_spec)
hybrid_megatron_dispatch = with_tileweave(hybrid_stack_spec, dispatch="megatron")
