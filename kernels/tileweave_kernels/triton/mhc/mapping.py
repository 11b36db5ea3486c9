"""From a token's projection to its mixes, and back. `tiles` explains the names.

Tiles are [ROWS, N, 1] for the pre and post mixes and [ROWS, N, N] for the residual mix, with N
padded to a power of two.
"""

import triton
import triton.language as tl

from tileweave_kernels.triton.mhc.tiles import load, store, store_halves, sum_shares

_SEGMENT = tl.constexpr(10)
"""The most Sinkhorn iterations whose results the backward holds in registers at once."""


@triton.jit
def _part(PART: tl.constexpr, N: tl.constexpr) -> tl.tuple:
    """Indices within the pre (0), post (1) or residual (2) mix, and which of them are real."""
    lanes = tl.arange(0, triton.next_power_of_2(N))
    rows, columns = lanes[None, :, None], lanes[None, None, :]
    if PART == 2:
        return rows * N + columns, (rows < N) & (columns < N)
    else:
        return rows, rows < N


@triton.jit
def _projection_scale(
    square_sum: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, EPS_INSIDE_SQRT: tl.constexpr
) -> tl.tuple:
    """The factor that normalises the projection, and its gradient to a stream value x, over x."""
    if EPS_INSIDE_SQRT:
        scale = tl.rsqrt(square_sum / WIDTH + eps)
        return scale, scale * scale * scale / -WIDTH
    else:
        rms = tl.sqrt(square_sum / WIDTH)
        scale = 1 / (rms + eps)
        return scale, tl.where(rms > 0, scale * scale / (tl.where(rms > 0, rms, 1) * -WIDTH), 0)


@triton.jit
def _gates(logits: tl.tensor) -> tl.tuple:
    """The sigmoid and its derivative, neither of which overflows or cancels."""
    small = tl.exp(-tl.abs(logits))
    large = 1 / (1 + small)
    return tl.where(logits >= 0, large, small * large), small * large * large


@triton.jit
def _softmax(logits: tl.tensor, real: tl.tensor) -> tl.tensor:
    logits = tl.where(real, logits, -3e38)
    powers = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    return tl.where(real, powers / tl.sum(powers, 2, keep_dims=True), 0)


@triton.jit
def _divide(
    matrix: tl.tensor, AXIS: tl.constexpr, active: tl.tensor, hc_eps: tl.tensor, N: tl.constexpr
) -> tl.tuple:
    """Half an iteration, or nothing if not `active`. Also returns the factor it applied."""
    divisor = tl.sum(matrix, AXIS, keep_dims=True) + hc_eps
    if triton.next_power_of_2(N) > N:
        divisor = tl.where(divisor == 0, 1, divisor)
    factor = tl.where(active, 1 / divisor, 1)
    return matrix * factor, factor


@triton.jit
def _sinkhorn(
    matrix: tl.tensor, num_iters: tl.tensor, hc_eps: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """The softmax has taken the place of the first iteration's division by row sums."""
    for iteration in range(num_iters):
        matrix = _divide(matrix, 2, iteration > 0, hc_eps, N)[0]
        matrix = _divide(matrix, 1, True, hc_eps, N)[0]
    return matrix


@triton.jit
def _sinkhorn_grad(
    grad: tl.tensor, start: tl.tensor, hc_eps: tl.tensor, NUM_ITERS: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """Walks back a segment at a time, recomputing each from `start`."""
    LENGTH: tl.constexpr = min(NUM_ITERS, _SEGMENT)
    NUM_SEGMENTS: tl.constexpr = (NUM_ITERS + LENGTH - 1) // LENGTH
    real = _part(2, N)[1]
    for done in range(NUM_SEGMENTS):
        first = (NUM_SEGMENTS - 1 - done) * LENGTH
        matrix = _sinkhorn(start, first, hc_eps, N)
        history: tl.tuple = ()
        for half in tl.static_range(2 * LENGTH):
            active = (2 * first + half > 0) & (2 * first + half < 2 * NUM_ITERS)
            matrix, factor = _divide(matrix, 2 - half % 2, active, hc_eps, N)
            history += ((matrix, factor, active),)
        for half in tl.static_range(2 * LENGTH - 1, -1, -1):
            matrix, factor, active = history[half]
            along = tl.sum(grad * matrix, 2 - half % 2, keep_dims=True)
            grad = (grad - tl.where(active, along, 0)) * factor
            if triton.next_power_of_2(N) > N:
                # The padding's factor is 1 / hc_eps, which would overflow within a few iterations.
                grad = tl.where(real, grad, 0)
    return grad


@triton.jit(do_not_specialize=["num_tokens", "num_splits"])
def mapping_kernel(
    projection_sums: tl.tensor,
    alpha: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    pre_mix: tl.tensor,
    post_mix: tl.tensor,
    residual_mix: tl.tensor,
    num_tokens: tl.tensor,
    num_splits: tl.tensor,
    hc_eps: tl.tensor,
    projection_eps: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    NUM_ITERS: tl.constexpr,
    EPS_INSIDE_SQRT: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    live = tokens < num_tokens
    sums, stride = projection_sums + tokens * (K + 1), num_tokens.to(tl.int64) * (K + 1)
    square_sum = sum_shares(sums + K, live, num_splits, stride)
    parts: tl.tuple = ()
    for part in tl.static_range(3):
        index, real = _part(part, N)
        parts += (sum_shares(sums + part * N + index, live & real, num_splits, stride),)
    tl.store(statistics + tokens * (K + 2) + K, square_sum, live)
    scale = _projection_scale(square_sum, projection_eps, N * H, EPS_INSIDE_SQRT)[0]

    for part in tl.static_range(3):
        index, real = _part(part, N)
        mask, projected = live & real, parts[part]
        tl.store(statistics + tokens * (K + 2) + part * N + index, projected, mask)
        logits = tl.load(alpha + part) * (projected * scale) + load(bias + part * N + index, real)
        if part == 0:
            store(pre_mix + tokens * N + index, _gates(logits)[0] + hc_eps, mask)
        elif part == 1:
            store(post_mix + tokens * N + index, 2 * _gates(logits)[0], mask)
        else:
            matrix = tl.where(real, _softmax(logits, real) + hc_eps, 0)
            matrix = _sinkhorn(matrix, NUM_ITERS, hc_eps, N)
            store(residual_mix + tokens * (N * N) + index, matrix, mask)


@triton.jit
def _load_grad(grad: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if grad is None:
        return tl.zeros(mask.shape, tl.float32)
    else:
        return load(grad + offsets, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def mapping_grad_kernel(
    grad_pre_mix: tl.tensor,
    grad_post_mix: tl.tensor,
    grad_residual_mix: tl.tensor,
    pre_sums: tl.tensor,
    statistics: tl.tensor,
    alpha: tl.tensor,
    bias: tl.tensor,
    grad_projected: tl.tensor,
    stream_gain: tl.tensor,
    logit_sums: tl.tensor,
    num_tokens: tl.tensor,
    hc_eps: tl.tensor,
    projection_eps: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    K_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    NUM_ITERS: tl.constexpr,
    EPS_INSIDE_SQRT: tl.constexpr,
) -> None:
    """Writes `grad_projected` [T, halves, K_BLOCK], and `logit_sums` [tasks, 2, K].

    The latter holds this task's share of the gradients of bias and, logit by logit, of alpha.
    """
    task = tl.program_id(0).to(tl.int64)
    tokens = task * ROWS + tl.arange(0, ROWS)[:, None, None]
    live = tokens < num_tokens
    square_sum = tl.load(statistics + tokens * (K + 2) + K, live, 1.0)
    scale, slope = _projection_scale(square_sum, projection_eps, N * H, EPS_INSIDE_SQRT)
    HALVES: tl.constexpr = 2 if grad_projected.dtype.element_ty == tl.bfloat16 else 1
    grad_rows = grad_projected + tokens * (HALVES * K_BLOCK)
    grad_scale = tl.zeros((ROWS, 1, 1), tl.float32)

    for part in tl.static_range(3):
        index, real = _part(part, N)
        mask, logit = live & real, part * N + index
        projected = load(statistics + tokens * (K + 2) + logit, mask)
        gate = tl.load(alpha + part)
        logits = gate * (projected * scale) + load(bias + logit, real)
        if part == 0:
            grad = _load_grad(grad_pre_mix, tokens * N + index, mask)
            grad = (grad + _load_grad(pre_sums, tokens * N + index, mask)) * _gates(logits)[1]
        elif part == 1:
            grad = 2 * _load_grad(grad_post_mix, tokens * N + index, mask) * _gates(logits)[1]
        else:
            grad = _load_grad(grad_residual_mix, tokens * (N * N) + index, mask)
            probabilities = _softmax(logits, real)
            start = tl.where(real, probabilities + hc_eps, 0)
            grad = tl.where(mask, _sinkhorn_grad(grad, start, hc_eps, NUM_ITERS, N), 0)
            grad = probabilities * (grad - tl.sum(grad * probabilities, 2, keep_dims=True))
        store_halves(grad_rows + logit, K_BLOCK, grad * gate * scale, mask)
        products = grad * projected
        grad_scale += gate * tl.sum(tl.sum(products, 2, keep_dims=True), 1, keep_dims=True)
        sums = logit_sums + task * (2 * K) + logit
        tl.store(sums, tl.sum(grad, 0, keep_dims=True), real)
        tl.store(sums + K, tl.sum(products * scale, 0, keep_dims=True), real)

    tl.store(stream_gain + tokens, grad_scale * slope, live)
    padding = tl.arange(0, HALVES * K_BLOCK)[None, None, :]
    tl.store(grad_rows + padding, 0.0, live & (padding % K_BLOCK >= K))
