// The steps that have no tokens. A task takes some columns of the hidden size, and sees phi as
// K * n rows of H.
#pragma once

#include "buffers.h"

namespace tileweave::mhc {

AICORE inline Matrix by_stream(Matrix matrix, const MhcArguments& mhc) {
  matrix.stride = mhc.hidden_size;
  return matrix;
}

AICORE inline int64_t phi_rows(const MhcArguments& mhc) {
  return mhc.num_streams * mhc.num_streams * (mhc.num_streams + 2);
}

AICORE inline void pack_phi(Staging& staging, const MhcArguments& mhc, Range columns) {
  const Matrix phi = by_stream(mhc.phi, mhc), packed = by_stream(mhc.packed_phi, mhc);
  const int64_t num_rows = phi_rows(mhc);
  for (int64_t row = 0; row < num_rows; row += Block::Rows) {
    for (int64_t column = columns.begin; column < columns.end; column += Block::Cols) {
      const auto height = least<int64_t>(Block::Rows, num_rows - row);
      const auto width = least<int64_t>(Block::Cols, columns.end - column);
      auto values = block_of(0, height, width), rounded = block_of(1, height, width);
      load(staging, values, from(phi, row, column));
      round_to_bf16(rounded, values);
      store(staging, from(packed, row, column), rounded);
      subtract(values, values, rounded);
      store(staging, from(packed, num_rows + row, column), values);
    }
  }
}

// Adds up, in order, `num_parts` matrices of `num_rows` rows that lie one under another.
AICORE inline void sum_parts(Staging& staging, const Matrix& total, const Matrix& parts,
                             int64_t num_parts, int64_t num_rows, Range columns) {
  for (int64_t row = 0; row < num_rows; row += Block::Rows) {
    for (int64_t column = columns.begin; column < columns.end; column += Block::Cols) {
      const auto height = least<int64_t>(Block::Rows, num_rows - row);
      const auto width = least<int64_t>(Block::Cols, columns.end - column);
      auto sum = block_of(0, height, width), term = block_of(1, height, width);
      fill(sum, 0);
      for (int64_t part = 0; part < num_parts; ++part) {
        load(staging, term, from(parts, part * num_rows + row, column));
        add(sum, sum, term);
      }
      store(staging, from(total, row, column), sum);
    }
  }
}

AICORE inline void parameter_sum(Staging& staging, const MhcArguments& mhc, Range columns) {
  const int64_t num_logits = mhc.num_streams * (mhc.num_streams + 2);
  const int64_t num_groups =
      mhc.num_tokens / mhc.token_tile * ceil_div(mhc.token_tile, kGroupTokens) +
      ceil_div(mhc.num_tokens % mhc.token_tile, kGroupTokens);
  sum_parts(staging, by_stream(mhc.grad_phi, mhc), by_stream(mhc.phi_sums, mhc),
            ceil_div(mhc.num_tokens, mhc.token_tile), phi_rows(mhc), columns);
  if (mhc.norm_weight.address) {
    sum_parts(staging, mhc.grad_norm_weight, mhc.norm_weight_sums, num_groups, 1, columns);
  }
  if (columns.begin == 0) {
    sum_parts(staging, mhc.grad_bias, mhc.logit_sums, num_groups, 1, {0, num_logits});
    sum_parts(staging, mhc.grad_alpha, from(mhc.logit_sums, 0, num_logits), num_groups, 1, {0, 3});
  }
}

}  // namespace tileweave::mhc
