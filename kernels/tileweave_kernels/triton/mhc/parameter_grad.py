"""The backward's passes that own columns and sum over tokens. `tiles` explains the names."""

import triton
import triton.language as tl

from tileweave_kernels.triton.device import finished
from tileweave_kernels.triton.mhc.tiles import (
    combine,
    dot,
    load,
    load_each,
    store,
    sum_shares,
    task_tile,
    widen,
    zeros_each,
)


@triton.jit(do_not_specialize=["num_tokens", "range_blocks"])
def parameter_grad_kernel(
    grad_block_input: tl.tensor,
    streams: tl.tensor,
    pre: tl.tensor,
    norm_weight: tl.tensor,
    statistics: tl.tensor,
    grad_projected: tl.tensor,
    phi_sums: tl.tensor,
    norm_weight_sums: tl.tensor,
    overlap_sums: tl.tensor,
    num_tokens: tl.tensor,
    range_blocks: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    K_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One range of tokens' share of the gradients of phi and of the norm's weight.

    The same read gives `overlap_sums`, [column tiles, T]: these columns' share of the normalised
    sum of the streams dotted with its gradient, which the RMSNorm's backward needs.
    """
    dtype: tl.constexpr = streams.dtype.element_ty
    HALVES: tl.constexpr = 2 if dtype == tl.bfloat16 else 1
    row, column = task_tile(tl.cdiv(H, COLUMNS))
    columns = column * COLUMNS + tl.arange(0, COLUMNS)
    inside = (columns < H) | (H % COLUMNS == 0)
    logits = tl.arange(0, K_BLOCK)[None, :]
    sums = zeros_each(N, COLUMNS, K_BLOCK)
    if norm_weight is not None:
        weight = load(norm_weight + columns, inside)
        weight_sums = tl.zeros((BLOCK, COLUMNS), tl.float32)

    first = row * range_blocks * BLOCK
    num_blocks = tl.minimum(range_blocks, tl.cdiv(num_tokens - first, BLOCK).to(tl.int32))
    for block in tl.range(num_blocks, num_stages=STAGES):
        tokens = first + block * BLOCK + tl.arange(0, BLOCK)[:, None]
        live = tokens < num_tokens
        mask = live & inside
        halves: tl.tuple = ()
        for half in tl.static_range(HALVES):
            halves += (
                tl.load(grad_projected + (tokens * HALVES + half) * K_BLOCK + logits, live, 0.0),
            )
        tiles: tl.tuple = ()
        totals: tl.tuple = ()
        for i in tl.static_range(N):
            stream = tl.load(streams + tokens * (N * H) + columns + i * H, mask, 0.0)
            total = sums[i]
            for half in tl.static_range(HALVES):
                total = dot(tl.trans(stream), halves[half], total, dtype)
            if i == N - 1 and norm_weight is not None:
                # Triton refills in this same step a buffer that it also reads into registers.
                total = finished(total)
            tiles += (widen(stream),)
            totals += (total,)
        sums = totals
        if norm_weight is not None:
            summed = combine(load_each(pre + tokens * N, N, 1, live), 0, 1, tiles)
            scale = load(statistics + tokens * (K + 2) + K + 1, live)
            products = summed * scale * load(grad_block_input + tokens * H + columns, mask)
            weight_sums += products
            share = tl.sum(products * weight, 1, keep_dims=True)
            tl.store(overlap_sums + column.to(tl.int64) * num_tokens + tokens, share, live)

    for i in tl.static_range(N):
        offsets = ((row * K + logits) * N + i) * H + columns[:, None]
        tl.store(phi_sums + offsets, sums[i], inside[:, None] & (logits < K))
    if norm_weight is not None:
        tl.store(norm_weight_sums + row * H + columns, tl.sum(weight_sums, 0), inside)


@triton.jit
def _sum_logits(
    logit_sums: tl.tensor,
    num_shares: tl.tensor,
    grad_alpha: tl.tensor,
    grad_bias: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    K_BLOCK: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = 8192 // K_BLOCK
    logits = tl.arange(0, K_BLOCK)
    biases = tl.zeros((HEIGHT, K_BLOCK), tl.float32)
    alphas = tl.zeros((HEIGHT, K_BLOCK), tl.float32)
    for start in range(0, num_shares, HEIGHT):
        shares = start + tl.arange(0, HEIGHT)[:, None]
        pointers = logit_sums + shares.to(tl.int64) * (2 * K) + logits
        mask = (shares < num_shares) & (logits < K)
        biases += tl.load(pointers, mask, 0.0)
        alphas += tl.load(pointers + K, mask, 0.0)
    tl.store(grad_bias + logits, tl.sum(biases, 0), logits < K)
    by_logit, parts = tl.sum(alphas, 0), tl.minimum(logits // N, 2)
    for part in tl.static_range(3):
        tl.store(grad_alpha + part, tl.sum(tl.where(parts == part, by_logit, 0)))


@triton.jit(do_not_specialize=["num_ranges", "num_logit_sums"])
def parameter_sum_kernel(
    phi_sums: tl.tensor,
    norm_weight_sums: tl.tensor,
    logit_sums: tl.tensor,
    grad_phi: tl.tensor,
    grad_alpha: tl.tensor,
    grad_bias: tl.tensor,
    grad_norm_weight: tl.tensor,
    num_ranges: tl.tensor,
    num_logit_sums: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    K_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the shares of every parameter's gradient, always in the same order."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for first in range(0, K * N, BLOCK):
        rows = first + tl.arange(0, BLOCK)[:, None]
        offsets, mask = rows * H + columns, (rows < K * N) & (columns < H)
        total = sum_shares(phi_sums + offsets, mask, num_ranges, K * N * H)
        tl.store(grad_phi + offsets, total, mask)
    if grad_norm_weight is not None:
        weight_total = sum_shares(norm_weight_sums + columns, columns < H, num_ranges, H)
        store(grad_norm_weight + columns, weight_total, columns < H)
    if tl.program_id(0) == 0:
        _sum_logits(logit_sums, num_logit_sums, grad_alpha, grad_bias, N, K, K_BLOCK)
