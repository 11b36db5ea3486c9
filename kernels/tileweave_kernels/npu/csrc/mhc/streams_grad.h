// The backward's steps on the streams.
//
// v is their weighted sum, and the overlap is the dot product of v over its RMS with the gradient
// of that, times -1 / H.
#pragma once

#include "mapping.h"

namespace tileweave::mhc {

// Adds this patch's share of the norm weight's gradient, and writes it at the bottom.
AICORE inline void add_norm_weight_sums(const Group& group, const Patch& patch, Block products) {
  auto sums = patch.row(patch.is_top() ? 1 : 2);
  isa::TCOLSUM(sums, products);
  finish();
  if (!patch.is_top()) {
    add(patch.row(1), patch.row(1), sums);
  }
  if (patch.is_bottom()) {
    store(group.staging, from(group.mhc.norm_weight_sums, group.index, patch.column()),
          patch.row(1));
  }
}

// Leaves kOverlap and, in the classic form, the input mix's gradient to `pre` in kPreSums. The
// overlap is known only at the end, so its part of that gradient is summed apart, in kPostSums.
AICORE inline void norm_grad(const Group& group) {
  const MhcArguments& mhc = group.mhc;
  const bool norm = mhc.norm_weight.address;
  const int num_sums = mhc.shifted ? 0 : group.n;
  group.clear(kPreSums, num_sums);
  group.clear(kPostSums, num_sums);
  if (norm) {
    group.read(kPre, mhc.pre, group.n);
    group.read(kNormScale, mhc.statistics, 1, group.num_logits + 1);
  }
  for (Patch patch(group); patch.exists(); patch.advance()) {
    auto grad = patch.block(0), normalised = patch.block(1), products = patch.block(2);
    read_streams(group, patch, mhc.streams);
    patch.read(grad, mhc.grad_block_input);
    if (norm) {
      patch.mix_streams(normalised, kPre);
      patch.times(normalised, normalised, kNormScale);
      multiply(products, normalised, grad);
      add_norm_weight_sums(group, patch, products);
      scale_columns(grad, grad, patch.norm_weight());
      patch.add_dot(kOverlap, grad, normalised);
    }
    for (int i = 0; i < num_sums; ++i) {
      patch.add_dot(kPreSums + i, grad, patch.stream(i));
      if (norm) {
        patch.add_dot(kPostSums + i, normalised, patch.stream(i));
      }
    }
  }
  scale(group[kOverlap], group[kOverlap], -mhc.over_hidden_size);
  for (int i = 0; norm && i < num_sums; ++i) {
    multiply(group[kPostSums + i], group[kPostSums + i], group[kOverlap]);
    add(group[kPreSums + i], group[kPreSums + i], group[kPostSums + i]);
    multiply(group[kPreSums + i], group[kPreSums + i], group[kNormScale]);
  }
}

AICORE inline void prepare(const Group& group, int64_t core) {
  group.clear(kOverlap, 1);
  if (group.mhc.norm_weight.address || !group.mhc.shifted) {
    norm_grad(group);
  }
  mapping_grad(group, core);
  static_assert(kOverlap == kGain + 1);
  group.write(group.mhc.gains, kGain, 2);
}

// Leaves v's gradient in block 0. The patch holds the streams.
AICORE inline void input_mix_grad(const Group& group, const Patch& patch) {
  auto grad = patch.block(0), normalised = patch.block(1);
  patch.read(grad, group.mhc.grad_block_input);
  if (group.mhc.norm_weight.address) {
    patch.mix_streams(normalised, kPre);
    patch.times(normalised, normalised, kNormScale);
    scale_columns(grad, grad, patch.norm_weight());
    patch.add_times(grad, normalised, kOverlap);
    patch.times(grad, grad, kNormScale);
  }
  for (int i = 0; group.mhc.shifted && i < group.n; ++i) {
    patch.add_dot(kPreSums + i, grad, patch.stream(i));
  }
}

// Leaves each stream's gradient in that stream's block.
AICORE inline void streams_grad(const Group& group, const Patch& patch) {
  const MhcArguments& mhc = group.mhc;
  const bool has_block_input = mhc.shifted || !mhc.closes;
  if (has_block_input) {
    read_streams(group, patch, mhc.streams);
    input_mix_grad(group, patch);
  }
  for (int i = 0; i < group.n; ++i) {
    auto grad = patch.stream(i), term = patch.block(1);
    if (mhc.closes) {
      fill(grad, 0);
    } else {
      patch.times(grad, grad, kGain);
      patch.read(term, mhc.grad_streams, i);
      add(grad, grad, term);
    }
    if (mhc.grad_new_residual.address) {
      patch.read(term, mhc.grad_new_residual, i);
      add(grad, grad, term);
    }
    if (has_block_input) {
      patch.add_times(grad, patch.block(0), kPre + i);
    }
  }
}

// For one term of the post mix, whose factors and their sums start at those two registers.
AICORE inline void term_grad(const Group& group, const Patch& patch, const Matrix& values,
                             const Matrix& grads, int stream, int factors, int sums) {
  patch.read(patch.block(0), values, stream);
  for (int i = 0; i < group.n; ++i) {
    patch.add_dot(sums + i, patch.block(0), patch.stream(i));
  }
  patch.mix_streams(patch.block(1), factors);
  patch.write(grads, patch.block(1), stream);
}

AICORE inline void previous_grad(const Group& group) {
  const MhcArguments& mhc = group.mhc;
  const int n = group.n;
  group.read(kMix, mhc.previous_residual_mix, n * n);
  group.read(kPost, mhc.previous_post_mix, n);
  group.read(kPre, mhc.pre, n);
  group.read(kGain, mhc.gains, 2);
  if (mhc.norm_weight.address) {
    group.read(kNormScale, mhc.statistics, 1, group.num_logits + 1);
  }
  group.clear(kMixSums, n * n);
  group.clear(kPostSums, n);
  group.clear(kPreSums, n);
  for (Patch patch(group); patch.exists(); patch.advance()) {
    streams_grad(group, patch);
    for (int j = 0; j < n; ++j) {
      if (mhc.opens) {
        patch.write(mhc.grad_residual, patch.stream(j), j);
      } else {
        term_grad(group, patch, mhc.residual, mhc.grad_residual, j, kMix + j * n, kMixSums + j * n);
      }
    }
    if (!mhc.opens) {
      term_grad(group, patch, mhc.previous_output, mhc.grad_previous_output, 0, kPost, kPostSums);
    }
  }
  if (mhc.shifted) {
    group.write(mhc.grad_previous_pre_mix, kPreSums, n);
  }
  if (!mhc.opens) {
    group.write(mhc.grad_previous_post_mix, kPostSums, n);
    group.write(mhc.grad_previous_residual_mix, kMixSums, n * n);
  }
}

}  // namespace tileweave::mhc
