"""One rank's two passes as the `torch.library` operators that tracers see.

A list of tensors cannot hold None, so a scalar stands for a gradient that is not wanted.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from tileweave.backends import select_backend
from tileweave.moe.checks import Call, Options
from tileweave.moe.signature import signature_of, spec_of
from tileweave.tensors import check_unchanged
from tileweave.tracing import is_whole_backward, leaves_behind
from tileweave_plan.moe import Activation
from tileweave_plan.moe.packing import FORMATS, Packing

_, *_NUMBERS = fields(Activation)
_OPTIONS = (
    "str layout, str activation, str backend, str launch, str? fp8, str rows, str names, "
    "float[] numbers, int[] packings"
)


def flatten(options: Options) -> tuple[Any, ...]:
    """As the operators take them."""
    layout, activation, *words, names, scales, packings = options
    numbers = [float(getattr(activation, field.name) or 0) for field in _NUMBERS]
    codes = [int(n) for p in packings for n in ((FORMATS.index(p[0]), *p[1:]) if p else [-1] * 4)]
    return layout, activation.name, *words, " ".join(names), [*numbers, *scales], codes


def unflatten(layout: str, name: str, *others: Any) -> Options:
    backend, launch, fp8, rows, names, numbers, codes = others
    values: list[Any] = [
        bool(number) if isinstance(field.default, bool) else number or field.default
        for field, number in zip(_NUMBERS, numbers, strict=False)
    ]
    activation, scales = Activation(name, *values), tuple(numbers[len(values) :])
    packings = tuple(
        None if format < 0 else Packing(FORMATS[format], height, width, bool(by_columns))
        for format, height, width, by_columns in (codes[:4], codes[4:])
    )
    names = tuple(names.split())
    return Options(layout, activation, backend, launch, fp8, rows, names, scales, packings)


@torch.library.custom_op(
    "tileweave::moe_forward",
    mutates_args=(),
    schema="(Tensor x, Tensor ids, Tensor weights, Tensor[] parameters, Tensor[] main_grads, "
    f"bool keep, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
def moe_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y, z and the routing table. `main_grads` is only handed on to the backward."""
    x, ids, weights, parameters, _, keep, *options = arguments
    signature = signature_of(Call(x, ids, weights, parameters, None, unflatten(*options)), None)
    y, kept = signature.forward([x, ids, weights, *parameters], keep, None)
    return y, kept["z"] if keep else x.new_empty(0, signature.spec.z_width), kept["routing"]


@moe_forward.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, _, weights, parameters, _, keep, *values = arguments
    options, num_routes = unflatten(*values), weights.numel()
    spec = spec_of(options, weights, parameters, x.dtype)
    size = select_backend(options.backend, x.device, spec).moe.routing_size(
        num_routes, spec.num_experts
    )
    z = x.new_empty(num_routes if keep else 0, spec.z_width)
    return x.new_empty(x.shape), z, x.new_empty(size, dtype=torch.int32)


@torch.library.custom_op(
    "tileweave::moe_backward",
    mutates_args=("grads",),
    schema="(Tensor dy, Tensor x, Tensor weights, Tensor z, Tensor routing, Tensor[] parameters, "
    f"Tensor(a!)[] grads, bool accumulate, bool compiled, {_OPTIONS}) -> (Tensor, Tensor)",
)
def moe_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and of the routing weights, and writes or adds to `grads`."""
    dy, x, weights, z, routing, parameters, grads, accumulate, compiled, *values = arguments
    options, num_routes = unflatten(*values), weights.numel()
    shape = weights.shape if options.rows == "routed" else parameters[0].shape[:1]
    ids = weights.new_empty((), dtype=torch.int32).expand(shape)
    signature = signature_of(Call(x, ids, weights, parameters, None, options), None)
    grads = [grad if grad.dim() else None for grad in grads]
    size = signature.backend.moe.routing_size(num_routes, signature.spec.num_experts)
    shapes = [
        x.shape,
        (num_routes, signature.spec.z_width),
        (size,),
        *(p.shape for p in parameters),
    ]
    dtypes = [
        x.dtype,
        x.dtype,
        torch.int32,
        *[torch.float32 if accumulate else x.dtype] * len(grads),
    ]
    expected = [(shape, dtype, x.device) for shape, dtype in zip(shapes, dtypes, strict=True)]
    labels = ["the gradient of y", "z", "routing", *["a parameter's gradient"] * len(grads)]
    check_unchanged([dy, z, routing, *grads], expected, labels)
    if compiled and accumulate and not is_whole_backward():
        grads = _as_autograd_would(grads, parameters)
    tensors = {"dy": dy, "x": x, "weights": weights, "z": z, "routing": routing}
    tensors.update(zip(options.names, parameters, strict=True))
    dx, dweights = signature.backward(tensors, grads, accumulate, None)
    return dx, dweights


@moe_backward.register_fake
def _backward_shapes(dy: Tensor, x: Tensor, weights: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _as_autograd_would(main_grads: list[Any], parameters: Sequence[Tensor]) -> list[Any]:
    """In a compiled graph, the only link from a parameter to its leaf is their storage."""
    node = torch._C._current_autograd_node()
    adds = {leaf.untyped_storage().data_ptr(): added for leaf, added in leaves_behind(node)}
    storages = [parameter.untyped_storage().data_ptr() for parameter in parameters]
    pairs = [*zip(main_grads, storages, strict=True)]
    if any(adds.values()) and any(grad is not None and at not in adds for grad, at in pairs):
        raise RuntimeError(
            "in a compiled backward(inputs=...), main_grads need weights that are leaves or views "
            "of them; run a whole backward, or call mega_moe outside the compiled graph"
        )
    return [grad if adds.get(at) else None for grad, at in pairs]
