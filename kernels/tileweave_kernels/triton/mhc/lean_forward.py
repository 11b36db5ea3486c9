"""The forward kernel that only an `sm90_lean` plan has. `tiles` explains the names."""

import triton
import triton.language as tl

from tileweave_kernels.triton.mhc.forward import streams_kernel
from tileweave_kernels.triton.mhc.mapping import mapping_kernel
from tileweave_kernels.triton.mhc.tiles import (
    combine,
    load,
    load_each,
    narrow,
    paired,
    pushed,
    store,
    unpaired,
)


@triton.jit(do_not_specialize=["num_tokens"])
def rows_kernel(
    previous_output: tl.tensor,
    residual: tl.tensor,
    previous_pre_mix: tl.tensor,
    previous_post_mix: tl.tensor,
    previous_residual_mix: tl.tensor,
    packed_phi: tl.tensor,
    alpha: tl.tensor,
    bias: tl.tensor,
    norm_weight: tl.tensor,
    streams: tl.tensor,
    statistics: tl.tensor,
    pre_mix: tl.tensor,
    post_mix: tl.tensor,
    residual_mix: tl.tensor,
    block_input: tl.tensor,
    projection_sums: tl.tensor,
    num_tokens: tl.tensor,
    hc_eps: tl.tensor,
    norm_eps: tl.tensor,
    projection_eps: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    K_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    NUM_ITERS: tl.constexpr,
    EPS_INSIDE_SQRT: tl.constexpr,
) -> None:
    """A whole forward for a few tokens, with one stream's worth of them held in registers."""
    HELD: tl.constexpr = H // BLOCK
    held = streams_kernel(
        previous_output,
        residual,
        previous_pre_mix,
        previous_post_mix,
        previous_residual_mix,
        packed_phi,
        streams,
        None,
        projection_sums,
        num_tokens,
        1,
        HELD,
        N,
        H,
        K,
        K_BLOCK,
        ROWS,
        BLOCK,
        STAGES,
        N,
        HELD,
    )
    tl.debug_barrier()
    mapping_kernel(
        projection_sums,
        alpha,
        bias,
        statistics,
        pre_mix,
        post_mix,
        residual_mix,
        num_tokens,
        1,
        hc_eps,
        projection_eps,
        N,
        H,
        K,
        ROWS,
        NUM_ITERS,
        EPS_INSIDE_SQRT,
    )
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = tokens < num_tokens
    if previous_pre_mix is None:
        tl.debug_barrier()
        pre = load_each(pre_mix + tokens * N, N, 1, live)
        for block in tl.range(HELD, num_stages=3, loop_unroll_factor=2):
            columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
            others = load_each(streams + tokens * (N * H) + columns + H, N - 1, H, live)
            summed = pre[0] * unpaired(held[0]) + combine(pre, 1, 1, others)
            held = pushed(held, paired(narrow(summed, tl.bfloat16)))

    if norm_weight is not None:
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for index in tl.static_range(HELD):
            tile = unpaired(held[index])
            squares += tile * tile
        scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / H + norm_eps)
        tl.store(statistics + tokens * (K + 2) + K + 1, scale, live)
    for block in tl.range(HELD, num_stages=2, loop_unroll_factor=4):
        columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        tile, held = unpaired(held[0]), pushed(held, held[0])
        if norm_weight is not None:
            tile = tile * scale * load(norm_weight + columns, True)
        store(block_input + tokens * H + columns, tile, live)
