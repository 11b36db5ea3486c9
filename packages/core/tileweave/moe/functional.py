"""`mega_moe` and `grouped_experts`: the routed expert FFN as one call."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tileweave.moe.autograd import apply, bind
from tileweave.moe.checks import Call, checked_options
from tileweave.moe.delayed import DelayedGrads, delaying_moe
from tileweave.moe.group import parallel_moe
from tileweave.moe.packed import Packed
from tileweave.moe.signature import Signature
from tileweave.tracing import remembered
from tileweave.transports.agreement import Label
from tileweave.transports.options import GroupOptions, check_group_options
from tileweave_kernels.common.moe import SCALES_OF
from tileweave_plan.moe import Activation
from tileweave_plan.moe.packing import Packing


class Lora(NamedTuple):
    """Makes expert e's matrix W[e] + scale * b[e] @ a[e], in either `layout`."""

    a: Tensor
    """[L, rank, inputs]"""
    b: Tensor
    """[L, outputs, rank]"""
    scale: float = 1.0


def mega_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_weight: Tensor | Sequence[Tensor],
    down_weight: Tensor,
    *,
    layout: str = "EOI",
    swiglu_limit: float | None = None,
    activation: Activation | str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    lora: Sequence[Lora | None] | None = None,
    fp8: str | None = None,
    ep_group: dist.ProcessGroup | None = None,
    backend: str = "auto",
    transport: str = "auto",
    launch: str = "auto",
    main_grads: Sequence[Tensor | None] | None = None,
    capacity: int | None = None,
    timeout: float | None = None,
    layer: str | None = None,
) -> Tensor:
    """y[t] = sum over k of topk_weights[t, k] * W2[e] · act(W1[e] · x[t]), e = topk_ids[t, k].

    Args:
        x: [..., H] in BF16, FP16 or FP32.
        topk_ids: [..., K] global expert ids, int32 or int64. -1 means no route.
        topk_weights: [..., K].
        gate_up_weight: This rank's L experts, gate first: [L, 2I, H] for "EOI", [L, H, 2I] for
            "EIO". Or a (gate, up) pair. Without a gate, I takes the place of 2I.
        down_weight: [L, H, I] for "EOI", [L, I, H] for "EIO". Either matrix may be a `Packed`.
        swiglu_limit: Clamps the gate from above, and the up projection from both sides.
        activation: An `Activation`, or the name of one.
        gate_up_bias: [L, 2I], added before the activation.
        down_bias: [L, H], added before the routing weight.
        lora: A `Lora` or None for `gate_up_weight`, and one for `down_weight`.
        fp8: "blockwise" casts the operands of all six matmuls to E4M3, in DeepSeek-V3's recipe.
        ep_group: The ranks that share the experts. Rank r holds experts [r·L, (r+1)·L).
        backend: "auto", "native", "triton", "torch", "npu", or one that another package registered.
        transport: How rows travel in `ep_group`: "auto", "collective", "push" or "pull".
        launch: On Triton and Ascend, "megakernel" for one launch a pass or "staged" for more.
        main_grads: One FP32 tensor for each weight, bias and factor, in the same order and shape.
            They are added to exactly when, and in place of, `.grad`.
        capacity: The most rows (routes) that a rank of `ep_group` may receive; more is an error on
            every rank. With it, push and pull on Triton read nothing back from the device.
        timeout: Seconds to wait for another rank before raising `PeerError`. The default is
            `TILEWEAVE_TIMEOUT` from the environment, or 600.
        layer: A name for this layer. Ranks that give different names have got out of step.
    """

    def bound(may_trace: bool) -> tuple[Call, Signature | None]:
        keywords = (layout, activation, swiglu_limit, backend, launch, fp8, "routed")
        parameters = (gate_up_weight, down_weight, gate_up_bias, down_bias, lora)
        return bind(
            make_call(x, topk_ids, topk_weights, parameters, main_grads, keywords), may_trace
        )

    label = None if layer is None else Label("name", str(layer))
    return run_call(bound, (ep_group, transport, capacity, timeout), label, x, down_weight)


def grouped_experts(
    rows: Tensor,
    tokens_per_expert: Tensor | Sequence[int],
    row_weights: Tensor,
    gate_up_weight: Tensor | Sequence[Tensor],
    down_weight: Tensor,
    *,
    layout: str = "EOI",
    swiglu_limit: float | None = None,
    activation: Activation | str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    lora: Sequence[Lora | None] | None = None,
    fp8: str | None = None,
    backend: str = "auto",
    launch: str = "auto",
    main_grads: Sequence[Tensor | None] | None = None,
    reverse: bool = False,
    delayed: DelayedGrads | None = None,
) -> Tensor:
    """y[r] = row_weights[r] * W2[e] · act(W1[e] · rows[r]), where e is the expert of row r.

    Args:
        rows: [R, H]: the first expert's rows, then the second's, and so on. Any after the last
            expert's are padding: they are not read, and get zeros and zero gradients.
        tokens_per_expert: Each expert's number of rows: a list, or an int32 or int64 tensor on the
            host or beside `rows`.
        row_weights: [R].
        reverse: The parameters and `main_grads` hold the last expert first.
        delayed: Each backward leaves the weights' gradients to `delayed.backward_dw()`.

    The other arguments are `mega_moe`'s.
    """
    if not isinstance(delayed, DelayedGrads | None):
        raise TypeError(f"delayed={delayed!r} must be a tileweave.DelayedGrads, or None")
    if not isinstance(reverse, bool):
        raise TypeError(f"reverse={reverse!r} must be True or False")
    if not isinstance(counts := tokens_per_expert, Tensor):
        if not isinstance(counts, list | tuple) or not all(isinstance(n, Integral) for n in counts):
            raise TypeError(f"tokens_per_expert={counts!r} must be a tensor, or a list of integers")
        counts = torch.tensor(counts, dtype=torch.int64, device="cpu")
    keywords = (
        layout,
        activation,
        swiglu_limit,
        backend,
        launch,
        fp8,
        "reversed" if reverse else "sorted",
    )
    parameters = (gate_up_weight, down_weight, gate_up_bias, down_bias, lora)
    call = make_call(rows, counts, row_weights, parameters, main_grads, keywords)
    if delayed is None:
        return apply(*bind(call))
    # A compiled graph cannot hold on to what its backward leaves.
    run = torch.compiler.disable(delaying_moe) if torch.compiler.is_compiling() else delaying_moe
    return run(call, delayed)


def make_call(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    given: Sequence[Any],
    main_grads: Any,
    keywords: Sequence[Any],
) -> Call:
    """`given` are the weights, the biases and `lora`. `keywords` are for `checked_options`."""
    gate_up, down, *biases, lora = given
    if isinstance(gate_up, Tensor):
        named = {"w1": gate_up, "w2": down}
    elif isinstance(gate_up, (tuple, list)) and len(gate_up) == 2:
        named = {"w1": gate_up[0], "up": gate_up[1], "w2": down}
    else:
        raise TypeError(
            f"gate_up_weight is a {type(gate_up).__name__}; pass one tensor or a (gate, up) pair"
        )
    for name, bias in zip(("bias1", "bias2"), biases, strict=True):
        if bias is not None:
            named[name] = bias
    if lora is not None and (not isinstance(lora, (tuple, list)) or len(lora) != 2):
        raise TypeError(
            f"lora is a {type(lora).__name__}; pass a pair, for gate_up_weight and down_weight, "
            "of a tileweave.Lora or None"
        )
    scales = [1.0, 1.0]
    for index, factors in enumerate(lora or ()):
        if isinstance(factors, (tuple, list)) and len(factors) == 3:
            named[f"lora_a{index + 1}"], named[f"lora_b{index + 1}"], scales[index] = factors
        elif factors is not None:
            raise TypeError(
                f"lora[{index}] is a {type(factors).__name__}; pass a tileweave.Lora, or None"
            )
    if main_grads is not None and not isinstance(main_grads, (tuple, list)):
        raise TypeError(f"main_grads is a {type(main_grads).__name__}; pass a tuple of tensors")
    packings: tuple[Packing | None, ...] = (None, None)
    if Packed in [*map(type, named.values())]:
        packings, main_grads = _unpack(named, x, main_grads)
    options = remembered(checked_options, *keywords, tuple(named), *scales, packings)
    return Call(x, ids, weights, [*named.values()], main_grads, options)


def _unpack(named: dict[str, Any], x: Any, main_grads: Any) -> tuple[tuple[Any, ...], Any]:
    """Replaces each `Packed` by its codes, and adds its scales. Neither takes a gradient."""
    packings, grads = {}, [*(main_grads or ())]
    for index, (name, tensor) in enumerate([*named.items()]):
        if not isinstance(tensor, Packed):
            continue
        label = "down_weight" if name == "w2" else "gate_up_weight"
        if name not in SCALES_OF:
            raise TypeError("a bias or LoRA factor is a Packed; only a weight may be one")
        if tensor.requires_grad:
            raise ValueError(
                f"{label} is a Packed that requires grad, and has none; call its "
                "requires_grad_(False), and train a lora"
            )
        is_cast = not isinstance(x, Tensor) or x.is_meta or torch.is_autocast_enabled(x.device.type)
        if not is_cast and tensor.dtype != x.dtype:
            raise TypeError(
                f"{label} has dtype {tensor.dtype} and the activations have {x.dtype}; "
                "cast one, or use autocast"
            )
        named[name], named[SCALES_OF[name]] = tensor.codes, tensor.scales
        packings[name] = tensor.packing
        grads = [None if at == index else grad for at, grad in enumerate(grads)] + [None]
    if "up" in named and (
        packings.get("w1") != packings.get("up")
        or ("up" in packings and named["w1_scales"].dtype != named["up_scales"].dtype)
    ):
        raise ValueError("the gate and up of gate_up_weight are quantised differently; match them")
    return (packings.get("w1"), packings.get("w2")), None if main_grads is None else grads


def run_call(
    bound: Callable[[bool], tuple[Call, Signature | None]],
    keywords: tuple[Any, Any, Any, Any],
    label: Label | None,
    x: Tensor,
    down: Tensor,
) -> Tensor:
    """`keywords` are `GroupOptions`. Every other check is inside `bound`, so that all ranks learn
    of its errors."""
    group, transport, capacity, timeout = keywords
    if isinstance(group, dist.ProcessGroup) and group.size() > 1:
        # The ranks talk on the host in each pass, which a compiled graph cannot hold.
        compiling = torch.compiler.is_compiling()
        run = torch.compiler.disable(parallel_moe) if compiling else parallel_moe
        return run(bound, GroupOptions(*keywords), label, x, down)
    if not (group is None and transport == "auto" and capacity is None and timeout is None):
        check_group_options(*keywords)
    return apply(*bound(True))
