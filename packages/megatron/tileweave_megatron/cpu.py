"""Lets Megatron-Core train on a CPU over gloo, by standing in for the CUDA calls it makes.

Nothing else in Tileweave imports this module, and importing it changes nothing. Call `enable`
before initialising Megatron's model-parallel state.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.tensor_parallel import random as megatron_random

from tileweave_megatron import dsv4
from tileweave_megatron.patching import replaced

__all__ = ["disable", "enable"]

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
            stack.enter_context(replaced(owner, name, stand_in))
    stack.enter_context(dsv4.stand_ins())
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
        with replaced(dist.distributed_c10d, "ProcessGroupGloo", SharingGroup):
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
