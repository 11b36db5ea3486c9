"""A pass's signature, which is checked and bound once, and its run over checked tensors.

A forward is given the nine inputs. A backward is also given the five results' gradients, with None
for zero, and then the forward's new_residual, pre_mix and statistics.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from operator import attrgetter, call, itemgetter
from typing import Any

import torch
from torch import Tensor

from tileweave.backends import select_backend
from tileweave.mhc.checks import Settings, check_inputs, check_results
from tileweave.tensors import MOST_ROWS, Guard, make_readable
from tileweave_kernels.common.mhc import MhcExecutable, MhcInputs, MhcOutputs, MhcSignature
from tileweave_kernels.common.signatures import remember, signatures_for
from tileweave_plan import Direction, token_bucket
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.mhc.graph import MhcSpec

_INPUTS, _PARAMETERS = MhcInputs._fields, MhcInputs._fields[5:]
_KEPT = ("new_residual", "pre_mix", "statistics")
_GIVEN = (*_INPUTS, *(f"grad_{name}" for name in MhcOutputs._fields), *_KEPT)
_WRITTEN = {
    "forward": (*MhcOutputs._fields, "statistics"),
    "backward": tuple(f"grad_{name}" for name in _INPUTS),
}
_shape_of = attrgetter("shape")


def run(given: Sequence[Any], settings: Settings) -> list[Tensor | None]:
    """A forward's five results and statistics, or a backward's nine gradients. None for those that
    the form does not have."""
    known = signatures_for((settings, *map(type, given)))
    for signature in known:
        if (results := signature(given)) is not None:
            return results
    inputs = MhcInputs(*given[: len(_INPUTS)])
    check_inputs(inputs, closes=inputs.phi is None)
    check_results(inputs, dict(zip(_GIVEN[len(inputs) :], given[len(inputs) :], strict=False)))
    results = remember(known, _Signature(given, settings))(given)
    assert results is not None
    return results


def forward_layouts(inputs: Sequence[Any], round_mixes: bool) -> dict[str, Any]:
    """Of what a forward writes: the shape after the leading axes, and the dtype."""
    output, residual, pre_mix, _, _, phi, *_ = inputs
    (n, hidden_size), dtype = residual.shape[-2:], residual.dtype
    layouts: dict[str, Any] = {}
    if output is not None:
        layouts["new_residual"] = (n, hidden_size), dtype
    if phi is not None or pre_mix is not None:
        layouts["block_input"] = (hidden_size,), dtype
    if phi is not None:
        mixes = {"pre_mix": (n,), "post_mix": (n,), "residual_mix": (n, n)}
        layouts |= {name: (s, dtype if round_mixes else torch.float32) for name, s in mixes.items()}
        layouts["statistics"] = (n * (n + 2) + 2,), torch.float32
    return layouts


class _Signature:
    """It holds an executable for each token bucket, and none of a caller's tensors."""

    def __init__(self, given: Sequence[Any], settings: Settings) -> None:
        named = {name: t for name, t in zip(_GIVEN, given, strict=False) if t is not None}
        residual, self._options = named["residual"], settings.options
        self._direction: Direction = "forward" if len(given) == len(_INPUTS) else "backward"
        self._device, self._axes, self._names = residual.device, residual.dim() - 2, [*named]
        indices = [*map(_GIVEN.index, named)]
        self._present = itemgetter(*indices) if len(indices) > 1 else itemgetter(slice(1, 2))
        axes = {name: 0 if name in _PARAMETERS else self._axes for name in named}
        self._guard = Guard([*named.values()], [*axes.values()])
        self._shapes = [(bool(axes[name]), t.shape[axes[name] :]) for name, t in named.items()]
        self._spec = MhcSpec(
            token_bucket(1),
            hidden_size=residual.shape[-1],
            num_streams=residual.shape[-2],
            shifted="previous_pre_mix" in named,
            norm="norm_weight" in named,
            opens="previous_output" not in named,
            closes="phi" not in named,
            dtype=str(residual.dtype).removeprefix("torch."),
            token_tile=settings.token_tile,
        )
        self._kernels = select_backend(settings.backend, self._device, self._spec).mhc
        self._launch = settings.launch
        self._kernels.check_launch(self._spec, self._device, self._launch)
        self._fresh: dict[str, Any] = {}
        self._zeros: dict[str, Any] = {}
        self._graded = [name for name in _INPUTS if name in named and self._direction == "backward"]
        self._grads = [f"grad_{name}" for name in self._graded]
        if self._direction == "forward":
            self._fresh = forward_layouts(given, settings.options.round_mixes)
        elif self._spec.has_block_input and "grad_block_input" not in named:
            self._zeros = {"grad_block_input": (residual.shape[-1:], residual.dtype)}
        self._dtypes = {name: tensor.dtype for name, tensor in named.items()}
        self._dtypes |= {f"grad_{name}": named[name].dtype for name in self._graded}
        self._dtypes |= {name: dtype for name, (_, dtype) in (self._fresh | self._zeros).items()}
        streams = "residual" if self._spec.opens else "new_residual"
        pre = "previous_pre_mix" if self._spec.shifted else "pre_mix"
        pairs = (("streams", streams), ("pre", pre))
        self._aliases = [(alias, name) for alias, name in pairs if name in self._dtypes]
        self._dtypes |= {alias: self._dtypes[name] for alias, name in self._aliases}
        self._allocated = [*self._fresh, *self._zeros]
        self._sized = lru_cache(PLANS_KEPT)(self._size)
        self._executable = lru_cache(None)(self._bind)

    def __call__(self, given: Sequence[Any]) -> list[Tensor | None] | None:
        """None if `given` has another signature."""
        present = self._present(given)
        if not self._guard.matches(present):
            return None
        shapes, allocators, num_tokens, bucket = self._sized(given[1].shape[: self._axes])
        if shapes != [*map(_shape_of, present)]:
            return None
        tensors = dict(zip(self._names, present, strict=True))
        if not self._guard.is_ready(present):
            make_readable(tensors, {})
        allocate: Any = torch.empty_like if num_tokens else torch.zeros_like
        tensors.update(zip(self._allocated, map(call, allocators), strict=True))
        tensors.update(zip(self._grads, map(allocate, map(tensors.get, self._graded)), strict=True))
        for alias, name in self._aliases:
            tensors[alias] = tensors[name]
        if num_tokens:
            self._executable(bucket)(tensors, num_tokens)
        return [*map(tensors.get, _WRITTEN[self._direction])]

    def _size(self, leading: torch.Size) -> tuple[Any, list[Callable[[], Tensor]], int, int]:
        if (num_tokens := prod(leading)) > MOST_ROWS:
            return None, [], 0, 0
        allocators: list[Callable[[], Tensor]] = [
            partial(allocate, *leading, *shape, dtype=dtype, device=self._device)
            for allocate, layouts in ((torch.empty, self._fresh), (torch.zeros, self._zeros))
            for shape, dtype in layouts.values()
        ]
        shapes = [leading + shape if by_token else shape for by_token, shape in self._shapes]
        return shapes, allocators, num_tokens, token_bucket(num_tokens)

    def _bind(self, bucket: int) -> MhcExecutable:
        spec = replace(self._spec, num_tokens=bucket)
        fields = (self._options, self._direction, self._device, self._dtypes, self._launch)
        return self._kernels.bind(MhcSignature(spec, *fields))
