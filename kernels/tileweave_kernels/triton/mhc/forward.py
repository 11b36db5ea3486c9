"""The forward's passes over the streams. `tiles` explains the names."""

import triton
import triton.language as tl

from tileweave_kernels.triton.mhc.tiles import (
    combine,
    dot,
    load,
    load_each,
    narrow,
    side_by_side,
    store,
    store_halves,
    task_tile,
    widen,
)


@triton.jit
def pack_phi_kernel(
    phi: tl.tensor,
    packed_phi: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Splits phi into the two BF16 halves that tensor cores multiply by."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for first in range(0, K * N, BLOCK):
        rows = first + tl.arange(0, BLOCK)[:, None]
        offsets, mask = rows * H + columns, (rows < K * N) & (columns < H)
        store_halves(packed_phi + offsets, K * N * H, tl.load(phi + offsets, mask), mask)


@triton.jit(do_not_specialize=["num_tokens", "num_splits", "split_blocks"])
def streams_kernel(
    previous_output: tl.tensor,
    residual: tl.tensor,
    previous_pre_mix: tl.tensor,
    previous_post_mix: tl.tensor,
    previous_residual_mix: tl.tensor,
    packed_phi: tl.tensor,
    new_residual: tl.tensor,
    block_input: tl.tensor,
    projection_sums: tl.tensor,
    num_tokens: tl.tensor,
    num_splits: tl.tensor,
    split_blocks: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    K_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Post-mix, projection and the shifted form's input mix, from one read of the streams.

    Leaves this split's share of the projection and of the sum of squares in `projection_sums`,
    which is [splits, T, K + 1].
    """
    dtype: tl.constexpr = residual.dtype.element_ty
    row, split = task_tile(num_splits)
    tokens = row * ROWS + tl.arange(0, ROWS)[:, None]
    live = tokens < num_tokens
    if previous_output is not None:
        post = load_each(previous_post_mix + tokens * N, N, 1, live)
        mix = load_each(previous_residual_mix + tokens * (N * N), N * N, 1, live)
    if previous_pre_mix is not None:
        pre = load_each(previous_pre_mix + tokens * N, N, 1, live)

    # The halves of phi are stacked, so that a single product of 64 rows serves four streams.
    HALVES: tl.constexpr = 2 if dtype == tl.bfloat16 else 1
    stacked = tl.arange(0, HALVES * K_BLOCK)[:, None]
    phi_rows = (stacked // K_BLOCK * K + stacked % K_BLOCK) * (N * H)
    projected = tl.zeros((HALVES * K_BLOCK, ROWS), tl.float32)
    squares = tl.zeros((ROWS, BLOCK), tl.float32)

    last = tl.minimum((split + 1) * split_blocks, tl.cdiv(H, BLOCK))
    for block in tl.range(split * split_blocks, last, num_stages=STAGES):
        columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = live & ((columns < H) | (H % BLOCK == 0))
        sources = load_each(residual + tokens * (N * H) + columns, N, H, mask)
        if previous_output is not None:
            output = load(previous_output + tokens * H + columns, mask)
        rounded: tl.tuple = ()
        streams: tl.tuple = ()
        for i in tl.static_range(N):
            stream = sources[i]
            if previous_output is not None:
                stream = combine(mix, i, N, sources) + post[i] * output
            rounded += (narrow(stream, dtype),)
            streams += (widen(rounded[i]),)
            squares += streams[i] * streams[i]
        if packed_phi is not None:
            # `GROUP` streams share one product, with their blocks side by side.
            wide = tl.arange(0, GROUP * BLOCK)[None, :]
            phi_columns = block * BLOCK + wide % BLOCK
            phi_mask = (stacked % K_BLOCK < K) & ((phi_columns < H) | (H % BLOCK == 0))
            for first in tl.static_range(0, N, GROUP):
                phi_offsets = phi_rows + (first + wide // BLOCK) * H + phi_columns
                phi = tl.load(packed_phi + phi_offsets, phi_mask, 0.0)
                flat = side_by_side(rounded, first, GROUP)
                projected = dot(phi, tl.trans(flat), projected, dtype)
        if previous_output is not None:
            for i in tl.static_range(N):
                tl.store(new_residual + tokens * (N * H) + columns + i * H, rounded[i], mask)
        if previous_pre_mix is not None:
            store(block_input + tokens * H + columns, combine(pre, 0, 1, streams), mask)

    if packed_phi is not None:
        projected = tl.sum(tl.reshape(tl.trans(projected), (ROWS, HALVES, K_BLOCK)), 1)
        sums = projection_sums + (split.to(tl.int64) * num_tokens + tokens) * (K + 1)
        logits = tl.arange(0, K_BLOCK)[None, :]
        tl.store(sums + logits, projected, live & (logits < K))
        tl.store(sums + K, tl.sum(squares, 1, keep_dims=True), live)


@triton.jit
def block_input_kernel(
    streams: tl.tensor,
    pre_mix: tl.tensor,
    norm_weight: tl.tensor,
    block_input: tl.tensor,
    statistics: tl.tensor,
    norm_eps: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    SHIFTED: tl.constexpr,
) -> None:
    """The classic form's input mix, and the RMSNorm, with one token held in registers."""
    # The last tokens go first: their streams may still be in L2.
    token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(H))
    mask = columns < H
    if SHIFTED:
        summed = load(block_input + token * H + columns, mask)
    else:
        pre = load_each(pre_mix + token * N, N, 1, True)
        summed = combine(pre, 0, 1, load_each(streams + token * (N * H) + columns, N, H, mask))
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(summed * summed) / H + norm_eps)
        tl.store(statistics + token * (K + 2) + K + 1, scale)
        summed = summed * scale * load(norm_weight + columns, mask)
    store(block_input + token * H + columns, summed, mask)
