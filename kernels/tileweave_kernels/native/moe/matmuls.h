// The six matmul ops, each as the function that computes one task.
#pragma once

#include "../multiply.h"
#include "../workers.h"
#include "state.h"

namespace tileweave::moe {

using Line = std::array<float, Multiplier::kMostColumns>;

inline void multiply(const State& s, c10::ArrayRef<Term> terms, Index num_rows, Index num_columns,
                     const Matrix& touched, Multiplier::Finish finish) {
  if (num_rows > 0) {
    Multiplier::of_this_thread().multiply(terms, num_rows, num_columns, s.pairs, touched, finish);
  }
}

// z = x · W1ᵀ and a = activation(z). A tile holds the same columns of the gate and of the up.
inline void up_proj(const State& s, const Task& task) {
  const Span rows = s.rows_of(task.row);
  const Span columns = part(task.column, s.split.gated_columns, s.width);
  const std::array<Factor, 2> weights{summing_columns(s.w1[0][task.row].from(columns.first)),
                                      summing_columns(s.w1[1][task.row].from(columns.first))};
  const Term term{summing_columns(s.x_rows.from(rows.first)), weights, s.hidden};
  multiply(
      s, term, rows.count, columns.count, s.a.from(rows.first, columns.first),
      [&](Index line, float* gate) {
        const Index row = rows.first + line;
        float* up = gate + Multiplier::offset(columns.count);
        // With no z to keep, they are rounded where a is going to lie.
        const Matrix a = s.a.from(row, columns.first);
        (s.z ? s.z.from(row, columns.first) : a).store_rounded(0, gate, columns.count);
        (s.z ? s.z.from(row, s.width + columns.first) : a).store_rounded(0, up, columns.count);
        each_vector(columns.count, [&](Index at, Index lanes) {
          s.activation(load_vector(gate + at, lanes), load_vector(up + at, lanes)).store(gate + at);
        });
        a.store(0, gate, columns.count);
      });
}

inline void down_proj(const State& s, const Task& task) {
  const Span rows = s.rows_of(task.row);
  const Span columns = part(task.column, s.split.columns, s.hidden);
  const Factor weights = summing_columns(s.w2[task.row].from(columns.first));
  const Matrix y = s.out_rows.from(rows.first, columns.first);
  multiply(s, Term{summing_columns(s.a.from(rows.first)), weights, s.width}, rows.count,
           columns.count, y,
           [&](Index row, float* values) { y.store(row, values, columns.count); });
}

// da = dy · W2, and from it and z: dz, the weighted a, and a part of the routing gradient.
inline void act_grad(const State& s, const Task& task) {
  const Span rows = s.rows_of(task.row);
  const Span columns = part(task.column, s.split.columns, s.width);
  const Factor weights = summing_rows(s.w2[task.row].from(0, columns.first));
  const Term term{summing_columns(s.dy_rows.from(rows.first)), weights, s.hidden};
  Line gate{};
  Line up{};
  multiply(s, term, rows.count, columns.count, s.z.from(rows.first, columns.first),
           [&](Index line, float* values) {
             const Index row = rows.first + line;
             const Vec weight(*s.row_weights.at<float>(row));
             s.z.from(0, columns.first).load(row, gate.data(), columns.count);
             s.z.from(0, s.width + columns.first).load(row, up.data(), columns.count);
             Vec products(0);
             each_vector(columns.count, [&](Index at, Index lanes) {
               const auto a =
                   s.activation.slopes(load_vector(&gate[at], lanes), load_vector(&up[at], lanes));
               const Vec da = load_vector(values + at, lanes);
               products = at::vec::fmadd(da, a.value, products);
               (da * weight * a.gate).store(&gate[at]);
               (da * weight * a.up).store(&up[at]);
               (a.value * weight).store(values + at);
             });
             s.dz.from(0, columns.first).store(row, gate.data(), columns.count);
             s.dz.from(0, s.width + columns.first).store(row, up.data(), columns.count);
             s.a.from(0, columns.first).store(row, values, columns.count);
             *s.dweight_parts.at<float>(row, task.column) = sum_of(products);
           });
}

inline void gate_grad(const State& s, const Task& task) {
  const Span rows = s.rows_of(task.row);
  const Span columns = part(task.column, s.split.columns, s.hidden);
  const Factor gate = summing_rows(s.w1[0][task.row].from(0, columns.first));
  const Factor up = summing_rows(s.w1[1][task.row].from(0, columns.first));
  const std::array<Term, 2> terms{
      Term{summing_columns(s.dz.from(rows.first)), gate, s.width},
      Term{summing_columns(s.dz.from(rows.first, s.width)), up, s.width}};
  const Matrix dx = s.out_rows.from(rows.first, columns.first);
  multiply(s, terms, rows.count, columns.count, dx,
           [&](Index row, float* values) { dx.store(row, values, columns.count); });
}

// A tile of doutᵀ · inputs over one expert's rows, written over `grad` or added to it.
inline void weight_grad(const State& s, Span rows, Matrix dout, Span outputs, Matrix inputs,
                        Span columns, Matrix grad) {
  if (!grad || (rows.count == 0 && s.accumulate)) {
    return;
  }
  grad = grad.from(outputs.first, columns.first);
  dout = dout.from(rows.first, outputs.first);
  inputs = inputs.from(rows.first, columns.first);
  if (grad.column_stride != 1 && grad.row_stride == 1) {
    grad = grad.transposed();
    std::swap(dout, inputs);
    std::swap(outputs, columns);
  }
  Line before{};
  for (Index row = 0; rows.count == 0 && row < outputs.count; ++row) {
    grad.store(row, before.data(), columns.count);
  }
  const Factor right = summing_rows(inputs);
  multiply(s, Term{summing_rows(dout), right, rows.count}, rows.count ? outputs.count : 0,
           columns.count, grad, [&](Index row, float* values) {
             if (s.accumulate) {
               grad.load(row, before.data(), columns.count);
               add_scaled(values, 1, before.data(), columns.count);
             }
             grad.store(row, values, columns.count);
           });
}

inline void w1_grad(const State& s, const Task& task) {
  const Index tiles_a_half = ceil_div(s.width, s.split.columns);
  const Index half = task.row / tiles_a_half;
  const Span outputs = part(task.row % tiles_a_half, s.split.columns, s.width);
  weight_grad(s, s.rows_of(task.expert), s.dz.from(0, half * s.width), outputs, s.x_rows,
              part(task.column, s.split.columns, s.hidden), s.dw1[half][task.expert]);
}

inline void w2_grad(const State& s, const Task& task) {
  weight_grad(s, s.rows_of(task.expert), s.dy_rows, part(task.row, s.split.columns, s.hidden), s.a,
              part(task.column, s.split.columns, s.width), s.dw2[task.expert]);
}

}  // namespace tileweave::moe
