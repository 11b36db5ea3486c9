"""Rewrites a stock spec into one that builds Tileweave's layers. The spec given is not changed."""

from dataclasses import replace
from typing import Any

from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer
from megatron.core.transformer.hyper_connection import HyperConnectionModule
from megatron.core.transformer.hyper_connection_transformer_layer import (
    HyperConnectionTransformerLayer,
)
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer
from megatron.core.transformer.spec_utils import get_module
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import MoETransformerLayer

from tileweave_megatron import shifted as shifted_form
from tileweave_megatron.dispatch import parts_of, swap_moe
from tileweave_megatron.hybrid import TileweaveHybridStack, TileweavePredictionLayer, prepare_stack
from tileweave_megatron.layer import TileweaveLayer
from tileweave_megatron.options import Options
from tileweave_megatron.overlap_layer import OverlapLayer
from tileweave_megatron.run_config import is_upcycling
from tileweave_megatron.settings import check_settings, why_megatrons_mhc
from tileweave_megatron.summary import log_swap

_STOCK_LAYERS = (TransformerLayer, MoETransformerLayer, HyperConnectionTransformerLayer)
_OUR_LAYERS = (TileweaveLayer, OverlapLayer)


def with_tileweave[Spec: (ModuleSpec, TransformerBlockSubmodules)](
    spec: Spec,
    config: TransformerConfig | None = None,
    *,
    experts: str = "auto",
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
        experts: Whose routed experts run: "tileweave", or "megatron" to swap mHC alone. "auto" is
            Megatron's if the config asks for a precision, layout or feature that ours lack.
        dispatch: Whose dispatcher moves the tokens: "tileweave" or "megatron". "auto" is
            Megatron's if it is `flex`, a setting needs it or the expert group spans hosts.
        backend, transport, capacity, timeout: As for `tileweave.mega_moe`.
        fp8: "blockwise" runs the routed experts alone in FP8. A config with fp8="e4m3" and
            fp8_recipe="blockwise" has no need of it.
        shifted: Use the shifted form of mHC, which is a different model from Megatron's.
        fuse_across_layers: False makes every mHC layer return a tensor, for code that reads it.
        stack_experts: False keeps Megatron's parameters under Tileweave's dispatch too.

    Raises:
        ValueError: For each setting that rules out what a keyword asks for, with what to change.
    """
    kernels, mhc = (backend, transport, capacity, timeout), (shifted, fuse_across_layers)
    options = Options(*kernels, *mhc, dispatch, stack_experts, experts, fp8=fp8)
    swapped = swap_spec(spec, config, options)
    if config is not None and not _is_hybrid(spec):
        is_bare = config.mtp_num_layers and not layers_of(swapped)
        reason = "on a stage with no decoder layer, Megatron builds them from a spec of its own"
        log_swap(layers_of(swapped), config, options, reason if is_bare else None)
    return swapped


def swap_spec(spec: Any, config: TransformerConfig | None, options: Options) -> Any:
    if not isinstance(spec, ModuleSpec | TransformerBlockSubmodules):
        raise TypeError(
            f"spec is a {type(spec).__name__}; pass a ModuleSpec or TransformerBlockSubmodules, "
            "such as get_gpt_decoder_block_spec returns"
        )
    if not (isinstance(config, TransformerConfig) or (config is None and _is_hybrid(spec))):
        raise TypeError(f"config is a {type(config).__name__}; pass the model's TransformerConfig")
    if _is_hybrid(spec) or config is None:
        return _swap_stack(spec, config, options)
    check_settings(config, options)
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
    spec = swap_moe(spec, config, options)
    return _swap_mhc(spec, config, options, count) if config.enable_mhc_connections else spec


def _swap_stack(spec: ModuleSpec, config: TransformerConfig | None, options: Options) -> ModuleSpec:
    """The stack and the prediction layers swap their parts when they are built, with the config."""

    def swap(part: ModuleSpec, stock: type, ours: type, role: str) -> ModuleSpec:
        _require(get_module(part), (stock, ours), role)
        return replace(part, module=ours, params=part.params | {"options": options})

    spec = swap(spec, HybridStack, TileweaveHybridStack, "stack")
    if config is not None:
        prepare_stack(spec.submodules, config, options)
    if (block := spec.submodules.mtp_block_spec) is None:
        return spec
    layers = block.submodules if isinstance(block, ModuleSpec) else block
    kinds = (MultiTokenPredictionLayer, TileweavePredictionLayer, "prediction layer")
    layers = replace(layers, layer_specs=[swap(each, *kinds) for each in layers.layer_specs])
    block = replace(block, submodules=layers) if isinstance(block, ModuleSpec) else layers
    return replace(spec, submodules=replace(spec.submodules, mtp_block_spec=block))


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
    if why_megatrons_mhc(config, options):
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
