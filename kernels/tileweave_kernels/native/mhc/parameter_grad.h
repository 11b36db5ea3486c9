// The parameters' gradients: each task's own sums, and then their total, in the tasks' order.
#pragma once

#include "../workers.h"
#include "state.h"

namespace tileweave::mhc {

inline void clear_sums(const State& s, Index row) {
  for (const Matrix& sums : {s.phi_sums, s.norm_weight_sums, s.alpha_sums, s.bias_sums}) {
    std::fill_n(sums.at<float>(row), sums.row_stride, 0.0F);
  }
}

inline void phi_grad(const State& s, const Tile& tile, Index row) {
  float* by_logit = tile.grad_logits + kTile * s.num_logits;
  transpose(tile.grad_logits, tile.count, s.num_logits, by_logit);
  mix(by_logit, {tile.streams, tile.count, tile.stride}, s.flat, s.phi_sums.at<float>(row),
      s.num_logits, s.flat, true);
}

inline void parameter_sum(const State& s, const Task& task) {
  std::vector<float> total;
  const auto add_up = [&](const Matrix& sums, const Matrix& grad, Index first, Index count) {
    total.assign(count, 0);
    for (Index row = 0; row < ceil_div(s.num_tokens, s.rows); ++row) {
      add_scaled(total.data(), 1, sums.at<float>(row, first), count);
    }
    grad.from(0, first).store(0, total.data(), count);
  };
  const Index first = task.column * s.columns;
  const Index count = std::min(s.columns, s.hidden - first);
  for (Index stream = 0; stream < s.num_logits * s.n; ++stream) {
    add_up(s.phi_sums, s.grad_phi, stream * s.hidden + first, count);
  }
  if (s.grad_norm_weight) {
    add_up(s.norm_weight_sums, s.grad_norm_weight, first, count);
  }
  if (task.column == 0) {
    add_up(s.alpha_sums, s.grad_alpha, 0, 3);
    add_up(s.bias_sums, s.grad_bias, 0, s.num_logits);
  }
}

}  // namespace tileweave::mhc
