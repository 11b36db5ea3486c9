"""`mega_moe`: the routed expert FFN as one call."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tileweave.machinery import refuse_transforms
from tileweave.moe.autograd import moe
from tileweave.moe.checks import MoeCall, MoeOptions, make_call
from tileweave.moe.group import parallel_moe
from tileweave.moe.parameters import Lora
from tileweave.transports.agreement import Label
from tileweave.transports.options import GroupOptions, check_group_options
from tileweave_plan.moe import Activation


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
        down_weight: [L, H, I] for "EOI", [L, I, H] for "EIO".
        swiglu_limit: Clamps the gate from above, and the up projection from both sides.
        activation: An `Activation`, or the name of one.
        gate_up_bias: [L, 2I], added before the activation.
        down_bias: [L, H], added before the routing weight.
        lora: A `Lora` or None for `gate_up_weight`, and one for `down_weight`.
        fp8: "blockwise" casts the operands of all six matmuls to E4M3, in DeepSeek-V3's recipe.
        ep_group: The ranks that share the experts. Rank r holds experts [r·L, (r+1)·L).
        backend: "auto", "native", "triton", "torch", "npu", or one that another package registered.
        transport: How rows travel in `ep_group`: "auto", "collective", "push" or "pull".
        launch: On Triton, "megakernel" for one launch a pass or "staged" for one an op.
        main_grads: One FP32 tensor for each weight, bias and factor, in the same order and shape.
            The backward adds their gradients to these and leaves their `.grad` alone.
        capacity: The most rows (routes) that a rank of `ep_group` may receive; more is an error on
            every rank. With it, push and pull on Triton read nothing back from the device.
        timeout: Seconds to wait for another rank before raising `PeerError`. The default is
            `TILEWEAVE_TIMEOUT` from the environment, or 600.
        layer: A name for this layer. Ranks that give different names have got out of step.
    """

    def check() -> MoeCall:
        options = MoeOptions.of(
            activation,
            swiglu_limit,
            backend,
            layout=layout,
            transport=transport,
            launch=launch,
            fp8=fp8,
        )
        parameters = (gate_up_weight, down_weight, gate_up_bias, down_bias, lora)
        return make_call(x, topk_ids, topk_weights, parameters, main_grads, options)

    group = GroupOptions(ep_group, transport, capacity, timeout)
    label = None if layer is None else Label("name", str(layer))
    return run_call(check, group, label, x, down_weight)


def run_call(
    check: Callable[[], MoeCall], group: GroupOptions, label: Label | None, x: Tensor, down: Tensor
) -> Tensor:
    """Every check of the arguments is inside `check`, so that all ranks learn of its errors."""

    def checked() -> MoeCall:
        refuse_transforms("mega_moe")
        check_group_options(group.group, group.capacity, group.timeout)
        return check()

    if not isinstance(group.group, dist.ProcessGroup) or group.group.size() == 1:
        y = moe(checked())
    else:
        # The ranks talk on the host in each pass, which a compiled graph cannot hold.
        compiling = torch.compiler.is_compiling()
        run = torch.compiler.disable(parallel_moe) if compiling else parallel_moe
        y = run(checked, group, label, (x, down))
    return y if x.dim() == 2 else y.view(x.shape)
