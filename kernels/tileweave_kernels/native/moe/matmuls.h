// The matmul ops, each as the function that computes one task.
#pragma once

#include "../multiply.h"
#include "../workers.h"
#include "buffers.h"

namespace tileweave::moe {

using Line = std::array<float, Multiplier::kMostColumns>;

inline void multiply(const Buffers& b, c10::ArrayRef<Term> terms, Index num_rows, Index num_columns,
                     const Matrix& touched, Multiplier::Finish finish = {}) {
  if (num_rows > 0) {
    Multiplier::of_this_thread().multiply(terms, num_rows, num_columns, b.pairs, touched, finish);
  }
}

// A sum of products of an expert's rows and its matrices, on some columns of the result.
class Sum {
 public:
  Sum(const Buffers& b, const Task& task, Span columns)
      : b_(b), expert_(task.row), rows_(b.slice_of(task)), columns_(columns) {}

  // rows · matrixᵀ. The halves' columns lie side by side in the result.
  Sum& outputs(const Matrix& rows, const Parameter& matrix) {
    if (matrix) {
      for (Index half = 0; half < matrix.halves; ++half) {
        factors_[num_terms_][half] = matrix.factor(expert_, half, false).from(columns_.first, 0);
      }
      add(rows, matrix.halves, matrix.width);
    }
    return *this;
  }

  // rows · matrix
  Sum& input_grads(const Matrix& rows, const Parameter& matrix) {
    for (Index half = 0; matrix && half < matrix.halves; ++half) {
      factors_[num_terms_][0] = matrix.factor(expert_, half, true).from(columns_.first, 0);
      add(rows.from(0, half * matrix.height), 1, matrix.height);
    }
    return *this;
  }

  Sum& bias(const Parameter& values) {
    const Index offset = Multiplier::offset(columns_.count);
    for (Index half = 0; values && half < values.halves; ++half) {
      std::fill_n(&bias_[half * offset], offset, 0.0F);
      values(expert_, half)
          .from(columns_.first)
          .transposed()
          .load(0, &bias_[half * offset], columns_.count);
      num_biases_ = half * offset + columns_.count;
    }
    return *this;
  }

  // Hands `finish` each row, by its number in the pass's buffers.
  template <class Finish>
  void run(const Matrix& touched, Finish finish) const {
    multiply(b_, {terms_.data(), num_terms_}, rows_.count, columns_.count,
             touched ? touched.from(rows_.first) : touched, [&](Index line, float* values) {
               add_scaled(values, 1, bias_.data(), num_biases_);
               finish(rows_.first + line, values);
             });
  }

  void store(const Matrix& out, float scale = 1) const {
    const Matrix tile = out.from(0, columns_.first);
    if (scale == 1 && num_biases_ == 0) {
      multiply(b_, {terms_.data(), num_terms_}, rows_.count, columns_.count,
               tile.from(rows_.first));
      return;
    }
    run(tile, [&](Index row, float* values) {
      for (Index at = 0; scale != 1 && at < columns_.count; ++at) {
        values[at] *= scale;
      }
      tile.store(row, values, columns_.count);
    });
  }

 private:
  void add(const Matrix& rows, size_t num_factors, Index depth) {
    terms_[num_terms_] = {
        summing_columns(rows.from(rows_.first)), {factors_[num_terms_].data(), num_factors}, depth};
    ++num_terms_;
  }

  const Buffers& b_;
  Index expert_;
  Span rows_, columns_;
  std::array<Term, 3> terms_{};
  std::array<std::array<Factor, 2>, 3> factors_;
  size_t num_terms_ = 0;
  Line bias_{};
  Index num_biases_ = 0;
};

// z = x · W1ᵀ and a = activation(z). A tile holds the same columns of the gate and of the up.
// z keeps the gate first, also where W1 and dz interleave it.
inline void up_proj(const Buffers& b, const Task& task) {
  const Span columns = part(b.column_of(task), b.split.gated_columns, b.width);
  const Index stride = b.activation.interleaved ? 2 : 1;
  const Matrix a = b.a.from(0, columns.first);
  Line parted{};
  Sum(b, task, {stride * columns.first, stride * columns.count})
      .outputs(b.x_rows, b.up.weight)
      .outputs(b.up.low, b.up.lora_b)
      .bias(b.up.bias)
      .run(a, [&](Index row, float* gate) __attribute__((flatten)) {
        float* up = gate + (b.activation.gated ? Multiplier::offset(columns.count) : 0);
        if (b.activation.interleaved) {
          up = parted.data();
          for (Index at = 0; at < columns.count; at += kLanes) {
            const auto [even, odd] = at::vec::deinterleave2(load_vector(gate + 2 * at),
                                                            load_vector(gate + 2 * at + kLanes));
            even.store(gate + at);
            odd.store(up + at);
          }
        }
        for (Index half = 0; b.z && half <= b.activation.gated; ++half) {
          b.z.from(0, half * b.width + columns.first).prefetch(row + kRowsAhead, columns.count);
        }
        // With no z to keep, they are rounded where a is going to lie.
        (b.z ? b.z.from(0, columns.first) : a).store_rounded(row, gate, columns.count);
        if (b.activation.gated) {
          (b.z ? b.z.from(0, b.width + columns.first) : a).store_rounded(row, up, columns.count);
        }
        each_vector(columns.count, [&](Index at, Index lanes) __attribute__((always_inline)) {
          b.activation.slopes(load_vector(gate + at, lanes), load_vector(up + at, lanes))
              .value.store(gate + at);
        });
        a.store(row, gate, columns.count);
      });
}

inline void down_proj(const Buffers& b, const Task& task) {
  Sum(b, task, part(b.column_of(task), b.split.columns, b.hidden))
      .outputs(b.a, b.down.weight)
      .outputs(b.down.low, b.down.lora_b)
      .bias(b.down.bias)
      .store(b.out_rows);
}

inline void store_dz(const Buffers& b, Index row, Span columns, const Line& gate, const Line& up) {
  if (!b.activation.interleaved) {
    b.dz.from(0, columns.first).store(row, gate.data(), columns.count);
    if (b.activation.gated) {
      b.dz.from(0, b.width + columns.first).store(row, up.data(), columns.count);
    }
    return;
  }
  float both[2 * Multiplier::kMostColumns];  // NOLINT: only what is read matters.
  for (Index at = 0; at < columns.count; at += kLanes) {
    const auto [first, second] = at::vec::interleave2(load_vector(&gate[at]), load_vector(&up[at]));
    first.store(both + 2 * at);
    second.store(both + 2 * at + kLanes);
  }
  b.dz.from(0, 2 * columns.first).store(row, both, 2 * columns.count);
}

// da = dy · W2, and from it and z: dz, the weighted a, and a part of the routing gradient. The
// parts share that gradient's dy · bias.
inline void act_grad(const Buffers& b, const Task& task) {
  const Span columns = part(b.column_of(task), b.split.act_columns, b.width);
  const Index num_parts = ceil_div(b.width, b.split.act_columns);
  const Span share = part(b.column_of(task), ceil_div(b.hidden, num_parts), b.hidden);
  std::vector<float> bias(b.down.bias ? share.count : 0);
  b.down.bias(task.row, 0).from(share.first).transposed().load(0, bias.data(), std::ssize(bias));
  Line gate{};
  Line up{};
  Sum(b, task, columns)
      .input_grads(b.dy_rows, b.down.weight)
      .input_grads(b.down.dlow, b.down.lora_a)
      .run(b.z.from(0, columns.first), [&](Index row, float* values) __attribute__((flatten)) {
        const Vec weight(*b.row_weights.at<float>(row));
        for (const Matrix& soon : {b.z.from(0, b.width), b.dz, b.dz.from(0, b.width), b.a}) {
          soon.from(0, columns.first).prefetch(row + kRowsAhead, columns.count);
        }
        b.z.from(0, columns.first).load(row, gate.data(), columns.count);
        if (b.activation.gated) {
          b.z.from(0, b.width + columns.first).load(row, up.data(), columns.count);
        }
        Vec products(0);
        each_vector(columns.count, [&](Index at, Index lanes) __attribute__((always_inline)) {
          const auto a =
              b.activation.slopes(load_vector(&gate[at], lanes), load_vector(&up[at], lanes));
          const Vec da = load_vector(values + at, lanes);
          products = at::vec::fmadd(da, a.value, products);
          (da * weight * a.gate).store(&gate[at]);
          (da * weight * a.up).store(&up[at]);
          (a.value * weight).store(values + at);
        });
        b.dy_rows.with_row(row, [&](const auto* dy) {
          each_vector(std::ssize(bias), [&](Index at, Index lanes) {
            products = at::vec::fmadd(load_vector(dy + share.first + at, lanes),
                                      load_vector(&bias[at], lanes), products);
          });
        });
        store_dz(b, row, columns, gate, up);
        b.a.from(0, columns.first).store(row, values, columns.count);
        *b.dweight_parts.at<float>(row, b.column_of(task)) = sum_of(products);
      });
}

inline void gate_grad(const Buffers& b, const Task& task) {
  Sum(b, task, part(b.column_of(task), b.split.columns, b.hidden))
      .input_grads(b.dz, b.up.weight)
      .input_grads(b.up.dlow, b.up.lora_a)
      .store(b.out_rows);
}

template <Linear Buffers::* kLinear>
void low(const Buffers& b, const Task& task) {
  const Linear& linear = b.*kLinear;
  Sum(b, task, part(b.column_of(task), b.split.ranks, linear.lora_a.height))
      .outputs(linear.inputs, linear.lora_a)
      .store(linear.low, linear.scale);
}

template <Linear Buffers::* kLinear>
void low_grad(const Buffers& b, const Task& task) {
  const Linear& linear = b.*kLinear;
  Sum(b, task, part(b.column_of(task), b.split.ranks, linear.lora_a.height))
      .input_grads(linear.dout, linear.lora_b)
      .store(linear.dlow, linear.scale);
}

// A tile of doutᵀ · inputs over one expert's rows, written over a gradient or added to it.
inline void parameter_grad(const Buffers& b, const Task& task, const Parameter& whole, Matrix dout,
                           Matrix inputs, Index tile_rows, Index tile_columns,
                           bool is_narrow = false) {
  const Span rows = b.rows_of(task.expert);
  if (!whole || (rows.count == 0 && b.accumulate)) {
    return;
  }
  const Index tiles_a_half = ceil_div(whole.height, tile_rows);
  const Index half = task.row / tiles_a_half;
  Span outputs = part(task.row % tiles_a_half, tile_rows, whole.height);
  Span columns = part(task.column, tile_columns, whole.width);
  Matrix grad = whole(task.expert, half).from(outputs.first, columns.first);
  dout = dout.from(rows.first, half * whole.height + outputs.first);
  inputs = inputs.from(rows.first, columns.first);
  // The micro-kernel wastes less on a few rows than on a few columns.
  if (is_narrow || (grad.column_stride != 1 && grad.row_stride == 1)) {
    grad = grad.transposed();
    std::swap(dout, inputs);
    std::swap(outputs, columns);
  }
  Line before{};
  for (Index row = 0; rows.count == 0 && row < outputs.count; ++row) {
    grad.store(row, before.data(), columns.count);
  }
  const Factor right = summing_rows(inputs);
  const auto accumulate = [&](Index row, float* values) {
    grad.load(row, before.data(), columns.count);
    add_scaled(values, 1, before.data(), columns.count);
    grad.store(row, values, columns.count);
  };
  multiply(b, Term{summing_rows(dout), right, rows.count}, rows.count ? outputs.count : 0,
           columns.count, grad, b.accumulate ? accumulate : Multiplier::Finish{});
}

template <Linear Buffers::* kLinear>
void weight_grad(const Buffers& b, const Task& task) {
  const Linear& of = b.*kLinear;
  parameter_grad(b, task, of.dweight, of.dout, of.inputs, b.split.grad_rows, b.split.grad_columns);
}

template <Linear Buffers::* kLinear>
void lora_a_grad(const Buffers& b, const Task& task) {
  const Linear& of = b.*kLinear;
  parameter_grad(b, task, of.dlora_a, of.dlow, of.inputs, b.split.ranks, b.split.grad_columns);
}

template <Linear Buffers::* kLinear>
void lora_b_grad(const Buffers& b, const Task& task) {
  const Linear& of = b.*kLinear;
  parameter_grad(b, task, of.dlora_b, of.dout, of.low, b.split.grad_rows, b.split.ranks, true);
}

template <Linear Buffers::* kLinear>
void bias_grad(const Buffers& b, const Task& task) {
  const Linear& of = b.*kLinear;
  parameter_grad(b, task, of.dbias, of.dout, of.bias_inputs, b.split.grad_rows, 1, true);
}

}  // namespace tileweave::moe
