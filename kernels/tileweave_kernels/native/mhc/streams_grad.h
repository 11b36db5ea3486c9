// The backward's steps toward the streams. A task takes each tile of its tokens through them all.
#pragma once

#include "forward.h"
#include "parameter_grad.h"

namespace tileweave::mhc {

// Turns the gradient of the block's input into that of v, and adds to the norm weight's.
inline void norm_grad(const Buffers& b, Index token, Index row, float* v, float* grad) {
  const Vec scale(b.norm_scale(token));
  auto* sums = b.norm_weight_sums.at<float>(row);
  each_vector(b.hidden, [&](Index at, Index lanes) {
    const Vec normalised = load_vector(v + at, lanes) * scale;
    const Vec given = load_vector(grad + at, lanes);
    at::vec::fmadd(given, normalised, load_vector(sums + at, lanes)).store(sums + at, lanes);
    (given * load_vector(&b.norm_weight[at], lanes) * scale).store(grad + at, lanes);
    normalised.store(v + at, lanes);
  });
  add_scaled(grad, -dot(grad, v, b.hidden) / static_cast<float>(b.hidden), v, b.hidden);
}

// Leaves the gradient of v in the tile, and its products with the streams in `pre_sums`.
template <class T>
void pre_grad(const Buffers& b, const Tile& tile, Index line, Index row) {
  const Index token = tile.first + line;
  float* grad = tile.grad_v + line * b.hidden;
  b.grad_block_input.load(token, grad, b.hidden);
  if (!b.norm_weight.empty()) {
    input_mix<T>(b, tile, token, b.grad_block_input);
    norm_grad(b, token, row, tile.v, grad);
  }
  float* pre_sums = tile.pre_sums + line * b.n;
  std::fill_n(pre_sums, b.n, 0.0F);
  cross<1, 4>({grad, 1, 0}, b.rows_of<T>(b.streams, {}, token), b.hidden, pre_sums, 1);
  if (b.grad_previous.pre) {
    b.grad_previous.pre.store(token, pre_sums, b.n);
  }
}

// Leaves in the tile the gradient of some columns of one stream: the sum of what the caller gave,
// and of what comes from each of its readers here.
template <class T>
void stream_grad(const Buffers& b, const Tile& tile, Index stream, Span columns) {
  const Index column = stream * b.hidden + columns.first;
  const Matrix given =
      b.grad_new_residual ? b.grad_new_residual.from(tile.first, column) : Matrix{};
  const Matrix streams = b.streams.from(tile.first, column);
  const auto finish = [&](Index line, const float* projected) {
    float weight = 0;
    if (b.grad_block_input) {
      b.pre.from(0, stream).load(tile.first + line, &weight, 1);
    }
    if (projected) {
      streams.prefetch(line + kRowsAhead, columns.count);
    }
    const Vec pre(weight), gain(tile.gains[line]);
    const T* values = streams.at<T>(line);
    const T* outer = given ? given.at<T>(line) : nullptr;
    const float* grad_v =
        b.grad_block_input ? tile.grad_v + line * b.hidden + columns.first : nullptr;
    float* grad = tile.grad_streams + (line * b.n + stream) * kChunk + columns.first % kChunk;
    each_vector(columns.count, [=](Index at, Index lanes) __attribute__((always_inline)) {
      Vec sum = outer ? load_vector(outer + at, lanes) : Vec(0);
      if (grad_v) {
        sum = at::vec::fmadd(pre, load_vector(grad_v + at, lanes), sum);
      }
      if (projected) {
        sum = sum +
              at::vec::fmadd(gain, load_vector(values + at, lanes), load_vector(projected + at));
      }
      sum.store(grad + at);
    });
  };
  if (b.phi) {
    const Factor phi{b.phi.from(0, column), true};
    Multiplier::of_this_thread().multiply(
        Term{{b.grad_projected.from(tile.first)}, phi, b.num_logits}, tile.count, columns.count,
        false, given, finish);
  }
  for (Index line = 0; !b.phi && line < tile.count; ++line) {
    finish(line, nullptr);
  }
}

// Of a chunk of a token's columns. It adds to the sums that become the previous mixes' gradients.
template <class T>
void post_mix_grad(const Buffers& b, const Tile& tile, Index line, Span chunk) {
  const Index token = tile.first + line;
  const Rows<float> grads{tile.grad_streams + line * b.n * kChunk, b.n, kChunk};
  if (!b.previous_output) {
    for (Index stream = 0; stream < b.n; ++stream) {
      b.grad_residual.from(0, stream * b.hidden + chunk.first)
          .store(token, grads[stream], chunk.count);
    }
    return;
  }
  const auto previous = b.rows_of<T>(b.residual, b.previous_output, token, chunk.first);
  const auto out = b.rows_of<T>(b.grad_residual, b.grad_previous_output, token, chunk.first);
  mix<5>(post_weights(b, tile, token).transposed(), grads, out, chunk.count, [=](Index column) {
    previous.prefetch_next(column);
    out.prefetch_next(column);
  });
  float* sums = tile.mix_sums + line * b.n * (b.n + 1);
  if (chunk.first == 0) {
    std::fill_n(sums, b.n * (b.n + 1), 0.0F);
  }
  cross<kManyRegisters ? 4 : 2, 5>(grads, previous, chunk.count, sums, b.n);
  if (chunk.first + chunk.count == b.hidden) {
    b.grad_previous.residual.store(token, sums, b.n * b.n);
    b.grad_previous.post.store(token, sums + b.n * b.n, b.n);
  }
}

// `T` is the streams' dtype.
template <class T>
void boundary_grad(const Buffers& b, const Task& task) {
  constexpr Index kColumns = Multiplier::kMostColumns;
  Tile tile = Tile::of_this_thread(b);
  Mapping mapping(b);
  if (b.phi && task.row * b.rows < b.num_tokens) {
    clear_sums(b, task.row);
  }
  tile.for_task(b, task.row, [&] {
    for (Index line = 0; b.grad_block_input && line < tile.count; ++line) {
      pre_grad<T>(b, tile, line, task.row);
    }
    for (Index line = 0; b.phi && line < tile.count; line += kLanes) {
      mapping.backward(tile, line, task.row);
    }
    for (Index first = 0; first < b.hidden; first += kChunk) {
      const Index end = std::min(first + kChunk, b.hidden);
      for (Index stream = 0; stream < b.n; ++stream) {
        for (Index at = first; at < end; at += kColumns) {
          stream_grad<T>(b, tile, stream, {at, std::min(kColumns, end - at)});
        }
      }
      for (Index line = 0; line < tile.count; ++line) {
        post_mix_grad<T>(b, tile, line, {first, end - first});
      }
    }
  });
}

}  // namespace tileweave::mhc
