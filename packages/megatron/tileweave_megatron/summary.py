"""The one message that says what a swap took and what it left to Megatron."""

from collections.abc import Iterable

import torch
from megatron.core.transformer import ModuleSpec, TransformerConfig

from tileweave_adapters.report import Report
from tileweave_megatron.dispatch import has_experts, why_parts_differ, why_unstacked
from tileweave_megatron.load_errors import explain_load_errors
from tileweave_megatron.options import Options
from tileweave_megatron.precision import recipe_of, unfollowed
from tileweave_megatron.settings import (
    runs_on_triton,
    why_megatrons_dispatch,
    why_megatrons_experts,
    why_megatrons_mhc,
)

_TUNED_FOR = (9, 0)


def log_swap(
    layers: Iterable[ModuleSpec],
    config: TransformerConfig,
    options: Options,
    why_mtp_stays: str | None = None,
) -> None:
    """`layers` are this pipeline stage's. The rest follows from the config, on every rank."""
    report = Report("tileweave_megatron")
    if config.enable_mhc_connections:
        _describe_mhc(report, config, options)
    differences = [why_parts_differ(each, config) for each in layers if has_experts(each, config)]
    if reasons := config.num_moe_experts and why_megatrons_experts(config, options):
        report.leave("the routed experts and their dispatcher", "; ".join(reasons))
    elif config.num_moe_experts:
        if not (differences and all(differences)):
            _describe_experts(report, config, options)
        for reason in filter(None, differences):
            report.leave("a MoE layer", reason)
    if why_mtp_stays:
        report.leave("the multi-token prediction layers", why_mtp_stays)
    if report.swapped and runs_on_triton(options):
        _describe_tiles(report, config, options)
    report.log(once=True, ranks_agree=not (why_mtp_stays or any(differences)))
    is_flex = config.moe_token_dispatcher_type == "flex" and not options.own_dispatch
    if config.num_moe_experts and (is_flex or unfollowed(config, options)):
        explain_load_errors()


def _describe_mhc(report: Report, config: TransformerConfig, options: Options) -> None:
    if reasons := why_megatrons_mhc(config, options):
        report.leave("mHC", "; ".join(reasons))
        return
    report.swapped["mHC"] = 0
    if dropout := config.hidden_dropout:
        report.leave("mHC's writes", f"hidden_dropout={dropout}: each stream has its own mask")


def _describe_experts(report: Report, config: TransformerConfig, options: Options) -> None:
    report.swapped["the routed experts"] = 0
    if reasons := why_megatrons_dispatch(config, options):
        report.leave("the token dispatcher", "; ".join(reasons))
    else:
        may_span = config.expert_model_parallel_size > 1 and not options.own_dispatch
        report.swapped[
            "the token dispatcher" + " unless an expert group spans hosts" * may_span
        ] = 0
        if reason := why_unstacked(config, options):
            report.note(f"The experts keep Megatron's parameters ({reason})")
        if config.moe_shared_expert_overlap:
            report.note("Tileweave's dispatch does not overlap the shared experts")
    if ignored := " and ".join(unfollowed(config, options)):
        sentence = (
            f"The routed experts run unquantised, in {config.params_dtype}, despite {ignored}"
        )
        report.note(sentence, warns=True)
    elif recipe_of(config, options):
        plain = f", from parameters in {config.params_dtype}" * bool(config.fp8_param)
        report.note(f"The routed experts run in blockwise FP8{plain}")


def _describe_tiles(report: Report, config: TransformerConfig, options: Options) -> None:
    if (capability := torch.cuda.get_device_capability()) != _TUNED_FOR:
        untuned = "this GPU (sm_{}{})".format(*capability)
    elif "the routed experts" in report.swapped and recipe_of(config, options):
        untuned = "FP8"
    elif config.params_dtype == torch.float32:
        untuned = "FP32"
    else:
        return
    report.note(
        f"Tileweave's tiles are untuned for {untuned}, so compare a step's time with stock's",
        warns=True,
    )
