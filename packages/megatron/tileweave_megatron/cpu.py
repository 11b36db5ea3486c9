"""Lets Megatron-Core train on a CPU over gloo, by standing in for the CUDA calls it makes.

Nothing else in Tileweave imports this module, and importing it changes nothing. Call `enable`
before initialising Megatron's model-parallel state. `dsv4_stack_spec` has what DeepSeek-V4's
layers need of Transformer Engine.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.experimental_attention_variant import (
    csa,
    deepseek_v4_hybrid_attention,
)
from megatron.core.transformer.experimental_attention_variant.deepseek_v4_hybrid_attention_module_specs import (  # noqa: E501
    get_dsv4_hybrid_module_spec_for_backend,
)
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

__all__ = ["disable", "dsv4_stack_spec", "enable"]

_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros")

_installed: list[ExitStack] = []


def enable(*, force: bool = False) -> None:
    """Redirects this process's CUDA calls to the CPU.

    Where there is a GPU it does nothing, unless `force` asks for the CPU all the same.
    """
    if _installed or (torch.cuda.is_available() and not force):
        return
    stack = ExitStack()
    for owner, stand_ins in _stand_ins():
        for name, stand_in in stand_ins.items():
            stack.enter_context(_replaced(owner, name, stand_in))
    # Megatron compiles many small functions, which would take a minute on a CPU and gain little.
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    logger = logging.getLogger(megatron_random.__name__)
    logger.addFilter(_is_not_about_the_shared_generator)
    stack.callback(logger.removeFilter, _is_not_about_the_shared_generator)
    _installed.append(stack)


def disable() -> None:
    """Undoes `enable`."""
    if _installed:
        _installed.pop().close()


def dsv4_stack_spec(config: TransformerConfig) -> ModuleSpec:
    """The stock stack for DeepSeek-V4's `HybridModel`, on torch's linear layers and norms.

    It has the layers W, C, H and E and the prediction layers, and needs `enable`.
    """
    backend = _Backend()
    norm = backend.layer_norm(rms_norm=True)

    def layer(**parts: Any) -> ModuleSpec:
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**parts))

    attention = layer(
        input_layernorm=norm,
        self_attention=get_dsv4_hybrid_module_spec_for_backend(config, backend),
        self_attn_bda=get_bias_dropout_add,
    )
    experts = get_moe_module_spec_for_backend(backend, config.num_moe_experts)
    parts = dict.fromkeys(("enorm", "hnorm", "layer_norm"), norm)
    parts |= dict.fromkeys(("eh_proj", "e_proj", "h_proj"), _Linear)
    prediction = ModuleSpec(
        mtp.MultiTokenPredictionLayer, submodules=mtp.MultiTokenPredictionLayerSubmodules(**parts)
    )
    layers = HybridStackSubmodules(
        csa_layer=attention,
        csa_qk_layernorm_layer=attention,
        moe_layer=layer(pre_mlp_layernorm=norm, mlp=experts, mlp_bda=get_bias_dropout_add),
        mtp_block_spec=mtp.MultiTokenPredictionBlockSubmodules([prediction]),
        final_norm=norm,
    )
    return ModuleSpec(HybridStack, submodules=layers)


class _Linear(ColumnParallelLinear):
    """For `TELinear`. V4's attention has no tensor parallelism, so a shard is the whole matrix."""

    def __init__(self, *args: Any, parallel_mode: str | None = None, **keywords: Any) -> None:
        super().__init__(*args, **keywords)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A prediction layer's streams have a fourth axis, which Megatron's own layer refuses."""
        y, bias = super().forward(x.reshape(-1, 1, x.shape[-1]))
        return y.view(*x.shape[:-1], y.shape[-1]), bias


class _Backend(LocalSpecProvider):
    def linear(self) -> type:
        return _Linear


@contextmanager
def _replaced(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    original, is_inherited = getattr(owner, name), name not in vars(owner)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def _stand_ins() -> list[tuple[Any, dict[str, Any]]]:
    stream = _Stream()
    cuda = {
        "is_available": lambda: False,
        "current_device": _current_device,
        "Stream": _Stream,
        "Event": _Stream,
        "current_stream": lambda device=None: stream,
        "stream": lambda stream: nullcontext(),
        "synchronize": lambda device=None: None,
        "is_current_stream_capturing": lambda: False,
        # Megatron keeps one random stream for each kind of parallelism by swapping the device's.
        "manual_seed": torch.default_generator.manual_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    random = {
        "_get_cuda_rng_state": lambda *_, **__: torch.get_rng_state(),
        "_set_cuda_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
    }
    tensor = {
        "cuda": lambda self, *_, **__: self,
        "record_stream": lambda self, stream: None,
        "type": _with_cuda_names(torch.Tensor.type),
    }
    collectives = {
        "all_gather": _with_uneven_sizes(dist.all_gather),
        "all_to_all_single": _with_list_splits(dist.all_to_all_single),
    }
    buffers = {
        name: _skipped_when_alone(getattr(param_and_grad_buffer, name))
        for name in ("dist_all_gather_func", "dist_reduce_scatter_func")
    }
    return [
        (param_and_grad_buffer, buffers),
        (torch.cuda, cuda),
        (megatron_random, random),
        (parallel_state, {"create_group": _with_one_poller(parallel_state.create_group)}),
        (torch, {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES}),
        (torch.Tensor, tensor),
        (dist, collectives),
        (deepseek_v4_hybrid_attention, {"TELinear": _Linear}),
        # The indexer rotates its queries and keys alike, which changes no score.
        (csa, {"rotate_activation": lambda x: x}),
        (mtp, {"is_inference_column_parallel_linear": lambda module: False}),
    ]


def _current_device() -> str | int:
    """Megatron passes this as a device, except in the few places that want its index."""
    caller = sys._getframe(1).f_code.co_qualname
    return 0 if caller.endswith(("_get_cached_emb", "DSv4HybridAttention.__init__")) else "cpu"


class _Stream:
    """A stream or an event. A CPU has finished each call when it returns, so none waits."""

    device = torch.device("cpu")

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> "_Stream":
        return self

    record = synchronize = wait = wait_event = wait_stream = record_event


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(factory)
    def create(*args: Any, **keywords: Any) -> torch.Tensor:
        if str(keywords.get("device")).startswith("cuda"):
            keywords["device"] = "cpu"
        keywords.pop("pin_memory", None)
        return factory(*args, **keywords)

    return create


def _with_cuda_names(tensor_type: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's optimizers recognise a parameter's dtype by a name like torch.cuda.HalfTensor."""

    def name_or_cast(self: torch.Tensor, *args: Any, **keywords: Any) -> Any:
        result = tensor_type(self, *args, **keywords)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(result, str) and caller.startswith("megatron.core.optimizer"):
            return result.replace("torch.", "torch.cuda.")
        return result

    return name_or_cast


def _with_one_poller(create_group: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron makes some thirty groups, and gloo would poll each from a thread of its own."""

    class SharingGroup(dist.ProcessGroupGloo):
        def __init__(
            self, store: dist.Store, rank: int, size: int, timeout: timedelta, **newer: Any
        ) -> None:
            world: Any = dist.group.WORLD
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices = world._get_backend(torch.device("cpu")).options._devices
            options._timeout = timeout
            for name, value in newer.items():  # Later releases of torch pass more options.
                setattr(options, name, value)
            super().__init__(store, rank, size, options)

    def create(*args: Any, **keywords: Any) -> Any:
        with _replaced(dist.distributed_c10d, "ProcessGroupGloo", SharingGroup):
            return create_group(*args, **keywords)

    return create


def _skipped_when_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Experts often have one copy. Gloo would still copy their whole buffer out and back."""

    def run(output: torch.Tensor, source: torch.Tensor, *, group: Any, **keywords: Any) -> Any:
        if group.size() == 1 and output.data_ptr() == source.data_ptr():
            return None
        return collective(output, source, group=group, **keywords)

    return run


def _with_uneven_sizes(all_gather: Callable[..., Any]) -> Callable[..., Any]:
    """NCCL gathers tensors of different sizes, which expert tensor parallelism uses."""

    def gather(
        tensor_list: list[torch.Tensor],
        tensor: torch.Tensor,
        group: dist.ProcessGroup | None = None,
        async_op: bool = False,
    ) -> Any:
        if async_op or all(part.shape == tensor.shape for part in tensor_list):
            return all_gather(tensor_list, tensor, group, async_op)
        tensor_list[dist.get_rank(group)].copy_(tensor)
        for rank, part in enumerate(tensor_list):
            dist.broadcast(part, group=group, group_src=rank)
        return None

    return gather


def _with_list_splits(all_to_all: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron turns split sizes into arrays only while moving them off a GPU."""

    def exchange(*args: Any, **keywords: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if isinstance(keywords.get(name), torch.Tensor):
                keywords[name] = keywords[name].tolist()
        return all_to_all(*args, **keywords)

    return exchange


def _is_not_about_the_shared_generator(record: logging.LogRecord) -> bool:
    return "CPU RNG state changed" not in record.getMessage()
