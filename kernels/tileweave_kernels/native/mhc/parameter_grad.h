// The parameters' gradients: each task's own sums, and then their total, in the tasks' order.
#pragma once

#include "../multiply.h"
#include "../workers.h"
#include "buffers.h"

namespace tileweave::mhc {

inline void clear_sums(const Buffers& b, Index row) {
  for (const Matrix& sums : {b.norm_weight_sums, b.alpha_sums, b.bias_sums}) {
    std::fill_n(sums.at<float>(row), sums.row_stride, 0.0F);
  }
}

// The tasks on parameters share phi's columns as they share the hidden size.
inline Span phi_columns(const Buffers& b, const Task& task) {
  return part(task.column, b.n * b.columns, b.flat);
}

inline void phi_grad(const Buffers& b, const Task& task) {
  const Span tokens = part(task.row, b.phi_rows, b.num_tokens), all = phi_columns(b, task);
  for (Index at = 0; tokens.count > 0 && at < all.count; at += Multiplier::kMostColumns) {
    const Index first = all.first + at, count = std::min(Multiplier::kMostColumns, all.count - at);
    const Factor streams{b.streams.from(tokens.first, first), true};
    const Matrix sums = dense(b.phi_sums.at<float>(task.row, first), b.flat);
    Multiplier::of_this_thread().multiply(
        Term{{b.grad_projected.from(tokens.first), true}, streams, tokens.count}, b.num_logits,
        count, false, sums);
  }
}

inline void parameter_sum(const Buffers& b, const Task& task) {
  std::vector<float> total;
  const auto add_up = [&](const Matrix& sums, Index rows, const Matrix& grad, Span columns) {
    total.assign(columns.count, 0);
    for (Index row = 0; row < ceil_div(b.num_tokens, rows); ++row) {
      add_scaled(total.data(), 1, sums.at<float>(row, columns.first), columns.count);
    }
    grad.from(0, columns.first).store(0, total.data(), columns.count);
  };
  const auto [first, count] = phi_columns(b, task);
  for (Index logit = 0; logit < b.num_logits; ++logit) {
    add_up(b.phi_sums, b.phi_rows, b.grad_phi, {logit * b.flat + first, count});
  }
  if (b.grad_norm_weight) {
    add_up(b.norm_weight_sums, b.rows, b.grad_norm_weight, part(task.column, b.columns, b.hidden));
  }
  if (task.column == 0) {
    add_up(b.alpha_sums, b.rows, b.grad_alpha, {0, 3});
    add_up(b.bias_sums, b.rows, b.grad_bias, {0, b.num_logits});
  }
}

}  // namespace tileweave::mhc
