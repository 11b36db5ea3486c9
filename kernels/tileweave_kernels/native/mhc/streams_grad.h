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

inline void input_mix_grad(const State& s, const Tile& tile, Index line, Index row) {
  const Index token = tile.first + line;
  const float* streams = tile.streams + line * tile.stride;
  float* grad = tile.previous;
  s.grad_block_input.load(token, grad, s.hidden);
  if (s.norm_weight.empty()) {
    s.pre.load(token, tile.coefficients, s.n);
  } else {
    input_mix(s, tile, token, streams, tile.mixed);
    norm_grad(s, token, row, tile.mixed, grad);
  }
  float* pre_sums = tile.pre_sums + line * s.n;
  for (Index stream = 0; stream < s.n; ++stream) {
    const Index at = line * tile.stride + stream * s.hidden;
    pre_sums[stream] = dot(grad, tile.streams + at, s.hidden);
    add_scaled(tile.grad_streams + at, tile.coefficients[stream], grad, s.hidden);
  }
  if (s.grad_previous.pre) {
    s.grad_previous.pre.store(token, pre_sums, s.n);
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
    for (Index line = 0; line < tile.count; ++line) {
      float* grad = tile.grad_streams + line * tile.stride;
      if (s.grad_new_residual) {
        s.grad_new_residual.load(tile.first + line, grad, s.flat);
      } else {
        std::fill_n(grad, s.flat, 0.0F);
      }
      if (s.grad_block_input) {
        s.streams.load(tile.first + line, tile.streams + line * tile.stride, s.flat);
        input_mix_grad(s, tile, line, task.row);
      }
    }
    if (s.phi) {
      for (Index line = 0; line < tile.count; line += kLanes) {
        mapping.backward(tile, line, task.row);
      }
      phi_grad(s, tile, task.row);
      mix(tile.grad_logits, {s.phi, s.num_logits, s.flat}, s.flat, tile.grad_streams, tile.count,
          tile.stride, true);
    }
    for (Index line = 0; line < tile.count; ++line) {
      float* grad = tile.grad_streams + line * tile.stride;
      if (s.phi) {
        add_scaled(grad, tile.gains[line], tile.streams + line * tile.stride, s.flat);
      }
      post_mix_grad(s, tile, tile.first + line, grad);
    }
  });
}

}  // namespace tileweave::mhc
