// Sums each token's rows, in slot order and in FP32.
#pragma once

#include <numeric>

#include "../workers.h"
#include "buffers.h"

namespace tileweave::moe {

// `route_row` and `weights` have `top_k` entries a token. Without weights the sum is plain.
inline void sum_routes(const Matrix& rows, const int32_t* route_row, const Matrix& weights,
                       Index top_k, Span tokens, const Matrix& out) {
  const Index hidden = out.row_stride;
  std::vector<float> total(hidden);
  for (Index token = tokens.first; token < tokens.first + tokens.count; ++token) {
    std::fill(total.begin(), total.end(), 0.0F);
    for (Index slot = 0; slot < top_k; ++slot) {
      if (const Index row = route_row[token * top_k + slot]; row >= 0) {
        const float weight = weights ? *weights.at<float>(token, slot) : 1;
        rows.with_row(
            row, [&](const auto* values) { add_scaled(total.data(), weight, values, hidden); });
      }
    }
    out.store(token, total.data(), hidden);
  }
}

inline float sum_parts(const Matrix& parts, Index row) {
  return std::accumulate(parts.at<float>(row), parts.at<float>(row + 1), 0.0F);
}

// One rank's combine, and a group's reduce: weighted in the forward, plain in the backward.
inline void combine(const Buffers& b, const Task& task) {
  const Span tokens = part(task.row, b.split.tokens, b.num_tokens);
  const Matrix weights = b.backward ? Matrix{} : b.weights;
  sum_routes(b.counts ? b.returned : b.out_rows, b.route_row, weights, b.top_k, tokens, b.out);
  const Matrix& parts = b.counts ? b.returned_dweights : b.dweight_parts;
  for (Index index = 0; b.backward && index < tokens.count * b.top_k; ++index) {
    const Index route = tokens.first * b.top_k + index;
    const Index row = b.route_row[route];
    b.dweights.at<float>(0)[route] = row < 0 ? 0 : sum_parts(parts, row);
  }
}

}  // namespace tileweave::moe
