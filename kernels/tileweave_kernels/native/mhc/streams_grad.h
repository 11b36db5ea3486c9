// The backward's steps toward the streams. A task takes each tile of its tokens through them all.
#pragma once

#include "forward.h"
#include "parameter_grad.h"

namespace tileweave::mhc {

// Turns the gradient of the block's input into that of v, and adds to the norm weight's.
inline void norm_grad(const State& s, Index token, Index row, float* v, float* grad) {
  const Vec scale(s.norm_scale(token));
  auto* sums = s.norm_weight_sums.at<float>(row);
  each_vector(s.hidden, [&](Index at, Index lanes) {
    const Vec normalised = load_vector(v + at, lanes) * scale;
    const Vec given = load_vector(grad + at, lanes);
    at::vec::fmadd(given, normalised, load_vector(sums + at, lanes)).store(sums + at, lanes);
    (given * load_vector(&s.norm_weight[at], lanes) * scale).store(grad + at, lanes);
    normalised.store(v + at, lanes);
  });
  add_scaled(grad, -dot(grad, v, s.hidden) / static_cast<float>(s.hidden), v, s.hidden);
}

// Leaves the gradient of v in the tile, and its products with the streams in `pre_sums`.
inline void pre_grad(const State& s, const Tile& tile, Index line, Index row) {
  const Index token = tile.first + line;
  float* streams = tile.streams + line * tile.stride;
  float* grad = tile.grad_v + line * s.hidden;
  s.streams.load(token, streams, s.flat);
  s.grad_block_input.load(token, grad, s.hidden);
  prefetch_next(s, s.streams, token, s.flat);
  if (!s.norm_weight.empty()) {
    input_mix(s, tile, token, streams, tile.mixed);
    norm_grad(s, token, row, tile.mixed, grad);
  }
  float* pre_sums = tile.pre_sums + line * s.n;
  for (Index stream = 0; stream < s.n; ++stream) {
    pre_sums[stream] = dot(grad, streams + stream * s.hidden, s.hidden);
  }
  if (s.grad_previous.pre) {
    s.grad_previous.pre.store(token, pre_sums, s.n);
  }
}

// Adds, to the gradient that the caller gave for a token's streams, that of all their readers here.
inline void sum_streams_grad(const State& s, const Tile& tile, Index line, float* grad) {
  if (s.grad_new_residual) {
    s.grad_new_residual.load(tile.first + line, grad, s.flat);
  } else {
    std::fill_n(grad, s.flat, 0.0F);
  }
  if (!s.grad_block_input) {
    return;
  }
  s.pre.load(tile.first + line, tile.coefficients, s.n);
  const float* grad_v = tile.grad_v + line * s.hidden;
  for (Index stream = 0; stream < s.n; ++stream, grad += s.hidden) {
    const Vec pre(tile.coefficients[stream]);
    const Vec gain(s.phi ? tile.gains[line] : 0);
    const float* values = tile.streams + line * tile.stride + stream * s.hidden;
    const float* projected = tile.grad_streams + (values - tile.streams);
    each_vector(s.hidden, [=, projects = s.phi != nullptr](Index at, Index lanes) {
      Vec sum = at::vec::fmadd(pre, load_vector(grad_v + at, lanes), load_vector(grad + at, lanes));
      if (projects) {
        sum = sum + at::vec::fmadd(gain, load_vector(values + at, lanes),
                                   load_vector(projected + at, lanes));
      }
      sum.store(grad + at, lanes);
    });
  }
}

inline void post_mix_grad(const State& s, const Tile& tile, Index token, const float* grad) {
  if (!s.previous_output) {
    s.grad_residual.store(token, grad, s.flat);
    return;
  }
  load_previous(s, tile, token);
  const Rows grads{grad, s.n, s.hidden};
  mix(tile.coefficients, grads, s.hidden, tile.mixed, s.n + 1, s.hidden);
  s.grad_residual.store(token, tile.mixed, s.flat);
  s.grad_previous_output.store(token, tile.mixed + s.flat, s.hidden);
  prefetch_next(s, s.grad_new_residual, token, s.flat);
  float* sums = tile.coefficients + s.n * (s.n + 1);
  cross(grads, {tile.previous, s.n + 1, s.hidden}, s.hidden, sums, s.n + 1);
  transpose(sums, s.n, s.n + 1, tile.coefficients);
  s.grad_previous.residual.store(token, tile.coefficients, s.n * s.n);
  s.grad_previous.post.store(token, tile.coefficients + s.n * s.n, s.n);
}

inline void boundary_grad(const State& s, const Task& task) {
  Tile tile = Tile::of_this_thread(s);
  Mapping mapping(s);
  if (s.phi && task.row * s.rows < s.num_tokens) {
    clear_sums(s, task.row);
  }
  tile.for_task(s, task.row, [&] {
    for (Index line = 0; s.grad_block_input && line < tile.count; ++line) {
      pre_grad(s, tile, line, task.row);
    }
    if (s.phi) {
      for (Index line = 0; line < tile.count; line += kLanes) {
        mapping.backward(tile, line, task.row);
      }
      phi_grad(s, tile, task.row);
      mix(tile.grad_logits, {s.phi, s.num_logits, s.flat}, s.flat, tile.grad_streams, tile.count,
          tile.stride);
    }
    for (Index line = 0; line < tile.count; ++line) {
      sum_streams_grad(s, tile, line, tile.token_grad);
      post_mix_grad(s, tile, tile.first + line, tile.token_grad);
    }
  });
}

}  // namespace tileweave::mhc
