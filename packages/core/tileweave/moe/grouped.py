"""`grouped_experts`: the experts alone, on rows that another dispatcher has sorted."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from tileweave.machinery import refuse_transforms
from tileweave.moe.autograd import moe
from tileweave.moe.checks import MoeOptions, make_call
from tileweave.moe.delayed import DelayedGrads, delaying_moe
from tileweave.moe.parameters import Lora
from tileweave_plan.moe import Activation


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
    refuse_transforms("grouped_experts")
    if not isinstance(delayed, DelayedGrads | None):
        raise TypeError(f"delayed={delayed!r} must be a tileweave.DelayedGrads, or None")
    if not isinstance(reverse, bool):
        raise TypeError(f"reverse={reverse!r} must be True or False")
    order = "reversed" if reverse else "sorted"
    options = MoeOptions.of(
        activation, swiglu_limit, backend, order, layout=layout, launch=launch, fp8=fp8
    )
    parameters = (gate_up_weight, down_weight, gate_up_bias, down_bias, lora)
    call = make_call(
        rows, _as_tensor(tokens_per_expert), row_weights, parameters, main_grads, options
    )
    if delayed is None:
        return moe(call)
    # A compiled graph cannot hold on to what its backward leaves.
    run = torch.compiler.disable(delaying_moe) if torch.compiler.is_compiling() else delaying_moe
    return run(call, delayed)


def _as_tensor(counts: Tensor | Sequence[int]) -> Tensor:
    if isinstance(counts, Tensor):
        return counts
    if not isinstance(counts, list | tuple) or not all(isinstance(n, Integral) for n in counts):
        raise TypeError(f"tokens_per_expert={counts!r} must be a tensor, or a list of integers")
    return torch.tensor(counts, dtype=torch.int64, device="cpu")
