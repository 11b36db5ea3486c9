"""The experts' weights as the kernels take them, and their gradients as Megatron's wrappers do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from megatron.core.transformer.cuda_graphs import is_graph_capturing
from torch import Tensor

from tileweave_adapters import stacking

_UNEVEN = "Megatron's layer-wise optimizer or its padded buckets have laid them out so."
_THIS_GRADIENT = "by Tileweave"
"""A true value of `grad_added_to_main_grad` that holds for no later gradient."""


class ExpertWeights(NamedTuple):
    weights: Sequence[Tensor]
    """Gate and up, then down; then their biases, if they have any."""
    main_grads: Sequence[Tensor] | None
    reverse: bool
    """Whether the last expert comes first."""

    def keywords(self) -> dict[str, Any]:
        names = ("gate_up_weight", "down_weight", "gate_up_bias", "down_bias")
        return dict(zip(names, self.weights, strict=False), main_grads=self.main_grads)


def stacked_parameters(*stacks: Any) -> ExpertWeights:
    if not (torch.is_grad_enabled() and all(map(_takes_main_grad, stacks))):
        return ExpertWeights(stacks, None, False)
    weights = [_AddedToMainGrad.apply(stack.detach(), stack) for stack in stacks]
    return ExpertWeights(weights, [stack.main_grad for stack in stacks], False)


@contextmanager
def stacked(*matrices: Sequence[Tensor], any_order: bool = False) -> Iterator[ExpertWeights]:
    """Of each expert's own parameters: last first, as DDP's buffers hold them, or in `any_order`.

    Autograd keeps no stack but makes it again for the backward, so a copy is not held between the
    passes, FSDP may move the parameters, and no weight is offloaded as if it were an activation.
    """
    reverse = not any_order or stacking.view(matrices[0]) is None
    lists = [parameters[:: -1 if reverse else 1] for parameters in matrices]
    for parameters in lists:
        if all(map(_lies_alone, parameters)):
            with torch.inference_mode(False):
                stacking.pack(parameters)
    main_grads = _main_grads(lists)
    if main_grads is None:
        weights = [stacking.stack(parameters, _UNEVEN) for parameters in lists]
    else:
        weights = [_AddedToMainGrad.apply(_data(each), *each) for each in lists]
    sources = {(w.data_ptr(), w.shape): each for w, each in zip(weights, lists, strict=True)}
    outer = torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined]

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if parameters := sources.get((tensor.data_ptr(), tensor.shape)):
            return partial(_unchanged, parameters, stacking.versions_of(parameters), _data)
        if outer:
            return partial(outer[1], outer[0](tensor))
        kept = [tensor.detach()]
        return partial(_unchanged, kept, stacking.versions_of(kept), itemgetter(0))

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore()):
        yield ExpertWeights(weights, main_grads, reverse)


def _main_grads(lists: Sequence[Sequence[Any]]) -> list[Tensor] | None:
    if not (torch.is_grad_enabled() and all(_takes_main_grad(p) for each in lists for p in each)):
        return None
    views = [stacking.view([parameter.main_grad for parameter in each]) for each in lists]
    found = [view for view in views if view is not None]
    return found if len(found) == len(views) else None


@torch.enable_grad()
def run_gradient_hooks(matrices: Sequence[Sequence[Tensor]]) -> None:
    """Tells Megatron's hooks that these parameters' gradients are in `main_grad`."""
    nothing = matrices[0][0].new_empty(0)
    ends = [_AddedToMainGrad.apply(nothing, *parameters) for parameters in matrices]
    torch.autograd.backward(ends, [nothing] * len(ends))


def _unchanged(tensors: Sequence[Tensor], versions: list[int], join: Callable) -> Tensor:
    stacking.check_unchanged(tensors, versions)
    return join(tensors)


@torch.no_grad()
def _data(parameters: Sequence[Tensor]) -> Tensor:
    return stacking.stack(parameters, _UNEVEN)


def _lies_alone(parameter: Tensor) -> bool:
    """So that no wrapper counts on where its data is."""
    return parameter.untyped_storage().nbytes() == parameter.nbytes and not _is_sharded(parameter)


def _is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "__fsdp_param__")


def _takes_main_grad(weight: Any) -> bool:
    """Whether Megatron's data-parallel wrapper gave `weight` an FP32 buffer to accumulate into."""
    main_grad = getattr(weight, "main_grad", None)
    return (
        weight.requires_grad
        and hasattr(weight, "grad_added_to_main_grad")
        and main_grad is not None
        and main_grad.dtype == torch.float32
        and not _is_sharded(weight)
        and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)  # They read it.
    )


class _AddedToMainGrad(torch.autograd.Function):
    """Stands between the parameters and kernels that add into their `main_grad`.

    Megatron's hook starts the overlapped reduction and insists on a gradient, which it drops if
    `grad_added_to_main_grad` is set. So that it drops no real one, such as that of a penalty on
    the weights, the flag is set only once autograd has found that there is no other.
    """

    @staticmethod
    def forward(ctx: Any, data: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        ctx.set_materialize_grads(False)
        return data.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        parameters, first = ctx.parameters, ctx.parameters[0]
        is_returned = grad is not None and grad.numel() > 0  # As under `torch.autograd.grad`.
        if is_returned or is_graph_capturing():
            for parameter in parameters:
                parameter.grad_added_to_main_grad = not is_returned
            if grad is not None and is_returned:
                return None, *grad.reshape(len(parameters), *first.shape).unbind()
            zeros = torch.zeros_like(first)  # A replay has no such hook, and needs a tensor.
            return None, *(zeros.detach() for _ in parameters)
        for node, _ in ctx.next_functions[1:]:
            if "tileweave" not in node.metadata:
                zeros = node.variable.new_zeros(()).expand(node.variable.shape)
                hook = partial(_before_accumulation, node.variable, zeros)
                node.metadata["tileweave"] = node.register_prehook(hook)
        return (None,) * (1 + len(parameters))


def _before_accumulation(parameter: Any, zeros: Tensor, grads: tuple[Tensor | None]) -> None:
    if grads[0] is None and parameter.grad is None:
        parameter.grad, parameter.grad_added_to_main_grad = zeros, _THIS_GRADIENT
    elif parameter.grad_added_to_main_grad is _THIS_GRADIENT:
        parameter.grad_added_to_main_grad = False
