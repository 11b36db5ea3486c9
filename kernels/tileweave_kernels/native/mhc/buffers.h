// A pass's buffers, and the tile of tokens that a worker takes through it.
#pragma once

#include "../arguments.h"
#include "products.h"

namespace tileweave::mhc {

// The backward takes a tile's streams through their last steps a chunk of columns at a time.
constexpr Index kTile = 32, kChunk = 512;

// A member that is named like a buffer of the graph is that buffer. A form lacks the others'.
struct Buffers {
  const Arguments& in;

  Index num_tokens = in.call.num_tokens, n = in.whole("n");
  Index hidden = in.whole("hidden"), flat = n * hidden, num_logits = n * (n + 2);
  Index num_iters = in.whole("num_iters");
  // A task's tokens, those of a task of `phi_grad`, and the columns of a task on parameters.
  Index rows = in.whole("rows"), phi_rows = in.whole("phi_rows"), columns = in.whole("columns");
  float hc_eps = in.real("hc_eps"), norm_eps = in.real("norm_eps");
  float projection_eps = in.real("projection_eps");
  bool eps_inside_sqrt = in.whole("eps_inside_sqrt");

  struct Mixes {
    Matrix pre, post, residual;
  };
  Matrix previous_output = in.matrix("previous_output"), residual = in.matrix("residual");
  Mixes previous = mixes("previous_"), next = mixes("");
  Matrix streams = in.matrix("streams"), pre = in.matrix("pre");
  Matrix block_input = in.matrix("block_input"), phi = in.matrix("phi");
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
  Matrix grad_projected = in.matrix("grad_projected");
  // Each task's own share of the parameters' gradients.
  Matrix phi_sums = in.matrix("phi_sums"), norm_weight_sums = in.matrix("norm_weight_sums");
  Matrix alpha_sums = in.matrix("alpha_sums"), bias_sums = in.matrix("bias_sums");

  float* projected(Index token) const { return statistics.at<float>(token); }
  float& square_sum(Index token) const { return projected(token)[num_logits]; }
  float& norm_scale(Index token) const { return projected(token)[num_logits + 1]; }

  // A token's rows in a buffer of streams and, if it is given, in one of a single stream.
  template <class T>
  Rows<T> rows_of(const Matrix& all, const Matrix& one, Index token, Index column = 0) const {
    return {all.at<T>(token, column), n, hidden, one ? one.at<T>(token, column) : nullptr};
  }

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

// Up to `kTile` tokens, which stay in the cache from the first step to the last, and room for
// their FP32 values.
struct Tile {
  Index first = 0, count = 0;
  float *v{}, *coefficients{};  // Of one token.
  float *grad_v{}, *grad_streams{}, *pre_sums{}, *mix_sums{}, *gains{};

  static Tile of_this_thread(const Buffers& b) {
    thread_local std::vector<float> memory;
    Tile tile;
    const std::initializer_list<std::pair<float**, Index>> parts{
        {&tile.v, b.hidden},
        {&tile.coefficients, b.n * (b.n + 1)},
        {&tile.grad_v, kTile * b.hidden},
        {&tile.grad_streams, kTile * b.n * kChunk},
        {&tile.pre_sums, kTile * b.n},
        {&tile.mix_sums, kTile * b.n * (b.n + 1)},
        {&tile.gains, kTile}};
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

// The n + 1 rows that say how much of each previous stream, and of the output, goes to each new
// one.
inline Matrix post_weights(const Buffers& b, const Tile& tile, Index token) {
  b.previous.residual.load(token, tile.coefficients, b.n * b.n);
  b.previous.post.load(token, tile.coefficients + b.n * b.n, b.n);
  return dense(tile.coefficients, b.n);
}

}  // namespace tileweave::mhc
