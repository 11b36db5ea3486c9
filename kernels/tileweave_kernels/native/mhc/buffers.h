// A pass's buffers, and the tile of tokens that a worker takes through it.
#pragma once

#include <ATen/native/CPUBlas.h>

#include "../arguments.h"

namespace tileweave::mhc {

constexpr Index kTile = 16;

// A member that is named like a buffer of the graph is that buffer. A form lacks the others'.
struct Buffers {
  const Arguments& in;

  Index num_tokens = in.call.num_tokens, n = in.whole("n");
  Index hidden = in.whole("hidden"), flat = n * hidden, num_logits = n * (n + 2);
  Index rows = in.whole("rows"), columns = in.whole("columns"), num_iters = in.whole("num_iters");
  float hc_eps = in.real("hc_eps"), norm_eps = in.real("norm_eps");
  float projection_eps = in.real("projection_eps");
  bool eps_inside_sqrt = in.whole("eps_inside_sqrt");

  struct Mixes {
    Matrix pre, post, residual;
  };
  Matrix previous_output = in.matrix("previous_output"), residual = in.matrix("residual");
  Mixes previous = mixes("previous_"), next = mixes("");
  Matrix streams = in.matrix("streams"), pre = in.matrix("pre");
  Matrix block_input = in.matrix("block_input");
  const float* phi = in.pointer<float>("phi");
  const float* alpha = in.pointer<float>("alpha");
  const float* bias = in.pointer<float>("bias");
  std::vector<float> norm_weight = widened(in.matrix("norm_weight"));
  // For each token: the projection, the streams' sum of squares, and the RMSNorm's scale.
  Matrix statistics = in.matrix("statistics");

  Mixes grad_previous = mixes("grad_previous_"), grad_next = mixes("grad_");
  Matrix grad_new_residual = in.matrix("grad_new_residual");
  Matrix grad_block_input = in.matrix("grad_block_input");
  Matrix grad_previous_output = in.matrix("grad_previous_output");
  Matrix grad_residual = in.matrix("grad_residual"), grad_phi = in.matrix("grad_phi");
  Matrix grad_alpha = in.matrix("grad_alpha"), grad_bias = in.matrix("grad_bias");
  Matrix grad_norm_weight = in.matrix("grad_norm_weight");
  // Each task's own share of the parameters' gradients.
  Matrix phi_sums = in.matrix("phi_sums"), norm_weight_sums = in.matrix("norm_weight_sums");
  Matrix alpha_sums = in.matrix("alpha_sums"), bias_sums = in.matrix("bias_sums");

  float* projected(Index token) const { return statistics.at<float>(token); }
  float& square_sum(Index token) const { return projected(token)[num_logits]; }
  float& norm_scale(Index token) const { return projected(token)[num_logits + 1]; }

  Mixes mixes(const std::string& prefix) const {
    return {in.matrix(prefix + "pre_mix"), in.matrix(prefix + "post_mix"),
            in.matrix(prefix + "residual_mix")};
  }

  std::vector<float> widened(const Matrix& weight) const {
    std::vector<float> values(weight ? hidden : 0);
    if (weight) {
      weight.load(0, values.data(), hidden);
    }
    return values;
  }
};

// FP32 values of up to `kTile` tokens, which stay in the cache from the first step to the last.
struct Tile {
  Index first = 0, count = 0;
  Index stride = 0;  // Of a token's streams, padded so that tokens do not share cache sets.
  float *streams{}, *grad_streams{}, *grad_v{}, *token_grad{};
  float *previous{}, *mixed{};  // One token's n streams and its output, and their gradients.
  float *grad_logits{}, *pre_sums{}, *gains{}, *coefficients{};

  static Tile of_this_thread(const Buffers& b) {
    thread_local std::vector<float> memory;
    Tile tile;
    tile.stride = round_up(b.flat, 32) + 16;
    const Index previous = b.flat + b.hidden;
    const std::initializer_list<std::pair<float**, Index>> parts{
        {&tile.streams, kTile * tile.stride},
        {&tile.grad_streams, kTile * tile.stride},
        {&tile.grad_v, kTile * b.hidden},
        {&tile.token_grad, b.flat},
        {&tile.previous, previous},
        {&tile.mixed, previous},
        {&tile.grad_logits, 2 * kTile * b.num_logits},
        {&tile.pre_sums, kTile * b.n},
        {&tile.gains, kTile},
        {&tile.coefficients, 2 * b.n * (b.n + 1)}};
    Index size = 16;
    for (const auto& part : parts) {
      size += round_up(part.second, 16);
    }
    memory.resize(std::max<size_t>(memory.size(), size));
    void* start = memory.data();
    size_t room = size * sizeof(float);
    auto* next = static_cast<float*>(std::align(64, 1, start, room));
    for (const auto& [place, length] : parts) {
      *place = next;
      next += round_up(length, 16);
    }
    return tile;
  }

  // Calls `step` for each tile of a task's tokens.
  template <class Step>
  void for_task(const Buffers& b, Index row, Step step) {
    const Index end = std::min((row + 1) * b.rows, b.num_tokens);
    for (first = row * b.rows; first < end; first += kTile) {
      count = std::min(kTile, end - first);
      step();
    }
  }
};

// Rows of FP32 values.
struct Rows {
  const float* data;
  Index count, stride;
};

// Each of the `num_out` rows of `out` becomes, or gains, its row of `weights` times `rows`.
inline void mix(const float* weights, Rows rows, Index length, float* out, Index num_out,
                Index out_stride, bool add = false) {
  constexpr Index kColumns = 256;  // The micro-kernel runs through them for every few rows.
  const Index step = num_out > 6 ? kColumns : length;
  for (Index at = 0; at < length; at += step) {
    at::native::cpublas::brgemm(num_out, std::min(step, length - at), rows.count, rows.count,
                                rows.stride, out_stride, add, weights, rows.data + at, out + at);
  }
}

// out[i * out_stride + j] = row i of `left` · row j of `right`
inline void cross(Rows left, Rows right, Index length, float* out, Index out_stride) {
  constexpr Index kDepth = 1024, kLeft = 4,
                  kRight = kLanes > 8 ? 6 : 3;  // AVX-512 has twice the registers.
  const auto lines = [](auto pointers, Rows rows, Index first, Index at) {
    for (const float*& pointer : pointers) {
      pointer = rows.data + std::min(first++, rows.count - 1) * rows.stride + at;
    }
    return pointers;
  };
  for (Index at = 0; at < length; at += kDepth) {
    for (Index j = 0; j < right.count; j += kRight) {
      for (Index i = 0; i < left.count; i += kLeft) {
        const auto sums = dots(lines(std::array<const float*, kRight>{}, right, j, at),
                               lines(std::array<const float*, kLeft>{}, left, i, at),
                               std::min(kDepth, length - at));
        for (Index row = i; row < std::min(i + kLeft, left.count); ++row) {
          for (Index column = j; column < std::min(j + kRight, right.count); ++column) {
            float& total = out[row * out_stride + column];
            total = (at ? total : 0) + sums[column - j][row - i];
          }
        }
      }
    }
  }
}

inline void prefetch_next(const Buffers& b, const Matrix& rows, Index token, Index count) {
  if (rows && token + 1 < b.num_tokens) {
    rows.prefetch(token + 1, count);
  }
}

// Loads a token's streams and output into `tile.previous`, and into `tile.coefficients` the
// n + 1 rows that say how much of each goes to each new stream.
inline void load_previous(const Buffers& b, const Tile& tile, Index token) {
  b.residual.load(token, tile.previous, b.flat);
  b.previous_output.load(token, tile.previous + b.flat, b.hidden);
  prefetch_next(b, b.residual, token, b.flat);
  prefetch_next(b, b.previous_output, token, b.hidden);
  b.previous.residual.load(token, tile.coefficients, b.n * b.n);
  b.previous.post.load(token, tile.coefficients + b.n * b.n, b.n);
}

inline void transpose(const float* values, Index rows, Index columns, float* out) {
  for (Index index = 0; index < rows * columns; ++index) {
    out[index % columns * rows + index / columns] = values[index];
  }
}

}  // namespace tileweave::mhc
