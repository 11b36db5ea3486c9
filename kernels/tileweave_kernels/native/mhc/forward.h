// The forward's steps. A task takes each tile of its tokens through all of them.
#pragma once

#include <cmath>

#include "../workers.h"
#include "mapping.h"

namespace tileweave::mhc {

inline void post_mix(const Buffers& b, const Tile& tile, Index token, float* streams) {
  if (!b.previous_output) {
    b.residual.load(token, streams, b.flat);
    return;
  }
  load_previous(b, tile, token);
  float* weights = tile.coefficients + b.n * (b.n + 1);
  transpose(tile.coefficients, b.n + 1, b.n, weights);
  mix(weights, {tile.previous, b.n + 1, b.hidden}, b.hidden, streams, b.n, b.hidden);
  b.streams.store_rounded(token, streams, b.flat);
}

// v, the weighted sum of a token's streams. It leaves the weights in `tile.coefficients`.
inline void input_mix(const Buffers& b, const Tile& tile, Index token, const float* streams,
                      float* v) {
  b.pre.load(token, tile.coefficients, b.n);
  mix(tile.coefficients, {streams, b.n, b.hidden}, b.hidden, v, 1, b.hidden);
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

inline void boundary(const Buffers& b, const Task& task) {
  Tile tile = Tile::of_this_thread(b);
  Mapping mapping(b);
  tile.for_task(b, task.row, [&] {
    for (Index line = 0; line < tile.count; ++line) {
      float* streams = tile.streams + line * tile.stride;
      post_mix(b, tile, tile.first + line, streams);
      if (b.phi) {
        b.square_sum(tile.first + line) = dot(streams, streams, b.flat);
        b.norm_scale(tile.first + line) = 0;
      }
    }
    if (b.phi) {
      cross({tile.streams, tile.count, tile.stride}, {b.phi, b.num_logits, b.flat}, b.flat,
            b.projected(tile.first), b.statistics.row_stride);
      for (Index line = 0; line < tile.count; line += kLanes) {
        mapping.forward(tile.first + line, std::min(kLanes, tile.count - line));
      }
    }
    for (Index line = 0; b.block_input && line < tile.count; ++line) {
      input_mix(b, tile, tile.first + line, tile.streams + line * tile.stride, tile.mixed);
      b.block_input.store_rounded(tile.first + line, tile.mixed, b.hidden);
      if (!b.norm_weight.empty()) {
        rms_norm(b, tile.first + line, tile.mixed);
      }
    }
  });
}

}  // namespace tileweave::mhc
