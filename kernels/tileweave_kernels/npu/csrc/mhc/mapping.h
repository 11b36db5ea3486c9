// From a token's projection to its mixes, and back. All of it is in registers.
#pragma once

#include "forward.h"

namespace tileweave::mhc {

// A row or a column of a matrix of registers.
struct Line {
  int first, step;
  AICORE int operator[](int index) const { return first + index * step; }
};

AICORE inline Line row_of(int matrix, int index, int n) { return {matrix + index * n, 1}; }

// Sinkhorn's steps divide columns and rows in turn.
AICORE inline Line line_of(int matrix, int64_t step, int index, int n) {
  return step % 2 ? row_of(matrix, index, n) : Line{matrix + index, n};
}

AICORE inline int part_of(int logit, int n) { return least(logit / n, 2); }

AICORE inline float alpha_of(const Group& group, int logit) {
  return pointer<float>(group.mhc.alpha.address)[part_of(logit, group.n)];
}

// Divides a line by its sum plus `eps`, which it leaves in kTotal.
AICORE inline void normalise(const Group& group, Line line, float eps) {
  shift(group[kTotal], group[line[0]], eps);
  for (int i = 1; i < group.n; ++i) {
    add(group[kTotal], group[kTotal], group[line[i]]);
  }
  for (int i = 0; i < group.n; ++i) {
    divide(group[line[i]], group[line[i]], group[kTotal]);
  }
}

AICORE inline void softmax(const Group& group, Line line) {
  convert(group[kTotal], group[line[0]]);
  for (int i = 1; i < group.n; ++i) {
    maximum(group[kTotal], group[kTotal], group[line[i]]);
  }
  for (int i = 0; i < group.n; ++i) {
    subtract(group[line[i]], group[line[i]], group[kTotal]);
    exponential(group[line[i]], group[line[i]]);
  }
  normalise(group, line, 0);
}

// From the projection in kNormalised, and kSquareSum, to 2n sigmoids and n softmaxes in kLogits.
AICORE inline void activate(const Group& group) {
  const MhcArguments& mhc = group.mhc;
  scale(group[kRms], group[kSquareSum], mhc.over_streams_size);
  shift(group[kRms], group[kRms], mhc.eps_inside_sqrt ? mhc.projection_eps : 0.0F);
  square_root(group[kRms], group[kRms]);
  shift(group[kTotal], group[kRms], mhc.eps_inside_sqrt ? 0.0F : mhc.projection_eps);
  reciprocal(group[kProjectionScale], group[kTotal]);
  for (int k = 0; k < group.num_logits; ++k) {
    auto logit = group[kLogits + k];
    const float bias = pointer<float>(mhc.bias.address)[k];
    multiply(group[kNormalised + k], group[kNormalised + k], group[kProjectionScale]);
    scale(logit, group[kNormalised + k], alpha_of(group, k));
    shift(logit, logit, bias);
    if (k < 2 * group.n) {
      over_sigmoid(group[kTotal], logit);
      reciprocal(logit, group[kTotal]);
    }
  }
  for (int i = 0; i < group.n; ++i) {
    softmax(group, row_of(kLogits + 2 * group.n, i, group.n));
  }
}

// In place. It writes each divisor to a row of `divisors`, unless that is absent.
AICORE inline void sinkhorn(const Group& group, int matrix, const Matrix& divisors) {
  const int n = group.n;
  for (int entry = 0; entry < n * n; ++entry) {
    shift(group[matrix + entry], group[matrix + entry], group.mhc.hc_eps);
  }
  for (int64_t step = 0; step < 2 * group.mhc.num_iters - 1; ++step) {
    for (int index = 0; index < n; ++index) {
      normalise(group, line_of(matrix, step, index, n), group.mhc.hc_eps);
      if (divisors.address) {
        group.staging.store<float, kSlotBytes>(from(divisors, step * n + index, 0), group[kTotal]);
      }
    }
  }
}

AICORE inline void mapping(const Group& group) {
  const MhcArguments& mhc = group.mhc;
  const int n = group.n, num_logits = group.num_logits;
  if (mhc.opens) {
    sum_squares(group);
  } else {
    group.read(kSquareSum, mhc.statistics, 1, num_logits);
  }
  group.read(kNormalised, mhc.projected, num_logits);
  group.read(kLogits, mhc.projected, num_logits, num_logits);
  for (int k = 0; k < num_logits; ++k) {
    add(group[kNormalised + k], group[kNormalised + k], group[kLogits + k]);
  }
  group.write(mhc.statistics, kNormalised, num_logits);
  activate(group);
  for (int i = 0; i < n; ++i) {
    shift(group[kLogits + i], group[kLogits + i], mhc.hc_eps);
    scale(group[kLogits + n + i], group[kLogits + n + i], 2.0F);
  }
  sinkhorn(group, kLogits + 2 * n, {});
  group.write(mhc.pre_mix, kLogits, n);
  group.write(mhc.post_mix, kLogits + n, n);
  group.write(mhc.residual_mix, kLogits + 2 * n, n * n);
}

// Takes from each of a line's gradients their dot product with its values.
AICORE inline void centre(const Group& group, Line grads, Line values) {
  multiply(group[kTotal], group[grads[0]], group[values[0]]);
  for (int i = 1; i < group.n; ++i) {
    multiply(group[kTerm], group[grads[i]], group[values[i]]);
    add(group[kTotal], group[kTotal], group[kTerm]);
  }
  for (int i = 0; i < group.n; ++i) {
    subtract(group[grads[i]], group[grads[i]], group[kTotal]);
  }
}

// Through the iterations that ran, and the softmax. It runs them again for their divisors, and
// multiplies by those on the way back to get each earlier matrix.
AICORE inline void sinkhorn_grad(const Group& group, int grad, int matrix, const Matrix& divisors) {
  const int n = group.n;
  for (int entry = 0; entry < n * n; ++entry) {
    convert(group[kProbabilities + entry], group[matrix + entry]);
  }
  sinkhorn(group, matrix, divisors);
  pipe_barrier(PIPE_ALL);
  for (int64_t step = 2 * group.mhc.num_iters - 2; step >= 0; --step) {
    for (int index = 0; index < n; ++index) {
      const Line grads = line_of(grad, step, index, n), values = line_of(matrix, step, index, n);
      centre(group, grads, values);
      group.staging.load<float, kSlotBytes>(group[kTotal], from(divisors, step * n + index, 0));
      for (int i = 0; i < n; ++i) {
        divide(group[grads[i]], group[grads[i]], group[kTotal]);
        multiply(group[values[i]], group[values[i]], group[kTotal]);
      }
    }
  }
  for (int i = 0; i < n; ++i) {
    centre(group, row_of(grad, i, n), row_of(kProbabilities, i, n));
  }
  for (int entry = 0; entry < n * n; ++entry) {
    multiply(group[grad + entry], group[grad + entry], group[kProbabilities + entry]);
  }
}

// Leaves the logits' gradients in kGradLogits. The classic form has kPreSums to add.
AICORE inline void logits_grad(const Group& group, int64_t core) {
  const MhcArguments& mhc = group.mhc;
  const int n = group.n;
  group.read(kNormalised, mhc.statistics, group.num_logits);
  group.read(kSquareSum, mhc.statistics, 1, group.num_logits);
  activate(group);
  group.read(kGradLogits, mhc.grad_pre_mix, n);
  group.read(kGradLogits + n, mhc.grad_post_mix, n);
  group.read(kGradLogits + 2 * n, mhc.grad_residual_mix, n * n);
  for (int k = 0; k < 2 * n; ++k) {
    auto grad = group[kGradLogits + k];
    if (k >= n) {
      scale(grad, grad, 2.0F);
    } else if (!mhc.shifted) {
      add(grad, grad, group[kPreSums + k]);
    }
    scale(group[kTerm], group[kLogits + k], -1.0F);
    shift(group[kTerm], group[kTerm], 1.0F);
    multiply(grad, grad, group[kTerm]);
    multiply(grad, grad, group[kLogits + k]);
  }
  const Matrix divisors = from(mhc.divisors, core * (2 * mhc.num_iters - 1) * n, 0);
  sinkhorn_grad(group, kGradLogits + 2 * n, kLogits + 2 * n, divisors);
}

// Leaves in kGain the gradient to a stream's value x through the projection's scale, over x.
AICORE inline void mapping_grad(const Group& group, int64_t core) {
  const MhcArguments& mhc = group.mhc;
  const int num_logits = group.num_logits;
  logits_grad(group, core);
  group.write_totals(mhc.logit_sums, kGradLogits, num_logits);
  group.clear(kAlphaSums, 3);
  group.clear(kGain, 1);
  for (int k = 0; k < num_logits; ++k) {
    auto grad = group[kGradLogits + k], rounded = group[kLogits + k], term = group[kTerm];
    auto alpha_sum = group[kAlphaSums + part_of(k, group.n)];
    multiply(term, grad, group[kNormalised + k]);
    add(alpha_sum, alpha_sum, term);
    scale(term, term, alpha_of(group, k));
    add(group[kGain], group[kGain], term);
    scale(grad, grad, alpha_of(group, k));
    multiply(grad, grad, group[kProjectionScale]);
    round_to_bf16(rounded, grad);
    subtract(grad, grad, rounded);
  }
  group.write_totals(mhc.logit_sums, kAlphaSums, 3, num_logits);
  group.write(mhc.grad_projected, kGradLogits, num_logits);
  group.write(mhc.grad_projected, kLogits, num_logits, num_logits);
  // Streams of zeros have no RMS, and no gain either.
  at_least(group[kRms], group[kRms], 1e-30F);
  multiply(group[kGain], group[kGain], group[kProjectionScale]);
  divide(group[kGain], group[kGain], group[kRms]);
  scale(group[kGain], group[kGain], -mhc.over_streams_size);
}

}  // namespace tileweave::mhc
