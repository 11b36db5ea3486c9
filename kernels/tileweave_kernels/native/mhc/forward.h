// The forward's steps. A task takes each tile of its tokens through all of them.
#pragma once

#include <cmath>

#include "../workers.h"
#include "mapping.h"

namespace tileweave::mhc {

template <class T>
void post_mix(const Buffers& b, const Tile& tile, Index token) {
  const auto previous = b.rows_of<T>(b.residual, b.previous_output, token);
  const auto streams = b.rows_of<T>(b.streams, {}, token);
  mix<4>(post_weights(b, tile, token), previous, streams, b.hidden, [=](Index column) {
    previous.prefetch_next(column);
    streams.prefetch_next(column);
  });
}

// Leaves v, the weighted sum of a token's streams, in the tile. The next token's row of `beside`
// is needed soon too.
template <class T>
void input_mix(const Buffers& b, const Tile& tile, Index token, const Matrix& beside) {
  b.pre.load(token, tile.coefficients, b.n);
  const auto soon = b.rows_of<T>(b.streams, beside, token);
  mix<1>(dense(tile.coefficients, 1), b.rows_of<T>(b.streams, {}, token), Rows<float>{tile.v, 1, 0},
         b.hidden, [=](Index column) { soon.prefetch_next(column); });
}

inline void rms_norm(const Buffers& b, Index token, float* v) {
  const float mean_square = dot(v, v, b.hidden) / static_cast<float>(b.hidden);
  const float scale = b.norm_scale(token) = 1 / std::sqrt(mean_square + b.norm_eps);
  each_vector(b.hidden, [&](Index at, Index lanes) {
    const Vec weight = load_vector(&b.norm_weight[at], lanes);
    (load_vector(v + at, lanes) * Vec(scale) * weight).store(v + at, lanes);
  });
  b.block_input.store(token, v, b.hidden);
}

// `T` is the streams' dtype.
template <class T>
void boundary(const Buffers& b, const Task& task) {
  Tile tile = Tile::of_this_thread(b);
  Mapping mapping(b);
  tile.for_task(b, task.row, [&] {
    const Index end = tile.first + tile.count;
    for (Index token = tile.first; token < end; ++token) {
      if (b.previous_output) {
        post_mix<T>(b, tile, token);
      }
      if (b.phi) {
        std::fill_n(b.projected(token), b.statistics.row_stride, 0.0F);
        b.square_sum(token) = dot(b.streams.at<T>(token), b.streams.at<T>(token), b.flat);
      }
    }
    if (b.phi) {
      cross<kManyRegisters ? 6 : 3, 4>({b.phi.at<float>(0), b.num_logits, b.flat},
                                       Rows<T>{b.streams.at<T>(tile.first), tile.count, b.flat},
                                       b.flat, b.projected(tile.first), b.statistics.row_stride);
      for (Index token = tile.first; token < end; token += kLanes) {
        mapping.forward(token, std::min(kLanes, end - token));
      }
    }
    for (Index token = tile.first; b.block_input && token < end; ++token) {
      input_mix<T>(b, tile, token, b.block_input);
      b.block_input.store_rounded(token, tile.v, b.hidden);
      if (!b.norm_weight.empty()) {
        rms_norm(b, token, tile.v);
      }
    }
  });
}

}  // namespace tileweave::mhc
