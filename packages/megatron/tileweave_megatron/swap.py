"""Rewrites a stock spec into one that builds Tileweave's layers. The spec given is not changed."""

from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer
from megatron.core.transformer.hyper_connection import HyperConnectionModule
from megatron.core.transformer.hyper_connection_transformer_layer import (
    HyperConnectionTransformerLayer,
)
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import get_module
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import (
    MoETransformerLayer,
    TransformerLayerSubmodules,
)

from tileweave_adapters.report import Report
from tileweave_megatron import shifted as shifted_form
from tileweave_megatron.dispatch import moe_layer, parts_of
from tileweave_megatron.hybrid import TileweaveHybridStack
from tileweave_megatron.layer import TileweaveLayer
from tileweave_megatron.options import Options
from tileweave_megatron.overlap_layer import OverlapLayer
from tileweave_megatron.run_config import is_upcycling
from tileweave_megatron.settings import check_settings, why_megatrons_mhc
from tileweave_megatron.stock_experts import SUBCLASSES

_STOCK_LAYERS = (TransformerLayer, MoETransformerLayer, HyperConnectionTransformerLayer)
_OUR_LAYERS = (TileweaveLayer, OverlapLayer)


def with_tileweave[Spec: (ModuleSpec, TransformerBlockSubmodules)](
    spec: Spec,
    config: TransformerConfig | None = None,
    *,
    dispatch: str = "auto",
    backend: str = "auto",
    transport: str = "auto",
    capacity: int | None = None,
    timeout: float | None = None,
    fp8: str | None = None,
    shifted: bool = False,
    fuse_across_layers: bool = True,
    stack_experts: bool = True,
) -> Spec:
    """Returns `spec` with its routed experts and mHC run by Tileweave.

    Args:
        spec: A layer or block spec for GPTModel, or a stack spec for HybridModel.
        config: The model's config. A stack spec can do without, and is checked when it is built.
        dispatch: Whose dispatcher moves the tokens: "tileweave" or "megatron". "auto" is
            Megatron's if a setting needs it or the expert group spans hosts.
        backend, transport, capacity, timeout: As for `tileweave.mega_moe`.
        fp8: "blockwise" runs the routed experts alone in FP8. A config with fp8="e4m3" and
            fp8_recipe="blockwise" has no need of it.
        shifted: Use the shifted form of mHC, which is a different model from Megatron's.
        fuse_across_layers: False makes every mHC layer return a tensor, for code that reads it.
        stack_experts: False keeps Megatron's parameters under Tileweave's dispatch too.

    Raises:
        ValueError: For each setting that Tileweave cannot honour, with what to change.
    """
    keywords = (backend, transport, capacity, timeout)
    options = Options(*keywords, shifted, fuse_across_layers, dispatch, stack_experts, fp8=fp8)
    swapped = swap_spec(spec, config, options)
    if config is not None and not _is_hybrid(spec):  # A stack logs its layers when it is built.
        report = report_on(swapped, config)
        if config.mtp_num_layers and not layers_of(swapped):
            reason = "with no decoder layer to copy, Megatron builds them from a spec of its own"
            report.leave("any multi-token prediction layers of this stage", reason)
        report.log()
    return swapped


def swap_spec(spec: Any, config: TransformerConfig | None, options: Options) -> Any:
    if not isinstance(spec, ModuleSpec | TransformerBlockSubmodules):
        raise TypeError(
            f"spec is a {type(spec).__name__}; pass a ModuleSpec or TransformerBlockSubmodules, "
            "such as get_gpt_decoder_block_spec returns"
        )
    is_hybrid = _is_hybrid(spec)
    if config is None and is_hybrid:
        return _swap_stack(spec, options)
    if not isinstance(config, TransformerConfig):
        raise TypeError(f"config is a {type(config).__name__}; pass the model's TransformerConfig")
    check_settings(config, options, is_hybrid)
    if is_hybrid:
        return _swap_stack(spec, options)
    # An upcycling job builds the dense model with the same code.
    if not (config.num_moe_experts or config.enable_mhc_connections or is_upcycling()):
        raise ValueError(
            "config has neither experts nor mHC, so there is nothing to swap; set num_moe_experts "
            "or enable_mhc_connections, or keep the stock spec"
        )
    if options.shifted:
        shifted_form.widen_pipeline_messages(config)
    return _swap_gpt(spec, config, options)


def _is_hybrid(spec: Any) -> bool:
    return isinstance(getattr(spec, "submodules", None), HybridStackSubmodules)


def layers_of(spec: Any) -> list[ModuleSpec]:
    if isinstance(spec, TransformerBlockSubmodules):
        return spec.layer_specs
    return layers_of(spec.submodules) if get_module(spec) is TransformerBlock else [spec]


def report_on(spec: Any, config: TransformerConfig) -> Report:
    """What a swapped spec for GPTModel will build. A single layer spec stands for every layer."""
    report = Report("tileweave_megatron")
    for index, layer in enumerate(layers_of(spec)):
        if layer.module in _OUR_LAYERS:
            report.swapped["mHC layer specs"] += 1
        builder, _ = parts_of(layer.submodules.mlp)
        kind = getattr(builder, "__self__", builder)  # Dense MLPs are built by a class method.
        is_dense = isinstance(kind, type) and issubclass(kind, MLP | IdentityOp)
        if kind is moe_layer:
            report.swapped["MoE layer specs"] += 1
        elif config.num_moe_experts and not is_dense:
            name = getattr(kind, "__name__", type(kind).__name__)
            report.leave(f"layer spec {index}", f"its mlp is built by {name}, not by MoELayer")
    return report


def _swap_gpt(
    spec: Any, config: TransformerConfig, options: Options, count: int | None = None
) -> Any:
    """`count` is how many layers the pipeline stage has, where a block spec says so."""
    if isinstance(spec, TransformerBlockSubmodules):
        layers = spec.layer_specs
        return replace(
            spec, layer_specs=[_swap_gpt(layer, config, options, len(layers)) for layer in layers]
        )
    if get_module(spec) is TransformerBlock:
        return replace(spec, submodules=_swap_gpt(spec.submodules, config, options))
    spec = _swap_moe(spec, options)
    return _swap_mhc(spec, config, options, count) if config.enable_mhc_connections else spec


def _swap_stack(spec: ModuleSpec, options: Options) -> ModuleSpec:
    _require(get_module(spec), (HybridStack, TileweaveHybridStack), "stack")
    return replace(
        spec,
        module=TileweaveHybridStack,
        params=spec.params | {"options": options},
        submodules=_swap_stack_moe(spec.submodules, options),
    )


def _swap_stack_moe(stack: HybridStackSubmodules | None, options: Options) -> Any:
    return stack and replace(
        stack,
        moe_layer=stack.moe_layer and _swap_moe(stack.moe_layer, options),
        mtp_stack_submodules=_swap_stack_moe(stack.mtp_stack_submodules, options),
    )


def _swap_moe(layer: ModuleSpec, options: Options) -> ModuleSpec:
    if not isinstance(layer.submodules, TransformerLayerSubmodules):
        raise TypeError(
            f"spec builds {get_module(layer).__name__}; pass a layer, block or stack spec"
        )
    kind, keywords = parts_of(layer.submodules.mlp)
    if kind is not moe_layer and not (isinstance(kind, type) and issubclass(kind, MoELayer)):
        return layer
    _require(kind, (MoELayer, moe_layer), "MoE layer")
    _require(parts_of(keywords["submodules"].experts)[0], tuple(SUBCLASSES), "experts")
    mlp = partial(moe_layer, **keywords | {"options": options})
    return replace(layer, submodules=replace(layer.submodules, mlp=mlp))


def _swap_mhc(
    layer: ModuleSpec, config: TransformerConfig, options: Options, count: int | None
) -> ModuleSpec:
    """Megatron's usual specs leave the mHC slots empty whatever the config says, so fill them."""
    _require(get_module(layer), _STOCK_LAYERS + _OUR_LAYERS, "layer")
    if IdentityOp in (layer.submodules.self_attention, layer.submodules.mlp):
        raise ValueError(
            "the spec has an mHC layer without attention or without an MLP; build such a model "
            "with HybridModel, or keep the stock spec"
        )
    slots = ("self_attention_hyper_connection", "mlp_hyper_connection")
    for slot in slots:
        kind, _ = parts_of(getattr(layer.submodules, slot))
        _require(kind, (HyperConnectionModule, IdentityOp), slot)
    filled = replace(layer.submodules, **dict.fromkeys(slots, HyperConnectionModule))
    if why_megatrons_mhc(config):
        return replace(layer, module=HyperConnectionTransformerLayer, submodules=filled)
    params = layer.params | {"options": options, "num_layers_in_stage": count}
    kind = OverlapLayer if config.overlap_moe_expert_parallel_comm else TileweaveLayer
    return replace(layer, module=kind, params=params, submodules=filled)


def _require(kind: Any, known: tuple[Any, ...], role: str) -> None:
    if kind not in known:
        raise ValueError(
            f"the spec's {role} is {getattr(kind, '__name__', kind)}, whose own behaviour would be "
            f"lost in the swap; use Megatron's {known[0].__name__}, or keep the stock spec"
        )
