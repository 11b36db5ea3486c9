"""PEFT's wrapper of a weight, which hands its factors to MegaMoe in place of merging them.

It is imported only once PEFT has made such a wrapper.
"""

from typing import Any

import torch
from peft.tuners.lora import layer as stock
from torch import nn
from torch.distributed.tensor import DTensor

from tileweave import Lora, Packed
from tileweave_adapters.modules import forward_of
from tileweave_adapters.report import warn_once
from tileweave_transformers import experts, llama4, offload

MERGED = "PEFT merges that LoRA into a copy of its weight in each step"


class ParamWrapper(stock.ParamWrapper):
    """The factors travel as a keyword, so threads share nothing and `torch.compile` sees them."""

    def forward(self, x: torch.Tensor, *inputs: Any, **keywords: Any) -> torch.Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        if self.disable_adapters or self.merged or "adapter_names" in keywords or not names:
            return super().forward(x, *inputs, **keywords)
        if reason := why_merged(self):
            if isinstance(self.get_param(), Packed):
                raise ValueError(f"{reason}, and only the kernels can add a LoRA to packed experts")
            warn_once(reason, MERGED)
            return super().forward(x, *inputs, **keywords)
        keywords[self.parameter_name] = self._factors(
            names, experts.is_transposed(self.get_base_layer())
        )
        return self.base_layer(x, *inputs, **keywords)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """A packed stack is expanded first, as rounding to its codes would lose the update."""
        packed, base = self.get_param(), self.get_base_layer()
        if not isinstance(packed, Packed):
            return super().merge(safe_merge, adapter_names)
        warn_once("a LoRA is merged into packed experts", "they are expanded")
        setattr(base, self.parameter_name, nn.Parameter(packed.dequantize(), requires_grad=False))
        vars(self)["_packed"] = packed
        try:
            super().merge(safe_merge, adapter_names)
        finally:
            if not self.merged:
                self._restore_packed()

    def unmerge(self) -> None:
        if "_packed" not in vars(self):
            return super().unmerge()
        self._restore_packed()
        self.merged_adapters.clear()

    def _restore_packed(self) -> None:
        like = self.get_param()
        packed = vars(self).pop("_packed").to(like.device, like.dtype)
        frozen = nn.Parameter(packed, requires_grad=False)
        setattr(self.get_base_layer(), self.parameter_name, frozen)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """The factors of offloaded experts stay beside them."""
        if offload.is_offloaded(self.get_base_layer()):
            return offload.apply_on_host(self, fn, recurse)
        return super()._apply(fn, recurse)

    def _factors(self, names: list[str], transposed: bool) -> Lora:
        """Several adapters are one of their summed rank."""
        first, *others = loras = [
            Lora(left.mT, right.mT, scale) if transposed else Lora(right, left, scale)
            for left, right, scale in map(self.get_delta_factors, names)
        ]
        if others:
            a, b = [each.a for each in loras], [each.scale * each.b for each in loras]
            first = Lora(torch.cat(a, 1), torch.cat(b, 2))
        # One of PEFT's factors has the experts on its last axis, where no tile could read it fast.
        return Lora(first.a.contiguous(), first.b.contiguous(), first.scale)


def why_merged(wrapper: Any) -> str | None:
    base, name = wrapper.get_base_layer(), wrapper.parameter_name
    if name not in experts.weight_names(base):
        return f"{name} is not one of the experts' two weights"
    if isinstance(wrapper.get_param(), DTensor):
        return f"{name} is sharded"
    if experts.is_experts(base):
        if (chosen := base.config._experts_implementation) != experts.NAME:
            return f"{name} belongs to experts that are set to {chosen!r}"
        is_ours = experts.calls_interface(base)
    else:
        is_ours = forward_of(base) is llama4.Llama4TextExperts.forward
    return experts.why_stock(base) if is_ours else f"{name}'s experts have a forward of their own"
