"""Builds a MoE layer: with whose dispatcher, and with whose parameters for the experts."""

import logging
import socket
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.spec_utils import get_module

from tileweave_adapters.report import warn_once
from tileweave_megatron.activation import check_clamp
from tileweave_megatron.experts import RoutedExperts
from tileweave_megatron.fused import FusedMoe
from tileweave_megatron.moe import TileweaveMoELayer
from tileweave_megatron.options import Options
from tileweave_megatron.precision import Precision, recipe_of
from tileweave_megatron.run_config import why_not_stacked
from tileweave_megatron.settings import check_settings, why_megatrons_dispatch
from tileweave_megatron.stock_experts import SUBCLASSES

_multi_host: WeakKeyDictionary[dist.ProcessGroup, bool] = WeakKeyDictionary()


def moe_layer(
    config: TransformerConfig,
    submodules: MoESubmodules,
    *,
    options: Options,
    pg_collection: ProcessGroupCollection | None = None,
    **keywords: Any,
) -> MoELayer:
    """Takes `MoELayer`'s place in a spec. `submodules` are stock's."""
    check_settings(config, options)
    precision = Precision(recipe_of(config, options))
    groups = keywords["pg_collection"] = pg_collection or get_default_pg_collection()
    kind, arguments = parts_of(submodules.experts)
    check_clamp(config, kind)
    experts: Any = partial(SUBCLASSES[kind], options=options, precision=precision, **arguments)
    layer = MoELayer
    if not _keeps_dispatcher(config, options, groups):
        fused = FusedMoe(config, groups, options, precision)
        layer = partial(TileweaveMoELayer, fused=fused)
        is_stackable = config.gated_linear_unit and not config.add_bias_linear
        if reason := why_not_stacked() if is_stackable else "the experts have biases or no gate":
            warn_once(reason, "the experts keep Megatron's parameters", logging.INFO)
        elif options.stack_experts:
            experts = partial(RoutedExperts, fused=fused, grouped_names=kind is TEGroupedMLP)
    precision.layer = layer(config, replace(submodules, experts=experts), **keywords)
    return precision.layer


def _keeps_dispatcher(
    config: TransformerConfig, options: Options, groups: ProcessGroupCollection
) -> bool:
    if options.own_dispatch or options.dispatch == "megatron":
        return not options.own_dispatch
    if why_megatrons_dispatch(config):  # `check_settings` has logged it.
        return True
    if spans := _spans_hosts(groups):
        warn_once("the expert group spans hosts", "dispatch 'auto' chose 'megatron'", logging.INFO)
    else:
        reason = "the expert group is on one host and no setting needs Megatron's layer"
        warn_once(reason, "dispatch 'auto' chose 'tileweave'", logging.INFO)
    return spans


def _spans_hosts(groups: ProcessGroupCollection) -> bool:
    """A collective, the first time. All that hold parts or copies of an expert answer alike."""
    if groups.ep.size() == 1:
        return False
    if groups.ep not in _multi_host:
        spans = len(set(_gathered(socket.gethostname(), groups.ep))) > 1
        for group in (groups.expt_tp, groups.expt_dp):
            spans = any(_gathered(spans, group))
        _multi_host[groups.ep] = spans
    return _multi_host[groups.ep]


def _gathered(value: object, group: dist.ProcessGroup) -> list[object]:
    values = [value] * group.size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


def parts_of(builder: Any) -> tuple[Any, dict[str, Any]]:
    """What a slot builds, and the keywords it builds it with."""
    if isinstance(builder, partial):
        return builder.func, builder.keywords
    if isinstance(builder, ModuleSpec):
        return get_module(builder), builder.params | {"submodules": builder.submodules}
    return builder, {}
