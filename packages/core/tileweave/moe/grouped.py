"""`grouped_experts`: the experts alone, on rows that another dispatcher has sorted."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from tileweave.machinery import refuse_transforms
from tileweave.moe.autograd import moe
from tileweave.moe.checks import MoeOptions, check_options, make_call
from tileweave.moe.delayed import DelayedGrads, delaying_moe


def grouped_experts(
    rows: Tensor,
    tokens_per_expert: Tensor | Sequence[int],
    row_weights: Tensor,
    gate_up_weight: Tensor | Sequence[Tensor],
    down_weight: Tensor,
    *,
    layout: str = "EOI",
    swiglu_limit: float | None = None,
    backend: str = "auto",
    launch: str = "auto",
    main_grads: Sequence[Tensor] | None = None,
    reverse: bool = False,
    delayed: DelayedGrads | None = None,
) -> Tensor:
    """y[r] = row_weights[r] * W2[e] · swiglu(W1[e] · rows[r]), where e is the expert of row r.

    Args:
        rows: [R, H]: the first expert's rows, then the second's, and so on. Any after the last
            expert's are padding: they are not read, and get zeros and zero gradients.
        tokens_per_expert: Each expert's number of rows: a list, or an int32 or int64 tensor on the
            host or beside `rows`.
        row_weights: [R].
        reverse: The weights and `main_grads` hold the last expert first.
        delayed: Each backward leaves the weights' gradients to `delayed.backward_dw()`.

    The other arguments are `mega_moe`'s.
    """
    refuse_transforms("grouped_experts")
    check_options(swiglu_limit, backend, layout=layout, launch=launch)
    if not isinstance(delayed, DelayedGrads | None):
        raise TypeError(f"delayed={delayed!r} must be a tileweave.DelayedGrads, or None")
    if not isinstance(reverse, bool):
        raise TypeError(f"reverse={reverse!r} must be True or False")
    options = MoeOptions.of(
        layout, swiglu_limit, backend, launch, "reversed" if reverse else "sorted"
    )
    counts, weights = _as_tensor(tokens_per_expert), (gate_up_weight, down_weight)
    call = make_call(rows, counts, row_weights, *weights, main_grads, options)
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
