// The backward's steps toward the streams. A task takes each tile of its tokens through them all.
#pragma once

#include "forward.h"
#include "parameter_grad.h"

namespace tileweave::mhc {

// Turns the gradient of the block's input into that of v, and adds to the norm weight'b.
inline void norm_grad(const Buffers& b, Index token, Index row, float* v, float* grad) {
  const Vec scale(b.norm_scale(token));
  auto* sums = b.norm_weight_sums.at<float>(row);
  each_vector(b.hidden, [&](Index at, Index lanes) {
    const Vec normalised = load_vector(v + at, lanes) * scale;
    const Vec given = load_vector(grad + at, lanes);
    at::vec::fmadd(given, normalised, load_vector(sums + at, lanes)).store(sums + at, lanes);
    (given * load_vector(&b.norm_weight[at], lanes) * scale).store(grad + at, lanes);
    normalised.store(v + at, lanes);
  });
  add_scaled(grad, -dot(grad, v, b.hidden) / static_cast<float>(b.hidden), v, b.hidden);
}

// Leaves the gradient of v in the tile, and its products with the streams in `pre_sums`.
inline void pre_grad(const Buffers& b, const Tile& tile, Index line, Index row) {
  const Index token = tile.first + line;
  float* streams = tile.streams + line * tile.stride;
  float* grad = tile.grad_v + line * b.hidden;
  b.streams.load(token, streams, b.flat);
  b.grad_block_input.load(token, grad, b.hidden);
  prefetch_next(b, b.streams, token, b.flat);
  if (!b.norm_weight.empty()) {
    input_mix(b, tile, token, streams, tile.mixed);
    norm_grad(b, token, row, tile.mixed, grad);
  }
  float* pre_sums = tile.pre_sums + line * b.n;
  for (Index stream = 0; stream < b.n; ++stream) {
    pre_sums[stream] = dot(grad, streams + stream * b.hidden, b.hidden);
  }
  if (b.grad_previous.pre) {
    b.grad_previous.pre.store(token, pre_sums, b.n);
  }
}

// Adds, to the gradient that the caller gave for a token's streams, that of all their readers here.
inline void sum_streams_grad(const Buffers& b, const Tile& tile, Index line, float* grad) {
  if (b.grad_new_residual) {
    b.grad_new_residual.load(tile.first + line, grad, b.flat);
  } else {
    std::fill_n(grad, b.flat, 0.0F);
  }
  if (!b.grad_block_input) {
    return;
  }
  b.pre.load(tile.first + line, tile.coefficients, b.n);
  const float* grad_v = tile.grad_v + line * b.hidden;
  for (Index stream = 0; stream < b.n; ++stream, grad += b.hidden) {
    const Vec pre(tile.coefficients[stream]);
    const Vec gain(b.phi ? tile.gains[line] : 0);
    const float* values = tile.streams + line * tile.stride + stream * b.hidden;
    const float* projected = tile.grad_streams + (values - tile.streams);
    each_vector(b.hidden, [=, projects = b.phi != nullptr](Index at, Index lanes) {
      Vec sum = at::vec::fmadd(pre, load_vector(grad_v + at, lanes), load_vector(grad + at, lanes));
      if (projects) {
        sum = sum + at::vec::fmadd(gain, load_vector(values + at, lanes),
                                   load_vector(projected + at, lanes));
      }
      sum.store(grad + at, lanes);
    });
  }
}

inline void post_mix_grad(const Buffers& b, const Tile& tile, Index token, const float* grad) {
  if (!b.previous_output) {
    b.grad_residual.store(token, grad, b.flat);
    return;
  }
  load_previous(b, tile, token);
  const Rows grads{grad, b.n, b.hidden};
  mix(tile.coefficients, grads, b.hidden, tile.mixed, b.n + 1, b.hidden);
  b.grad_residual.store(token, tile.mixed, b.flat);
  b.grad_previous_output.store(token, tile.mixed + b.flat, b.hidden);
  prefetch_next(b, b.grad_new_residual, token, b.flat);
  float* sums = tile.coefficients + b.n * (b.n + 1);
  cross(grads, {tile.previous, b.n + 1, b.hidden}, b.hidden, sums, b.n + 1);
  transpose(sums, b.n, b.n + 1, tile.coefficients);
  b.grad_previous.residual.store(token, tile.coefficients, b.n * b.n);
  b.grad_previous.post.store(token, tile.coefficients + b.n * b.n, b.n);
}

inline void boundary_grad(const Buffers& b, const Task& task) {
  Tile tile = Tile::of_this_thread(b);
  Mapping mapping(b);
  if (b.phi && task.row * b.rows < b.num_tokens) {
    clear_sums(b, task.row);
  }
  tile.for_task(b, task.row, [&] {
    for (Index line = 0; b.grad_block_input && line < tile.count; ++line) {
      pre_grad(b, tile, line, task.row);
    }
    if (b.phi) {
      for (Index line = 0; line < tile.count; line += kLanes) {
        mapping.backward(tile, line, task.row);
      }
      phi_grad(b, tile, task.row);
      mix(tile.grad_logits, {b.phi, b.num_logits, b.flat}, b.flat, tile.grad_streams, tile.count,
          tile.stride);
    }
    for (Index line = 0; line < tile.count; ++line) {
      sum_streams_grad(b, tile, line, tile.token_grad);
      post_mix_grad(b, tile, tile.first + line, tile.token_grad);
    }
  });
}

}  // namespace tileweave::mhc
