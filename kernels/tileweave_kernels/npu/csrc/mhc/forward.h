// The forward's steps on the streams.
#pragma once

#include "buffers.h"

namespace tileweave::mhc {

AICORE inline void read_streams(const Group& group, const Patch& patch, const Matrix& streams) {
  for (int i = 0; i < group.n; ++i) {
    patch.read(patch.stream(i), streams, i);
  }
}

// It has the rounded streams at hand, so it also sums their squares for the mapping.
AICORE inline void post_mix(const Group& group) {
  const MhcArguments& mhc = group.mhc;
  const int n = group.n;
  group.read(kMix, mhc.previous_residual_mix, n * n);
  group.read(kPost, mhc.previous_post_mix, n);
  group.clear(kSquareSum, 1);
  for (Patch patch(group); patch.exists(); patch.advance()) {
    auto output = patch.block(0), mixed = patch.block(1);
    read_streams(group, patch, mhc.residual);
    patch.read(output, mhc.previous_output);
    for (int i = 0; i < n; ++i) {
      patch.mix_streams(mixed, kMix + i, n);
      patch.add_times(mixed, output, kPost + i);
      patch.write(mhc.streams, mixed, i);
      if (!mhc.closes) {
        round_to_bf16(mixed, mixed);
        patch.add_dot(kSquareSum, mixed, mixed);
      }
    }
  }
  if (!mhc.closes) {
    group.write(mhc.statistics, kSquareSum, 1, group.num_logits);
  }
}

// In place of `post_mix`, where a chain opens.
AICORE inline void sum_squares(const Group& group) {
  group.clear(kSquareSum, 1);
  for (Patch patch(group); patch.exists(); patch.advance()) {
    for (int i = 0; i < group.n; ++i) {
      patch.read(patch.block(0), group.mhc.streams, i);
      patch.add_dot(kSquareSum, patch.block(0), patch.block(0));
    }
  }
  group.write(group.mhc.statistics, kSquareSum, 1, group.num_logits);
}

// The input mix, and then the RMSNorm of what that has written.
AICORE inline void block_input(const Group& group) {
  const MhcArguments& mhc = group.mhc;
  group.read(kPre, mhc.pre, group.n);
  group.clear(kTotal, 1);
  for (Patch patch(group); patch.exists(); patch.advance()) {
    auto mixed = patch.block(0);
    read_streams(group, patch, mhc.streams);
    patch.mix_streams(mixed, kPre);
    patch.write(mhc.block_input, mixed);
    if (mhc.norm_weight.address) {
      patch.add_dot(kTotal, mixed, mixed);
    }
  }
  if (!mhc.norm_weight.address) {
    return;
  }
  scale(group[kTotal], group[kTotal], mhc.over_hidden_size);
  shift(group[kTotal], group[kTotal], mhc.norm_eps);
  square_root(group[kTotal], group[kTotal]);
  reciprocal(group[kNormScale], group[kTotal]);
  group.write(mhc.statistics, kNormScale, 1, group.num_logits + 1);
  pipe_barrier(PIPE_ALL);
  for (Patch patch(group); patch.exists(); patch.advance()) {
    auto mixed = patch.block(0);
    patch.read(mixed, mhc.block_input);
    patch.times(mixed, mixed, kNormScale);
    scale_columns(mixed, mixed, patch.norm_weight());
    patch.write(mhc.block_input, mixed);
  }
}

}  // namespace tileweave::mhc
