// The parameters' gradients: each task's own sums, and then their total, in the tasks' order.
#pragma once

#include "../workers.h"
#include "buffers.h"

namespace tileweave::mhc {

inline void clear_sums(const Buffers& b, Index row) {
  for (const Matrix& sums : {b.phi_sums, b.norm_weight_sums, b.alpha_sums, b.bias_sums}) {
    std::fill_n(sums.at<float>(row), sums.row_stride, 0.0F);
  }
}

inline void phi_grad(const Buffers& b, const Tile& tile, Index row) {
  float* by_logit = tile.grad_logits + kTile * b.num_logits;
  transpose(tile.grad_logits, tile.count, b.num_logits, by_logit);
  mix(by_logit, {tile.streams, tile.count, tile.stride}, b.flat, b.phi_sums.at<float>(row),
      b.num_logits, b.flat, true);
}

inline void parameter_sum(const Buffers& b, const Task& task) {
  std::vector<float> total;
  const auto add_up = [&](const Matrix& sums, const Matrix& grad, Index first, Index count) {
    total.assign(count, 0);
    for (Index row = 0; row < ceil_div(b.num_tokens, b.rows); ++row) {
      add_scaled(total.data(), 1, sums.at<float>(row, first), count);
    }
    grad.from(0, first).store(0, total.data(), count);
  };
  const Index first = task.column * b.columns;
  const Index count = std::min(b.columns, b.hidden - first);
  for (Index stream = 0; stream < b.num_logits * b.n; ++stream) {
    add_up(b.phi_sums, b.grad_phi, stream * b.hidden + first, count);
  }
  if (b.grad_norm_weight) {
    add_up(b.norm_weight_sums, b.grad_norm_weight, first, count);
  }
  if (task.column == 0) {
    add_up(b.alpha_sums, b.grad_alpha, 0, 3);
    add_up(b.bias_sums, b.grad_bias, 0, b.num_logits);
  }
}

}  // namespace tileweave::mhc
