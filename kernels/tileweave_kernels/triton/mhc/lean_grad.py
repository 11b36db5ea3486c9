"""The backward kernels that only an `sm90_lean` plan has. `streams_grad` explains the names."""

import triton
import triton.language as tl

from tileweave_kernels.triton.device import finished
from tileweave_kernels.triton.mhc.streams_grad import post_mixed, store_source_grads
from tileweave_kernels.triton.mhc.tiles import (
    add_products,
    apart,
    combine,
    dot,
    in_runs,
    load,
    load_each,
    narrow,
    opaque,
    side_by_side,
    store,
    task_tile,
    zeros_each,
)


@triton.jit
def overlap_kernel(
    grad_block_input: tl.tensor, block_input: tl.tensor, overlap: tl.tensor, H: tl.constexpr
) -> None:
    """One token's normalised v dotted with its gradient, which the norm's weight leaves equal."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(H))
    offsets, mask = token * H + columns, columns < H
    products = load(grad_block_input + offsets, mask) * load(block_input + offsets, mask)
    tl.store(overlap + token, tl.sum(products))


@triton.jit
def _load_mix(
    mixes: tl.tensor, tokens: tl.tensor, COUNT: tl.constexpr, live: tl.tensor
) -> tl.tuple:
    """As `load_each`, in a single load for the loop to prefetch."""
    return apart(load(mixes + (tokens * COUNT + tl.arange(0, COUNT)[None, :]), live), COUNT)


@triton.jit
def _row_totals(sums: tl.tuple) -> tl.tensor:
    """A column for each of `sums`, and padding. Every store waits for all warps, so one must do."""
    WIDTH: tl.constexpr = triton.next_power_of_2(len(sums))
    totals: tl.tuple = ()
    for index in tl.static_range(WIDTH):
        totals += (tl.sum(sums[index % len(sums)], 1, keep_dims=True),)
    return side_by_side(totals, 0, WIDTH)


@triton.jit(do_not_specialize=["num_tokens", "range_rows"])
def columns_grad_kernel(
    grad_new_residual: tl.tensor,
    grad_block_input: tl.tensor,
    previous_output: tl.tensor,
    residual: tl.tensor,
    pre: tl.tensor,
    previous_post_mix: tl.tensor,
    previous_residual_mix: tl.tensor,
    packed_phi: tl.tensor,
    norm_weight: tl.tensor,
    statistics: tl.tensor,
    grad_projected: tl.tensor,
    stream_gain: tl.tensor,
    overlap: tl.tensor,
    grad_previous_output: tl.tensor,
    grad_residual: tl.tensor,
    mix_sums: tl.tensor,
    phi_sums: tl.tensor,
    norm_weight_sums: tl.tensor,
    num_tokens: tl.tensor,
    range_rows: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    K_BLOCK: tl.constexpr,
    SHIFTED: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """What `streams_grad_kernel` and `parameter_grad_kernel` write, from one read of the streams.

    It walks down a range of tokens, so its columns of phi and of phi's gradient stay on the chip.
    It fills the registers: in other orders, its parts spill.
    """
    RUN: tl.constexpr = 8
    row, split = task_tile(H // COLUMNS)
    columns = split * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    logits = tl.arange(0, K_BLOCK)[None, :]
    phi_offsets = logits * (N * H) + tl.trans(columns)
    phi: tl.tuple = ()
    for i in tl.static_range(N):
        phi += (tl.load(packed_phi + phi_offsets + i * H, logits < K, 0.0),)
    phi_total = tl.zeros((N * COLUMNS, K_BLOCK), tl.float32)
    weight_total = tl.zeros((BLOCK, COLUMNS), tl.float32)

    first = row * range_rows
    num_rows = tl.minimum(range_rows, (num_tokens - first).to(tl.int32))
    for start in tl.range(0, num_rows, BLOCK, num_stages=STAGES):
        tokens = first + start + tl.arange(0, BLOCK)[:, None]
        live = start + tl.arange(0, BLOCK)[:, None] < num_rows
        single, several = tokens * H + columns, tokens * (N * H) + columns
        halves = grad_projected + (tokens * (2 * K_BLOCK) + logits)
        high, low = tl.load(halves, live, 0.0), tl.load(halves + K_BLOCK, live, 0.0)
        sources = load_each(residual + several, N, H, live)
        streams = sources
        if previous_output is not None:
            post = _load_mix(previous_post_mix, tokens, N, live)
            mix = _load_mix(previous_residual_mix, tokens, N * N, live)
            output = load(previous_output + single, live)
            streams = post_mixed(mix, post, sources, output)

        rounded: tl.tuple = ()
        for i in tl.static_range(N):
            rounded += (opaque(narrow(streams[i], tl.bfloat16)),)
        flat = tl.trans(side_by_side(rounded, 0, N))
        phi_total = finished(dot(flat, low, dot(flat, high, phi_total, tl.bfloat16), tl.bfloat16))

        weights = _load_mix(pre, tokens, N, live)
        grad_v = load(grad_block_input + single, live)
        if norm_weight is not None:
            scale = load(statistics + tokens * (K + 2) + K + 1, live)
            normalised = combine(weights, 0, 1, streams) * scale
            weight_total += normalised * grad_v
            grad_v *= load(norm_weight + columns, True)
            grad_v = scale * (grad_v - load(overlap + tokens, live) / H * normalised)
        zeros = zeros_each(N * N, BLOCK, COLUMNS // RUN)
        sums = zeros_each(N, BLOCK, COLUMNS // RUN)
        if SHIFTED:
            sums = add_products(zeros, (grad_v,), streams)

        gain = load(stream_gain + tokens, live)
        grads: tl.tuple = ()
        for i in tl.static_range(N):
            projected = tl.trans(dot(phi[i], tl.trans(high), None, tl.bfloat16))
            grad = in_runs(projected, RUN) + gain * streams[i] + weights[i] * grad_v
            if grad_new_residual is not None:
                grad += load(grad_new_residual + several + i * H, live)
            grads += (grad,)

        if previous_output is not None:
            targets = (grad_residual + several, grad_previous_output + single)
            store_source_grads(targets, mix, post, grads, H, live)
            sums += add_products(zeros, (output,), grads) + add_products(zeros, sources, grads)
        else:
            for i in tl.static_range(N):
                store(grad_residual + several + i * H, grads[i], live)
        if mix_sums is not None:
            shares = _row_totals(sums)
            indices = tl.arange(0, shares.shape[1])[None, :]
            real = (indices >= (0 if SHIFTED else N)) & (indices < len(sums))
            offsets = (split * K + indices).to(tl.int64) * num_tokens + tokens
            tl.store(mix_sums + offsets, shares, live & real)

    totals = apart(tl.trans(phi_total), N)
    for i in tl.static_range(N):
        tl.store(phi_sums + (row * K * N + i) * H + phi_offsets, tl.trans(totals[i]), logits < K)
    if norm_weight is not None:
        tl.store(norm_weight_sums + row * H + columns, tl.sum(weight_total, 0, keep_dims=True))
