"""Turns the quantised experts that transformers and bitsandbytes build into packed parameters.

The codes are shared, not copied. Everything is worked out before the model is changed.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.integrations.mxfp4 import Mxfp4ReverseDeserialize

from tileweave_adapters.modules import comes_from, why_hooked
from tileweave_transformers import experts, llama4
from tileweave_transformers.packed import formats, nf4


class Conversion:
    def __init__(self, model: Any) -> None:
        """Raises ValueError for a form that cannot be packed."""
        self._model = model
        self._steps: list[Callable[[], object]] = []
        self.replacements: dict[nn.Module, nn.Module] = {}
        """The experts that will take the place of each quantised module."""
        plain = cache(partial(_plain_twin, model))
        for name, module in model.named_modules():
            try:
                if type(module).__name__ == "FP8Experts":
                    self._replace(name, _from_fp8(module, _twin_of(plain(), name), model.dtype))
                elif type(module).__name__ == "Mxfp4GptOssMLP":
                    self._from_mxfp4(name, module, _twin_of(plain(), name))
                elif experts.is_experts(module) or llama4.is_experts(module):
                    self._from_bitsandbytes(module)
            except (ValueError, TypeError) as error:
                kind = type(module).__name__
                raise ValueError(f"{name} ({kind}) cannot run on MegaMoe: {error}") from error

    def commit(self) -> None:
        for step in self._steps:
            step()

    def _replace(self, name: str, new: nn.Module) -> None:
        for old in (replaced := self._model.get_submodule(name), *replaced.children()):
            if reason := why_hooked("it", old):
                raise ValueError(f"{reason}; call apply before adding hooks")
        new.training = replaced.training
        self.replacements[getattr(replaced, "experts", replaced)] = getattr(new, "experts", new)
        self._steps.append(partial(self._model.set_submodule, name, new))

    def _from_mxfp4(self, name: str, block: Any, plain: Any) -> None:
        """Its codes are swizzled for a GPU, so these are copied."""
        if type(block.experts).__name__ != "Mxfp4GptOssExperts":
            raise ValueError(f"its experts are a {type(block.experts).__name__}; call apply first")
        for weight in experts.weight_names(plain.experts):
            key = f"{name}.experts.{weight}_blocks"
            stored = Mxfp4ReverseDeserialize(None).convert({}, self._model, key)
            stack = formats.gpt_oss(dict(zip(("codes", "scales"), stored.values(), strict=True)))
            _set_frozen(plain.experts, weight, stack.to(self._model.dtype))
            setattr(plain.experts, f"{weight}_bias", getattr(block.experts, f"{weight}_bias"))
        plain.router = block.router
        self._replace(name, plain)
        self._steps.append(self._forget_mxfp4)

    def _forget_mxfp4(self) -> None:
        """Only the experts were quantised."""
        vars(self._model.config).pop("quantization_config", None)
        vars(self._model).pop("quantization_method", None)
        self._model._weight_conversions = None

    def _from_bitsandbytes(self, module: Any) -> None:
        for weight in experts.weight_names(module):
            if parametrize.is_parametrized(module, weight):
                steps = module.parametrizations[weight]
                if [type(step).__name__ for step in steps] == ["Bnb4bitParametrization"]:
                    state = steps[0].quant_state
                    stack = nf4.from_bitsandbytes(steps.original, state.as_dict(packed=True))
                    self._steps.append(partial(_unwrap, module, weight, stack.to(state.dtype)))


def _plain_twin(model: Any) -> Any:
    with torch.device("meta"):
        return type(model)(model.config)


def _twin_of(plain: nn.Module, name: str) -> Any:
    try:
        return plain.get_submodule(name)
    except AttributeError:
        raise ValueError("it is inside a wrapper; call apply before adding an adapter") from None


def _from_fp8(module: Any, plain: Any, dtype: torch.dtype) -> nn.Module:
    if not experts.is_experts(plain) or experts.is_transposed(plain):
        raise ValueError(f"they stand for a {type(plain).__name__}")
    for weight in experts.weight_names(module):
        codes, scales = getattr(module, weight), getattr(module, f"{weight}_scale_inv")
        parts = {"codes": codes.detach(), "scales": scales.detach()}
        _set_frozen(plain, weight, formats.fp8(module.block_size, parts).to(dtype))
    if left := [name for name, weight in plain.named_parameters() if weight.is_meta]:
        raise ValueError(f"they have no values for {left[0]}")
    return plain


def _set_frozen(module: nn.Module, name: str, stack: Tensor) -> None:
    setattr(module, name, nn.Parameter(stack, requires_grad=False))


def _unwrap(module: Any, name: str, stack: Tensor) -> None:
    parametrize.remove_parametrizations(module, name, leave_parametrized=False)
    _set_frozen(module, name, stack)
    if not parametrize.is_parametrized(module):
        for hooks in (module._forward_pre_hooks, module._forward_hooks, module._state_dict_hooks):
            for key, hook in [*hooks.items()]:
                if comes_from(getattr(hook, "func", hook), "bitsandbytes."):
                    del hooks[key]
