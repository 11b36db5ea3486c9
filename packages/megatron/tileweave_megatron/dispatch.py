"""Builds a MoE layer: with whose experts, whose dispatcher and whose parameters."""

import socket
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from megatron.core.extensions import transformer_engine
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.spec_utils import get_module
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from tileweave_adapters.report import warn_once
from tileweave_megatron.activation import clamps_before_bias
from tileweave_megatron.experts import RoutedExperts
from tileweave_megatron.fused import FusedMoe
from tileweave_megatron.moe import TileweaveMoELayer
from tileweave_megatron.options import Options
from tileweave_megatron.precision import Precision, recipe_of
from tileweave_megatron.run_config import why_not_stacked
from tileweave_megatron.settings import (
    check_settings,
    why_megatrons_dispatch,
    why_megatrons_experts,
)
from tileweave_megatron.stock_experts import SUBCLASSES

_ENGINE_LINEARS = (
    "TEColumnParallelLinear",
    "TERowParallelLinear",
    "TEColumnParallelGroupedLinear",
    "TERowParallelGroupedLinear",
)
_multi_host: WeakKeyDictionary[dist.ProcessGroup, bool] = WeakKeyDictionary()


def swap_moe(layer: ModuleSpec, config: TransformerConfig, options: Options) -> ModuleSpec:
    """The layer's spec, with `moe_layer` in its mlp slot if Tileweave's experts are to run."""
    if not isinstance(layer.submodules, TransformerLayerSubmodules):
        raise TypeError(
            f"spec builds {get_module(layer).__name__}; pass a layer, block or stack spec"
        )
    if not has_experts(layer, config):
        return layer
    kind, keywords = parts_of(layer.submodules.mlp)
    is_known = kind is moe_layer or (isinstance(kind, type) and issubclass(kind, MoELayer))
    reason = why_parts_differ(layer, config)
    if reason and is_known and options.own_experts:
        raise ValueError(f"{reason}; use Megatron's own, or leave {options.own_experts} out")
    if kind is not moe_layer and (reason or why_megatrons_experts(config, options)):
        return layer
    mlp = partial(moe_layer, **keywords | {"options": options})
    return replace(layer, submodules=replace(layer.submodules, mlp=mlp))


def has_experts(layer: ModuleSpec, config: TransformerConfig) -> bool:
    """Whether the model has experts, and this layer's mlp is not a dense one."""
    builder, _ = parts_of(layer.submodules.mlp)
    kind = getattr(builder, "__self__", builder)  # Dense MLPs are built by a class method.
    is_dense = isinstance(kind, type) and issubclass(kind, MLP | IdentityOp)
    return bool(config.num_moe_experts) and not is_dense


def why_parts_differ(layer: ModuleSpec, config: TransformerConfig) -> str | None:
    """What the spec's experts do that the kernels, which read only their weights, would lose."""

    def other(role: str, kind: Any) -> str:
        name = getattr(kind, "__name__", type(kind).__name__)
        return f"the spec's {role} is {name}, whose own behaviour would be lost in the swap"

    kind, keywords = parts_of(layer.submodules.mlp)
    if kind not in (MoELayer, moe_layer):
        return other("MoE layer", kind)
    kind, keywords = parts_of(keywords["submodules"].experts)
    if kind not in SUBCLASSES:
        return other("experts module", kind)
    engines = [getattr(transformer_engine, name) for name in _ENGINE_LINEARS]
    for slot in ("linear_fc1", "linear_fc2"):
        linear, _ = parts_of(getattr(keywords["submodules"], slot))
        if linear not in (ColumnParallelLinear, RowParallelLinear, *engines):
            return other(f"experts.{slot}", linear)
    if clamps_before_bias(config, kind):
        return "bias_activation_fusion=True makes SequentialMLP clamp before it adds the bias"
    return None


def why_unstacked(config: TransformerConfig, options: Options) -> str | None:
    """Why the experts keep Megatron's parameters under Tileweave's dispatch."""
    if not options.stack_experts:
        return "stack_experts=False was passed"
    if config.add_bias_linear or not config.gated_linear_unit:
        return "they have biases or no gate"
    return why_not_stacked()


def moe_layer(
    config: TransformerConfig,
    submodules: MoESubmodules,
    *,
    options: Options,
    pg_collection: ProcessGroupCollection | None = None,
    **keywords: Any,
) -> MoELayer:
    """Takes `MoELayer`'s place in a spec. `submodules` are stock's."""
    check_settings(config, options)  # A layer may have a config of its own.
    groups = keywords["pg_collection"] = pg_collection or get_default_pg_collection()
    if reasons := why_megatrons_experts(config, options):
        warn_once("; ".join(reasons), "a layer keeps Megatron's experts")
        return MoELayer(config, submodules, **keywords)
    precision = Precision(recipe_of(config, options))
    kind, arguments = parts_of(submodules.experts)
    experts: Any = partial(SUBCLASSES[kind], options=options, precision=precision, **arguments)
    layer = MoELayer
    if not _keeps_dispatcher(config, options, groups):
        fused = FusedMoe(config, groups, options, precision)
        layer = partial(TileweaveMoELayer, fused=fused)
        if not why_unstacked(config, options):
            experts = partial(RoutedExperts, fused=fused, grouped_names=kind is TEGroupedMLP)
    precision.layer = layer(config, replace(submodules, experts=experts), **keywords)
    return precision.layer


def _keeps_dispatcher(
    config: TransformerConfig, options: Options, groups: ProcessGroupCollection
) -> bool:
    if reasons := why_megatrons_dispatch(config, options):
        warn_once("; ".join(reasons), "a layer keeps Megatron's dispatcher")
        return True
    if options.own_dispatch or not _spans_hosts(groups):
        return False
    if groups.ep.rank() == groups.expt_tp.rank() == groups.expt_dp.rank() == 0:
        warn_once("an expert group spans hosts", "Megatron's dispatcher moves the tokens")
    return True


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
