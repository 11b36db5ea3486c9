// The forward's steps. A task takes each tile of its tokens through all of them.
#pragma once

#include <cmath>

#include "../workers.h"
#include "mapping.h"

namespace tileweave::mhc {

inline void post_mix(const State& s, const Tile& tile, Index token, float* streams) {
  if (!s.previous_output) {
    s.residual.load(token, streams, s.flat);
    return;
  }
  load_previous(s, tile, token);
  float* weights = tile.coefficients + s.n * (s.n + 1);
  transpose(tile.coefficients, s.n + 1, s.n, weights);
  mix(weights, {tile.previous, s.n + 1, s.hidden}, s.hidden, streams, s.n, s.hidden);
  s.streams.store_rounded(token, streams, s.flat);
}

// v, the weighted sum of a token's streams. It leaves the weights in `tile.coefficients`.
inline void input_mix(const State& s, const Tile& tile, Index token, const float* streams,
                      float* v) {
  s.pre.load(token, tile.coefficients, s.n);
  mix(tile.coefficients, {streams, s.n, s.hidden}, s.hidden, v, 1, s.hidden);
}

inline void rms_norm(const State& s, Index token, float* v) {
  const float mean_square = dot(v, v, s.hidden) / static_cast<float>(s.hidden);
  const float scale = s.norm_scale(token) = 1 / std::sqrt(mean_square + s.norm_eps);
  each_vector(s.hidden, [&](Index at, Index lanes) {
    const Vec weight = load_vector(&s.norm_weight[at], lanes);
    (load_vector(v + at, lanes) * Vec(scale) * weight).store(v + at, lanes);
  });
  s.block_input.store(token, v, s.hidden);
}

inline void boundary(const State& s, const Task& task) {
  Tile tile = Tile::of_this_thread(s);
  Mapping mapping(s);
  tile.for_task(s, task.row, [&] {
    for (Index line = 0; line < tile.count; ++line) {
      float* streams = tile.streams + line * tile.stride;
      post_mix(s, tile, tile.first + line, streams);
      if (s.phi) {
        s.square_sum(tile.first + line) = dot(streams, streams, s.flat);
        s.norm_scale(tile.first + line) = 0;
      }
    }
    if (s.phi) {
      cross({tile.streams, tile.count, tile.stride}, {s.phi, s.num_logits, s.flat}, s.flat,
            s.projected(tile.first), s.statistics.row_stride);
      for (Index line = 0; line < tile.count; line += kLanes) {
        mapping.forward(tile.first + line, std::min(kLanes, tile.count - line));
      }
    }
    for (Index line = 0; s.block_input && line < tile.count; ++line) {
      input_mix(s, tile, tile.first + line, tile.streams + line * tile.stride, tile.mixed);
      s.block_input.store_rounded(tile.first + line, tile.mixed, s.hidden);
      if (!s.norm_weight.empty()) {
        rms_norm(s, tile.first + line, tile.mixed);
      }
    }
  });
}

}  // namespace tileweave::mhc
