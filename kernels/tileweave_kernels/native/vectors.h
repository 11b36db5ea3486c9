// Loops over FP32 values, on torch's portable vectors.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/util/Unroll.h>

#include <array>
#include <bit>
#include <cstdint>

namespace tileweave {

using Index = int64_t;
using Vec = at::vec::Vectorized<float>;
constexpr Index kLanes = Vec::size();
constexpr bool kManyRegisters = kLanes > 8;  // AVX-512 has twice as many.

constexpr Index ceil_div(Index dividend, Index divisor) {
  return (dividend + divisor - 1) / divisor;
}

constexpr Index round_up(Index count, Index multiple) {
  return ceil_div(count, multiple) * multiple;
}

// Calls `step(first, lanes)` for each `kVectors` vectors of `count` values. A short load fills up
// with zeros.
template <Index kVectors = 1, class Step>
C10_ALWAYS_INLINE void each_vector(Index count, Step step) {
  Index first = 0;
  for (; first + kVectors * kLanes <= count; first += kVectors * kLanes) {
    step(first, kVectors * kLanes);
  }
  if (first < count) {
    step(first, count - first);
  }
}

template <class T>
C10_ALWAYS_INLINE Vec load_vector(const T* values, Index lanes = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    return Vec::loadu(values, lanes);
  } else {
    std::array<T, kLanes> padded{};
    if (lanes < kLanes) {
      std::copy_n(values, lanes, padded.begin());
    }
    Vec result;
    at::vec::load_to_float(lanes < kLanes ? padded.data() : values, result);
    return result;
  }
}

inline float sum_of(Vec values) { return at::vec::vec_reduce_all<float>(std::plus<>(), values); }

// The fast exponential is good to 20 units in the last place, but loses NaN.
[[gnu::flatten]] inline Vec sigmoid(Vec values) {
  return (Vec(1) / (Vec(1) + values.neg().exp_u20())) | values.isnan();
}

template <class T>
C10_ALWAYS_INLINE void store_vectors(Vec low, Vec high, T* target) {
  if constexpr (std::is_same_v<T, float>) {
    low.store(target);
    high.store(target + kLanes);
#ifdef __AVX512BF16__
  } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
    _mm512_storeu_si512(target, std::bit_cast<__m512i>(_mm512_cvtne2ps_pbh(high, low)));
#endif
  } else {
    at::vec::convert_from_float<T>(low, high).store(target);
  }
}

// Only the first `lanes` of them.
template <class T>
C10_ALWAYS_INLINE void store_vectors(Vec low, Vec high, T* target, Index lanes) {
  std::array<T, 2 * kLanes> padded;  // NOLINT: it is written before it is read.
  store_vectors(low, high, lanes < 2 * kLanes ? padded.data() : target);
  std::copy_n(padded.begin(), lanes % (2 * kLanes), target);
}

// total += factor * values
template <class T>
void add_scaled(float* total, float factor, const T* values, Index count) {
  each_vector(count, [=](Index at, Index lanes) {
    const Vec sum = load_vector(total + at, lanes);
    at::vec::fmadd(Vec(factor), load_vector(values + at, lanes), sum).store(total + at, lanes);
  });
}

// With no loop to fill them, the compiler keeps them in registers.
template <size_t... kIndices>
C10_ALWAYS_INLINE auto zeros(std::index_sequence<kIndices...> /*indices*/) {
  return std::array{Vec(0 * kIndices)...};
}

// The dot product of each of `left` with each of `right`, all in one pass through registers.
template <size_t kRows, size_t kColumns, class T>
C10_ALWAYS_INLINE std::array<std::array<float, kColumns>, kRows> dots(
    const std::array<const float*, kRows>& left, const std::array<const T*, kColumns>& right,
    Index count) {
  const c10::ForcedUnroll<kRows * kColumns> each_sum;
  auto sums = zeros(std::make_index_sequence<kRows * kColumns>());
  each_vector(count, [&](Index at, Index lanes) __attribute__((always_inline)) {
    each_sum([&](auto index) __attribute__((always_inline)) {
      sums[index] = at::vec::fmadd(load_vector(left[index % kRows] + at, lanes),
                                   load_vector(right[index / kRows] + at, lanes), sums[index]);
    });
  });
  std::array<std::array<float, kColumns>, kRows> results{};
  each_sum([&](auto index) __attribute__((always_inline)) {
    results[index % kRows][index / kRows] = sum_of(sums[index]);
  });
  return results;
}

// Four sums run side by side, which is faster and more exact than one.
template <class T>
float dot(const T* left, const T* right, Index count) {
  std::array<Vec, 4> sums{Vec(0), Vec(0), Vec(0), Vec(0)};
  each_vector(count, [&](Index at, Index lanes) {
    const Vec sum =
        at::vec::fmadd(load_vector(left + at, lanes), load_vector(right + at, lanes), sums[0]);
    sums = {sums[1], sums[2], sums[3], sum};
  });
  return sum_of(sums[0] + sums[1] + (sums[2] + sums[3]));
}

}  // namespace tileweave
