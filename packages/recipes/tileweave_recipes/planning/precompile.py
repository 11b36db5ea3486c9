"""Makes, on meta tensors, every Triton launch that a job's ranks will make."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileweave.mhc.precompile import precompile_mhc
from tileweave.moe.self_test import SPEC
from tileweave_kernels.common.link import Place
from tileweave_kernels.common.moe import STACKS, Tensors
from tileweave_kernels.common.step import random_step
from tileweave_kernels.triton.moe.launch import TritonMoe
from tileweave_kernels.triton.moe.precompile import rehearse
from tileweave_kernels.triton.tile_table import tiling_for
from tileweave_plan import token_bucket
from tileweave_plan.moe import Activation, MoeSpec
from tileweave_plan.moe.graph import layouts
from tileweave_recipes.config import Config
from tileweave_recipes.trainers import KernelUse, load_framework


def rehearsals(config: Config, arch: int) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each part's name, and what to call inside `compile_only(arch)`."""
    model, layout, train = config.model, config.layout, config.train
    use = load_framework(config.framework.name).kernel_use(config)
    num_tokens = token_bucket(train.micro_batch_size * train.seq_length)
    if model.num_dense_layers < model.num_layers:
        sizes = (model.hidden_size, model.expert_size // layout.tp, model.num_experts // layout.ep)
        activation = Activation(limit=model.swiglu_limit)
        spec = MoeSpec(num_tokens, *sizes, model.top_k, train.dtype, activation, use.lora, use.lora)
        moe = _Moe(config, use, replace(spec, fp8=config.kernels.fp8), arch)
        transport = config.kernels.transport
        moves_rows = layout.ep > 1 and not use.sorted_rows
        if not moves_rows:
            yield "MoE", moe.on_sorted_rows if use.sorted_rows else moe.on_one_rank
        # Whether "auto" can push is known only once the ranks have met.
        if moves_rows and transport != "collective":
            yield f"MoE, {'pull' if transport == 'pull' else 'push'}", moe.one_sided
        if moves_rows and transport == "auto":
            yield "MoE, push's self-test", moe.self_test
        if moves_rows and transport in ("auto", "collective"):
            yield "MoE, collective", moe.collective
    if model.mhc != "none":
        chain = partial(
            precompile_mhc,
            num_tokens,
            model.hidden_size,
            model.num_streams,
            dtype=getattr(torch, train.dtype),
            shifted=model.mhc == "shifted",
            norm_eps=model.norm_eps,
            num_iters=model.sinkhorn_iters,
        )
        yield f"mHC, {model.mhc}", partial(chain, **use.mhc_keywords)


class _Moe:
    def __init__(self, config: Config, use: KernelUse, spec: MoeSpec, arch: int) -> None:
        self.config, self.use, self.spec, self.arch = config, use, spec, arch
        self.dtype = getattr(torch, spec.dtype)

    def on_one_rank(self) -> None:
        self._rehearse(self.spec)

    def on_sorted_rows(self) -> None:
        spec, rows = self.spec, "reversed" if self.spec.num_experts > 1 else "sorted"
        for num_rows in (1, self.config.layout.ep * spec.num_tokens * spec.top_k):
            self._rehearse(replace(spec, num_tokens=token_bucket(num_rows), top_k=1), rows=rows)

    def one_sided(self) -> None:
        config, pulls = self.config, self.config.kernels.transport == "pull"
        self._rehearse(self.spec, place=Place(0, config.layout.ep, 1, "pull" if pulls else "push"))

    def self_test(self) -> None:
        stacks = {n: t for n, t in random_step(SPEC, torch.device("meta")).items() if n in STACKS}
        place = Place(0, self.config.layout.ep, 1, "push")
        rehearse(SPEC, tiling_for(SPEC, self.arch), stacks, place=place)

    def collective(self) -> None:
        """A chunk's routes are tokens with one route. It may receive none, or every rank's.
        Several chunks add up their weight gradients as for `main_grads`."""
        spec, ep = self.spec, self.config.layout.ep
        for num_routes in (1, ep * spec.num_tokens * spec.top_k):
            owner = replace(spec, num_tokens=token_bucket(num_routes), top_k=1)
            for adds in (False, True):
                self._rehearse(owner, adds)
        rows = _empty(spec.top_k, spec.hidden_size, dtype=self.dtype)
        route_row = _empty(1, spec.top_k, dtype=torch.int64)
        for weights in (route_row.float(), None):
            TritonMoe().sum_routes(rows, route_row, weights, rows[:1])

    def _rehearse(self, spec: MoeSpec, adds: bool = False, **keywords: Any) -> None:
        adds = adds or self.use.main_grads
        rehearse(spec, tiling_for(spec, self.arch), self._stacks(adds), accumulate=adds, **keywords)

    def _stacks(self, adds: bool) -> Tensors:
        hidden, width, use = self.spec.hidden_size, self.spec.intermediate_size, self.use
        stack = partial(_empty, self.spec.num_experts, dtype=self.dtype)
        gate_up = [(width, hidden)] * 2 if use.experts == "paired" else [(2 * width, hidden)]
        tensors = [stack(*matrix) for matrix in (*gate_up, (hidden, width))]
        if use.experts == "interleaved" and self.spec.num_experts > 1:
            flat = stack(3 * width * hidden)
            tensors = [flat.as_strided(t.shape, (flat.stride(0), t.shape[2], 1)) for t in tensors]
        names = ("w1", "up", "w2") if use.experts == "paired" else ("w1", "w2")
        stacks = dict(zip(names, tensors, strict=True))
        factors = {
            name: stack(each.halves * each.height, each.width)
            for name, each in layouts(self.spec).items()
            if name.startswith("lora") and use.lora.rank
        }
        dtype, trained = torch.float32 if adds else self.dtype, factors or stacks
        for name, tensor in [*trained.items()]:
            strides = (tensor if use.sorted_rows else tensor.contiguous()).stride()
            stacks[f"d{name}"] = torch.empty_strided(
                tensor.shape, strides, dtype=dtype, device="meta"
            )
        return stacks | factors


def _empty(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
