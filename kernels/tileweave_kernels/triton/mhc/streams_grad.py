"""The backward's passes that own tokens and sum along the hidden size. `tiles` explains the names.

v is the weighted sum of the streams, which the RMSNorm turns into the block's input.
"""

import triton
import triton.language as tl

from tileweave_kernels.triton.mhc.tiles import (
    add_products,
    combine,
    dot,
    in_runs,
    load,
    load_each,
    store,
    sum_shares,
    task_tile,
    zeros_each,
)


@triton.jit
def pre_grad_kernel(
    grad_block_input: tl.tensor,
    streams: tl.tensor,
    pre: tl.tensor,
    norm_weight: tl.tensor,
    statistics: tl.tensor,
    pre_sums: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The gradient that the classic form's input mix sends to one token's pre mix."""
    token = tl.program_id(0).to(tl.int64)
    weights = load_each(pre + token * N, N, 1, True)
    with_grad, with_v = zeros_each(N, 1, BLOCK // 8), zeros_each(N, 1, BLOCK // 8)
    for start in range(0, H, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        mask = columns < H
        tiles = load_each(streams + token * (N * H) + columns, N, H, mask)
        grad = load(grad_block_input + token * H + columns, mask)
        if norm_weight is not None:
            grad *= load(norm_weight + columns, mask)
            with_v = add_products(with_v, (combine(weights, 0, 1, tiles),), tiles)
        with_grad = add_products(with_grad, (grad,), tiles)

    if norm_weight is not None:
        scale = tl.load(statistics + token * (K + 2) + K + 1)
        along = tl.sum(combine(weights, 0, 1, with_grad)) * scale * scale / H
    for i in tl.static_range(N):
        if norm_weight is not None:
            total = scale * tl.sum(with_grad[i] - along * with_v[i])
        else:
            total = tl.sum(with_grad[i])
        tl.store(pre_sums + token * N + i, total)


@triton.jit(do_not_specialize=["num_tokens"])
def overlap_sum_kernel(
    overlap_sums: tl.tensor,
    overlap: tl.tensor,
    num_tokens: tl.tensor,
    NUM_OVERLAPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Adds up the shares of the normalised v dotted with its gradient."""
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    shares = tl.arange(0, triton.next_power_of_2(NUM_OVERLAPS))[:, None].to(tl.int64)
    mask = (tokens < num_tokens) & (shares < NUM_OVERLAPS)
    total = tl.sum(tl.load(overlap_sums + shares * num_tokens + tokens, mask, 0.0), 0)
    tl.store(overlap + tokens, total, tokens < num_tokens)


@triton.jit
def _store_sums(pointers: tl.tensor, stride: tl.tensor, sums: tl.tuple, mask: tl.tensor) -> None:
    for index in tl.static_range(len(sums)):
        tl.store(pointers + index * stride, tl.sum(sums[index], 1, keep_dims=True), mask)


@triton.jit(do_not_specialize=["num_tokens", "num_splits", "split_blocks"])
def streams_grad_kernel(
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
    num_tokens: tl.tensor,
    num_splits: tl.tensor,
    split_blocks: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    K_BLOCK: tl.constexpr,
    SHIFTED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Builds the streams' gradient in registers, and takes it back through the post-mix.

    The streams are recomputed from their sources, which must be read anyway. Leaves this split's
    share of the gradients of the three previous mixes in `mix_sums`, which is [splits, K, T].
    """
    dtype: tl.constexpr = residual.dtype.element_ty
    row, split = task_tile(num_splits)
    tokens = row * ROWS + tl.arange(0, ROWS)[:, None]
    live = tokens < num_tokens
    if previous_output is not None:
        post = load_each(previous_post_mix + tokens * N, N, 1, live)
        mix = load_each(previous_residual_mix + tokens * (N * N), N * N, 1, live)
    if pre is not None:
        weights = load_each(pre + tokens * N, N, 1, live)
    if norm_weight is not None:
        scale = load(statistics + tokens * (K + 2) + K + 1, live)
        along = load(overlap + tokens, live) * scale / H
    if packed_phi is not None:
        # The high halves are enough here: the sum they go into is rounded to as few bits.
        HALVES: tl.constexpr = 2 if dtype == tl.bfloat16 else 1
        logits = tl.arange(0, K_BLOCK)
        grad_logits = tl.load(grad_projected + tokens * (HALVES * K_BLOCK) + logits, live, 0.0)
        gain = load(stream_gain + tokens, live)
    pre_sums, post_sums = zeros_each(N, ROWS, BLOCK // RUN), zeros_each(N, ROWS, BLOCK // RUN)
    residual_mix_sums = zeros_each(N * N, ROWS, BLOCK // RUN)

    last = tl.minimum((split + 1) * split_blocks, tl.cdiv(H, BLOCK))
    for block in tl.range(split * split_blocks, last, num_stages=STAGES):
        columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside = (columns < H) | (H % BLOCK == 0)
        mask, single, several = live & inside, tokens * H + columns, tokens * (N * H) + columns
        sources = load_each(residual + several, N, H, mask)
        if previous_output is not None:
            output = load(previous_output + single, mask)
            streams: tl.tuple = ()
            for i in tl.static_range(N):
                streams += (combine(mix, i, N, sources) + post[i] * output,)
        else:
            streams = sources

        if pre is not None:
            grad_v = load(grad_block_input + single, mask)
            if norm_weight is not None:
                grad_v *= load(norm_weight + columns, inside)
                grad_v = scale * (grad_v - along * combine(weights, 0, 1, streams))

        grads: tl.tuple = ()
        for i in tl.static_range(N):
            if grad_new_residual is not None:
                grad = load(grad_new_residual + several + i * H, mask)
            else:
                grad = tl.zeros((ROWS, BLOCK), tl.float32)
            if pre is not None:
                grad += weights[i] * grad_v
            if packed_phi is not None:
                phi_offsets = logits[:, None] * (N * H) + columns + i * H
                phi = tl.load(packed_phi + phi_offsets, (logits[:, None] < K) & inside, 0.0)
                grad += tl.fma(gain, streams[i], in_runs(dot(grad_logits, phi, None, dtype), RUN))
            grads += (grad,)

        if SHIFTED:
            # Adding zero gives these sums the gradients' layout, so the streams are built once.
            pre_sums = add_products(pre_sums, (grad_v + 0 * grads[0],), streams)
        if previous_output is not None:
            for j in tl.static_range(N):
                store(grad_residual + several + j * H, combine(mix, j * N, 1, grads), mask)
            store(grad_previous_output + single, combine(post, 0, 1, grads), mask)
            post_sums = add_products(post_sums, (output,), grads)
            residual_mix_sums = add_products(residual_mix_sums, sources, grads)
        else:
            for i in tl.static_range(N):
                store(grad_residual + several + i * H, grads[i], mask)

    stride = num_tokens.to(tl.int64)
    if SHIFTED:
        _store_sums(mix_sums + split * K * stride + tokens, stride, pre_sums, live)
    if previous_output is not None:
        sums = post_sums + residual_mix_sums
        _store_sums(mix_sums + (split * K + N) * stride + tokens, stride, sums, live)


@triton.jit(do_not_specialize=["num_tokens", "num_splits"])
def mix_sum_kernel(
    mix_sums: tl.tensor,
    grad_previous_pre_mix: tl.tensor,
    grad_previous_post_mix: tl.tensor,
    grad_previous_residual_mix: tl.tensor,
    num_tokens: tl.tensor,
    num_splits: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    K_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    index = tl.arange(0, K_BLOCK)[None, :]
    FIRST: tl.constexpr = N if grad_previous_pre_mix is None else 0
    LAST: tl.constexpr = N if grad_previous_post_mix is None else K
    mask = (tokens < num_tokens) & (index >= FIRST) & (index < LAST)
    stride = num_tokens.to(tl.int64)
    total = sum_shares(mix_sums + index * stride + tokens, mask, num_splits, K * stride)
    if grad_previous_pre_mix is not None:
        store(grad_previous_pre_mix + tokens * N + index, total, mask & (index < N))
    if grad_previous_post_mix is not None:
        is_post = (index >= N) & (index < 2 * N)
        store(grad_previous_post_mix + tokens * N + index - N, total, mask & is_post)
        offsets = tokens * (N * N) + index - 2 * N
        store(grad_previous_residual_mix + offsets, total, mask & (index >= 2 * N))
