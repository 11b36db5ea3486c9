// Products of a few long rows, which are read and written in place, in their own dtype.
#pragma once

#include "../matrix.h"

namespace tileweave::mhc {

// Such as a token's streams, with its sublayer's output as an `extra` row at the end.
template <class T>
struct Rows {
  T* first;
  Index count, stride;
  T* extra = nullptr;

  Index size() const { return count + (extra != nullptr); }

  // Past the end it gives the last row again, which fills a block of registers.
  T* operator[](Index row) const {
    return row >= count && extra ? extra : first + std::min(row, count - 1) * stride;
  }

  // Asks for a column of the next token's rows.
  C10_ALWAYS_INLINE void prefetch_next(Index column) const {
    for (Index row = count; row < 2 * count; ++row) {
      __builtin_prefetch(first + row * stride + column, 0, 2);
    }
    if (extra) {
      __builtin_prefetch(extra + stride + column, 0, 2);
    }
    asm volatile("");  // GCC drops the call of a function that only prefetches.
  }
};

// Each row of `out` becomes its column of `weights` times `rows`. `kOut` are summed at once.
// `ahead` is called with the columns as they are reached.
template <size_t kOut, class In, class Out>
C10_NOINLINE void mix(const Matrix weights, const Rows<In> rows, const Rows<Out> out, Index length,
                      const auto ahead) {
  const c10::ForcedUnroll<kOut> each_out;
  for (Index top = 0; top < out.size(); top += kOut) {
    std::array<Out*, kOut> targets{};
    std::array<const float*, kOut> factors{};
    each_out([&](auto at) {
      targets[at] = out[top + at];
      factors[at] = weights.at<float>(0, std::min<Index>(top + at, out.size() - 1));
    });
    each_vector<2>(length, [&](Index column, Index lanes) __attribute__((always_inline)) {
      auto lows = zeros(std::make_index_sequence<kOut>());
      auto highs = lows;
      ahead(column);
      for (Index row = 0; row < rows.size(); ++row) {
        const Vec low = load_vector(rows[row] + column, std::min(lanes, kLanes));
        const Vec high = load_vector(rows[row] + column + kLanes, std::max(lanes, kLanes) - kLanes);
        each_out([&](auto at) __attribute__((always_inline)) {
          const Vec factor(factors[at][row * weights.row_stride]);
          lows[at] = at::vec::fmadd(factor, low, lows[at]);
          highs[at] = at::vec::fmadd(factor, high, highs[at]);
        });
      }
      each_out([&](auto at) __attribute__((always_inline)) {
        store_vectors(lows[at], highs[at], targets[at] + column, lanes);
      });
    });
  }
}

// out[j * out_stride + i] += row i of `left` · row j of `right`, for `kLeft` x `kRight` at once.
template <size_t kLeft, size_t kRight, class T>
C10_NOINLINE void cross(const Rows<float> left, const Rows<T> right, Index length, float* out,
                        Index out_stride) {
  constexpr Index kDepth = 1024;  // Left rows of this length stay in the nearest cache.
  const auto lines = [](auto pointers, const auto& rows, Index first, Index at) {
    for (auto& pointer : pointers) {
      pointer = rows[first++] + at;
    }
    return pointers;
  };
  for (Index at = 0; at < length; at += kDepth) {
    for (Index i = 0; i < left.size(); i += kLeft) {
      for (Index j = 0; j < right.size(); j += kRight) {
        const auto sums = dots(lines(std::array<const float*, kLeft>{}, left, i, at),
                               lines(std::array<const T*, kRight>{}, right, j, at),
                               std::min(kDepth, length - at));
        for (Index row = j; row < std::min<Index>(j + kRight, right.size()); ++row) {
          for (Index column = i; column < std::min<Index>(i + kLeft, left.size()); ++column) {
            out[row * out_stride + column] += sums[column - i][row - j];
          }
        }
      }
    }
  }
}

// FP32 values as a matrix.
inline Matrix dense(float* values, Index row_stride) {
  return {reinterpret_cast<char*>(values), c10::kFloat, row_stride};
}

}  // namespace tileweave::mhc
