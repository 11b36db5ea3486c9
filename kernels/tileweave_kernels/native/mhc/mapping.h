// From a token's projection to its mixes, and back. Each lane of a vector is one token.
#pragma once

#include "buffers.h"

namespace tileweave::mhc {

class Mapping {
 public:
  explicit Mapping(const Buffers& b)
      : b_(b),
        n_(b.n),
        normalised_(b.num_logits),
        values_(b.num_logits),
        grads_(b.num_logits),
        history_(2 * b.num_iters * n_ * (n_ + 1)),
        line_(b.num_logits + 1) {}

  // Writes the three mixes of `count` tokens, at most a vector's worth.
  void forward(Index first, Index count) {
    compute(first, count);
    for (Index index = 0; index < n_; ++index) {
      values_[index] = values_[index] + Vec(b_.hc_eps);
      values_[n_ + index] = values_[n_ + index] * Vec(2);
    }
    std::copy_n(matrix(2 * b_.num_iters - 1), n_ * n_, &values_[2 * n_]);
    for (Index lane = 0; lane < count; ++lane) {
      take(values_, lane, line_.data());
      b_.next.pre.store(first + lane, line_.data(), n_);
      b_.next.post.store(first + lane, &line_[n_], n_);
      b_.next.residual.store(first + lane, &line_[2 * n_], n_ * n_);
    }
  }

  // For the tile's tokens from `line` on: the gradient of their projection, and the gain by which
  // their streams' own values enter their gradient. Adds to the sums of task `row`.
  void backward(const Tile& tile, Index line, Index row) {
    const Index count = std::min(kLanes, tile.count - line);
    compute(tile.first + line, count);
    load_grads(tile, line, count);
    for (Index index = 0; index < 2 * n_; ++index) {
      const Vec slope = values_[index] * sigmoid(logit(index).neg()) * Vec(index < n_ ? 1 : 2);
      grads_[index] = grads_[index] * slope;
    }
    sinkhorn_grad(&grads_[2 * n_]);
    Vec along(0);
    for (Index index = 0; index < b_.num_logits; ++index) {
      const Vec grad = Vec::set(Vec(0), grads_[index], count);
      const Vec product = Vec::set(Vec(0), grad * normalised_[index], count);
      b_.bias_sums.at<float>(row)[index] += sum_of(grad);
      b_.alpha_sums.at<float>(row)[part_of(index)] += sum_of(product);
      along = at::vec::fmadd(product, Vec(b_.alpha[part_of(index)]), along);
      grads_[index] = grad * Vec(b_.alpha[part_of(index)]) * scale_;
    }
    (along * slope_).store(tile.gains + line, count);
    for (Index lane = 0; lane < count; ++lane) {
      take(grads_, lane, b_.grad_projected.at<float>(tile.first + line + lane));
    }
  }

 private:
  static float* lanes(Vec& vector) { return reinterpret_cast<float*>(&vector); }

  static void take(std::vector<Vec>& vectors, Index lane, float* values) {
    for (Vec& vector : vectors) {
      *values++ = lanes(vector)[lane];
    }
  }

  static void put(std::vector<Vec>& vectors, Index lane, const float* values) {
    for (Vec& vector : vectors) {
      lanes(vector)[lane] = *values++;
    }
  }

  Index part_of(Index index) const { return std::min<Index>(index / n_, 2); }

  Vec logit(Index index) const {
    return at::vec::fmadd(normalised_[index], Vec(b_.alpha[part_of(index)]), Vec(b_.bias[index]));
  }

  // The matrix after a number of divisions, and then the n divisors that made it.
  Vec* matrix(Index step) { return &history_[step * n_ * (n_ + 1)]; }

  // Entry `along` of a line that a step divides by its sum: columns first, then rows, in turn.
  Index entry(Index step, Index line, Index along) const {
    return step % 2 ? along * n_ + line : line * n_ + along;
  }

  // Leaves the sigmoids and the rows' softmax in `values_`, and Sinkhorn's steps in `history_`.
  void compute(Index first, Index count) {
    Vec square_sum(1);
    std::fill(normalised_.begin(), normalised_.end(), Vec(0));
    for (Index lane = 0; lane < count; ++lane) {
      put(normalised_, lane, b_.projected(first + lane));
      lanes(square_sum)[lane] = b_.square_sum(first + lane);
    }
    find_scale(square_sum);
    for (Index index = 0; index < b_.num_logits; ++index) {
      normalised_[index] = normalised_[index] * scale_;
      values_[index] = index < 2 * n_ ? sigmoid(logit(index)) : logit(index);
    }
    for (Index row = 0; row < n_; ++row) {
      softmax(&values_[(2 + row) * n_]);
    }
    for (Index index = 0; index < n_ * n_; ++index) {
      matrix(0)[index] = values_[2 * n_ + index] + Vec(b_.hc_eps);
    }
    for (Index step = 1; step < 2 * b_.num_iters; ++step) {
      const Vec* before = matrix(step - 1);
      Vec* after = matrix(step);
      for (Index line = 0; line < n_; ++line) {
        Vec sum(0);
        for (Index along = 0; along < n_; ++along) {
          sum = sum + before[entry(step, line, along)];
        }
        const Vec divisor = after[n_ * n_ + line] = sum + Vec(b_.hc_eps);
        for (Index along = 0; along < n_; ++along) {
          after[entry(step, line, along)] = before[entry(step, line, along)] / divisor;
        }
      }
    }
  }

  // The factor that normalises the projection, and its logarithm's slope by a stream value, over
  // it.
  void find_scale(Vec square_sum) {
    const Vec width(static_cast<float>(b_.flat));
    const Vec eps(b_.projection_eps);
    if (b_.eps_inside_sqrt) {
      scale_ = (square_sum / width + eps).rsqrt();
      slope_ = scale_ * scale_ / width.neg();
    } else {
      const Vec rms = (square_sum / width).sqrt();
      scale_ = Vec(1) / (rms + eps);
      slope_ = Vec::blendv(Vec(0), scale_ / (rms * width.neg()), rms > Vec(0));
    }
  }

  void softmax(Vec* row) const {
    Vec largest = row[0];
    Vec sum(0);
    std::for_each(row, row + n_, [&](Vec value) { largest = at::vec::maximum(largest, value); });
    std::for_each(row, row + n_,
                  [&](Vec& value) { sum = sum + (value = (value - largest).exp()); });
    std::for_each(row, row + n_, [&](Vec& value) { value = value / sum; });
  }

  void load_grads(const Tile& tile, Index line, Index count) {
    for (Index lane = 0; lane < count; ++lane) {
      std::fill(line_.begin(), line_.end(), 0.0F);
      Index part = 0;
      for (const Matrix& grad : {b_.grad_next.pre, b_.grad_next.post, b_.grad_next.residual}) {
        if (grad) {
          grad.load(tile.first + line + lane, &line_[part * n_], grad.row_stride);
        }
        ++part;
      }
      if (!b_.previous.pre) {
        add_scaled(line_.data(), 1, tile.pre_sums + (line + lane) * n_, n_);
      }
      put(grads_, lane, line_.data());
    }
  }

  // Back through the divisions that ran, and then through the softmax.
  void sinkhorn_grad(Vec* grad) {
    for (Index step = 2 * b_.num_iters - 1; step >= 0; --step) {
      const Vec* result = step ? matrix(step) : &values_[2 * n_];
      for (Index line = 0; line < n_; ++line) {
        Vec sum(0);
        for (Index along = 0; along < n_; ++along) {
          const Index at = entry(step, line, along);
          sum = at::vec::fmadd(grad[at], result[at], sum);
        }
        for (Index along = 0; along < n_; ++along) {
          const Index at = entry(step, line, along);
          grad[at] =
              step ? (grad[at] - sum) / result[n_ * n_ + line] : (grad[at] - sum) * result[at];
        }
      }
    }
  }

  const Buffers& b_;
  Index n_;
  Vec scale_, slope_;
  std::vector<Vec> normalised_, values_, grads_, history_;
  std::vector<float> line_;
};

}  // namespace tileweave::mhc
