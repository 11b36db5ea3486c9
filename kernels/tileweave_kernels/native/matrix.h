// A view of a matrix in BF16, FP16 or FP32, whose rows are read and written as FP32.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstring>

#include "vectors.h"

namespace tileweave {

struct Span {
  Index first, count;
};

// Run number `index` of `size` out of `total`. The last may be short, and those after it empty.
inline Span part(Index index, Index size, Index total) {
  return {index * size, std::clamp<Index>(total - index * size, 0, size)};
}

struct Matrix {
  char* data = nullptr;
  c10::ScalarType dtype = c10::kFloat;
  Index row_stride = 0;
  Index column_stride = 1;
  // If set, row r is the one that holds route routes[r], where each holds `top_k` of them.
  const int32_t* routes = nullptr;
  int32_t top_k = 1;

  explicit operator bool() const { return data != nullptr; }

  Index value_bytes() const { return dtype == c10::kFloat ? 4 : 2; }

  template <class T = char>
  T* at(Index row, Index column = 0) const {
    const Index stored = routes ? routes[row] / top_k : row;
    return reinterpret_cast<T*>(data +
                                (stored * row_stride + column * column_stride) * value_bytes());
  }

  // The part from a row and a column on.
  Matrix from(Index row, Index column = 0) const {
    Matrix part = *this;
    part.data += ((routes ? 0 : row * row_stride) + column * column_stride) * value_bytes();
    part.routes = routes ? routes + row : nullptr;
    return part;
  }

  Matrix gathered(const int32_t* row_route, Index routes_a_row) const {
    return {data, dtype, row_stride, column_stride, row_route, static_cast<int32_t>(routes_a_row)};
  }

  Matrix transposed() const { return {data, dtype, column_stride, row_stride}; }

  // Calls `use` with a row's pointer, of the type that it holds.
  template <class Use>
  C10_ALWAYS_INLINE void with_row(Index row, Use use) const {
    if (dtype == c10::kFloat) {
      use(at<float>(row));
    } else if (dtype == c10::kBFloat16) {
      use(at<c10::BFloat16>(row));
    } else {
      use(at<c10::Half>(row));
    }
  }

  C10_ALWAYS_INLINE void load(Index row, float* __restrict values, Index count) const {
    with_row(row, [=, step = column_stride](const auto* source) __attribute__((always_inline)) {
      Index done = 0;
      for (; step == 1 && done + kLanes <= count; done += kLanes) {
        load_vector(source + done).store(values + done);
      }
      for (; done < count; ++done) {
        values[done] = source[done * step];
      }
    });
  }

  // A loop over single vectors would be turned into calls of memmove.
  static constexpr Index kLoadedAtOnce = 4 * kLanes;

  // Of dense rows, in whole steps.
  void load_rows(Span rows, Index count, float* __restrict target, Index stride) const {
    with_row(rows.first, [=, *this](const auto* source) __attribute__((always_inline)) {
      for (Index row = 0; row < rows.count; ++row, source += row_stride) {
        if (routes) {
          source = reinterpret_cast<decltype(source)>(at(rows.first + row));
        }
        for (Index done = 0; done < count; done += kLoadedAtOnce) {
          c10::ForcedUnroll<kLoadedAtOnce / kLanes>()([&](auto at) __attribute__((always_inline)) {
            load_vector(source + done + at * kLanes)
                .store(target + row * stride + done + at * kLanes);
          });
        }
      }
    });
  }

  C10_ALWAYS_INLINE void store_rows(Span rows, Index count, const float* __restrict values,
                                    Index stride) const {
    with_row(rows.first, [=, *this](auto* target) __attribute__((always_inline)) {
      const float* line = values;
      for (Index row = 0; row < rows.count; ++row, target += row_stride, line += stride) {
        Index done = 0;
        for (; column_stride == 1 && done + 2 * kLanes <= count; done += 2 * kLanes) {
          store_vectors(load_vector(line + done), load_vector(line + done + kLanes), target + done);
        }
        for (; done < count; ++done) {
          target[done * column_stride] = line[done];
        }
      }
    });
  }

  void store(Index row, const float* values, Index count) const {
    store_rows({row, 1}, count, values, 0);
  }

  // Also leaves in `values` what the matrix now holds.
  void store_rounded(Index row, float* values, Index count) const {
    store(row, values, count);
    if (dtype != c10::kFloat) {
      load(row, values, count);
    }
  }

  // Asks for the start of a dense row in the nearest cache.
  C10_ALWAYS_INLINE void prefetch(Index row, Index count) const {
    const char* start = at(row);
    for (Index byte = 0; byte < count * value_bytes(); byte += 64) {
      __builtin_prefetch(start + byte);
    }
  }

  // From a matrix of the same dtype. The rows of both are dense.
  void copy(Index row, const Matrix& source, Index source_row, Index count) const {
    std::memcpy(at(row), source.at(source_row), count * value_bytes());
  }
};

}  // namespace tileweave
