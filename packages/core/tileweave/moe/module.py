"""`MegaMoe`: `mega_moe` with this rank's experts as parameters."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tileweave.backends import check_backend
from tileweave.moe.autograd import bind
from tileweave.moe.checks import Call, checked_options
from tileweave.moe.functional import Lora, make_call, run_call
from tileweave.moe.signature import Signature
from tileweave.tensors import ACTIVATION_DTYPES, check_counts
from tileweave.transports.agreement import Label
from tileweave.transports.options import check_group_options
from tileweave_plan.moe import Activation

_num_built: WeakKeyDictionary[dist.ProcessGroup, list[int]] = WeakKeyDictionary()


class MegaMoe(nn.Module):
    """Routed experts, split evenly over `ep_group`. The keywords are `mega_moe`'s, but those of the
    biases say whether the module has them."""

    activation: Activation | str = "swiglu"
    fp8: str | None = None
    _number: tuple[int, list[int]] | None = None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        layout: str = "EOI",
        swiglu_limit: float | None = None,
        activation: Activation | str = "swiglu",
        gate_up_bias: bool = False,
        down_bias: bool = False,
        fp8: str | None = None,
        ep_group: dist.ProcessGroup | None = None,
        backend: str = "auto",
        transport: str = "auto",
        launch: str = "auto",
        capacity: int | None = None,
        timeout: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.layout, self.swiglu_limit, self.activation = layout, swiglu_limit, activation
        self.backend, self.transport, self.launch, self.fp8 = backend, transport, launch, fp8
        arity = checked_options(*self._keywords()).activation.arity
        check_group_options(ep_group, transport, capacity, timeout)
        if backend != "auto":
            check_backend(backend, fp8)
        if dtype is not None and dtype not in ACTIVATION_DTYPES:
            raise TypeError(f"dtype={dtype!r} has no kernels; use bfloat16, float16 or float32")
        check_counts(
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            num_experts=num_experts,
            top_k=top_k,
        )
        for name, value in (("gate_up_bias", gate_up_bias), ("down_bias", down_bias)):
            if not isinstance(value, bool):
                raise TypeError(f"{name}={value!r} must be True or False")
        ep_size, ep_rank = (1, 0) if ep_group is None else (ep_group.size(), ep_group.rank())
        if num_experts % ep_size:
            raise ValueError(
                f"num_experts={num_experts} is not divisible by the {ep_size} ranks of ep_group; "
                "choose an expert-parallel size that divides it"
            )
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_experts, self.top_k = num_experts, top_k
        self.num_local_experts = num_experts // ep_size
        self.first_expert = ep_rank * self.num_local_experts
        self.ep_group, self.capacity, self.timeout = ep_group, capacity, timeout
        if ep_group is not None:
            num_built = _num_built.setdefault(ep_group, [0])
            self._number = (num_built[0], num_built)
            num_built[0] += 1

        def stacked(*shape: int) -> nn.Parameter:
            shape = (self.num_local_experts, *(shape if layout == "EOI" else shape[::-1]))
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.gate_up_weight = stacked(arity * intermediate_size, hidden_size)
        self.down_weight = stacked(hidden_size, intermediate_size)
        self.gate_up_bias = stacked(arity * intermediate_size) if gate_up_bias else None
        self.down_bias = stacked(hidden_size) if down_bias else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws as `nn.Linear` does. An expert's values depend on the seed and its global id, so
        ranks that share a seed get different experts, and the same ones at any ep size."""
        device = self.down_weight.device
        if device.type == "meta":
            return
        seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator(device)
        for expert in range(self.num_local_experts):
            generator.manual_seed(seed + self.first_expert + expert)
            fan_ins = (self.hidden_size, self.intermediate_size) * 2
            for weight, fan_in in zip(self._stacks(), fan_ins, strict=True):
                if weight is not None:
                    weight[expert].uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=generator)

    def _stacks(self) -> tuple[Any, ...]:
        """A module that an earlier release pickled has no entries for biases."""
        biases = (getattr(self, name, None) for name in ("gate_up_bias", "down_bias"))
        return self.gate_up_weight, self.down_weight, *biases

    def _keywords(self) -> tuple[Any, ...]:
        kind = (self.layout, self.activation, self.swiglu_limit)
        return *kind, self.backend, self.launch, self.fp8, "routed"

    def forward(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        lora: Sequence[Lora | None] | None = None,
    ) -> Tensor:
        stacks = self._stacks()

        def bound(may_trace: bool) -> tuple[Call, Signature | None]:
            if isinstance(topk_ids, Tensor) and topk_ids.shape[-1:] != (self.top_k,):
                raise ValueError(
                    f"topk_ids has shape {tuple(topk_ids.shape)}; its last axis must be "
                    f"top_k={self.top_k}, with -1 in the slots that have no route"
                )
            call = make_call(x, topk_ids, topk_weights, (*stacks, lora), None, self._keywords())
            return bind(call, may_trace)

        group = (self.ep_group, self.transport, self.capacity, self.timeout)
        return run_call(bound, group, self._label(), x, stacks[1])

    def _label(self) -> Label | None:
        """Ranks that have built as many modules for a group have numbered them alike."""
        if self._number is None:
            return None
        number, num_built = self._number
        return Label(f"one of {num_built[0]} modules", f"MegaMoe number {number}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy shares the process group, which cannot itself be copied."""
        clone = memo[id(self)] = object.__new__(type(self))
        memo[id(self.ep_group)] = self.ep_group
        clone.__setstate__(deepcopy(vars(self), memo))
        return clone

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}, "
            f"num_experts={self.num_experts}, top_k={self.top_k}, layout={self.layout!r}"
        )
