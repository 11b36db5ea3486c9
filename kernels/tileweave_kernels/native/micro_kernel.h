// The innermost product: a few packed rows times a packed panel, into FP32 sums.
#pragma once

#include <ATen/native/CPUBlas.h>

#include "packing.h"

namespace tileweave {

namespace blas = at::native::cpublas;

// Strides are odd multiples of a cache line, so that rows do not share cache sets.
constexpr Index kWords = 128, kLeftStride = kWords + 16, kSumsStride = kLongestLine + 16;
#ifdef __x86_64__
constexpr Index kPanel = 4 * kLanes;
#else
constexpr Index kPanel = kLongestLine / 2;  // Elsewhere torch hands each call to the BLAS.
#endif
// oneDNN generates code for each shape, so the shapes come in steps.
constexpr Index kRowStep = 3;

struct MicroTile {
  Index rows, num_words;
  const float* left;
  const float* panel;
  float* sums;
  bool add;
};

inline void by_torch(const MicroTile& tile, bool pairs) {
  if (pairs) {
    blas::brgemm(tile.rows, kPanel, 2 * tile.num_words, 2 * kLeftStride, kPanel, kSumsStride,
                 tile.add, reinterpret_cast<const c10::BFloat16*>(tile.left),
                 reinterpret_cast<const c10::BFloat16*>(tile.panel), tile.sums, true);
  } else {
    blas::brgemm(tile.rows, kPanel, tile.num_words, kLeftStride, kPanel, kSumsStride, tile.add,
                 tile.left, tile.panel, tile.sums);
  }
}

#ifdef CPU_CAPABILITY_AVX2
// Its arithmetic is no faster than torch's. But a call costs nothing, so calls can be short, and
// the prefetches between them then hide the operands' way from memory.
constexpr Index kRowsAtOnce = 6;

template <size_t kRows, size_t kVectors>
void in_registers(const MicroTile& tile) {
  const c10::ForcedUnroll<kRows * kVectors> each_sum;
  for (Index column = 0; column < kPanel; column += kVectors * kLanes) {
    auto sums = zeros(std::make_index_sequence<kRows * kVectors>());
#pragma GCC unroll 4
    for (Index word = 0; word < tile.num_words; ++word) {
      each_sum([&](auto at) __attribute__((always_inline)) {
        const Vec right = load_vector(tile.panel + word * kPanel + column + at % kVectors * kLanes);
        sums[at] =
            at::vec::fmadd(Vec(tile.left[at / kVectors * kLeftStride + word]), right, sums[at]);
      });
    }
    each_sum([&, first = tile.sums + column, add = tile.add](auto at)
                 __attribute__((always_inline)) {
                   float* place = first + at / kVectors * kSumsStride + at % kVectors * kLanes;
                   (add ? sums[at] + load_vector(place) : sums[at]).store(place);
                 });
  }
}

inline void micro_kernel(const MicroTile& tile, bool pairs) {
  if (pairs) {
    by_torch(tile, pairs);
  } else {
    tile.rows == kRowsAtOnce ? in_registers<kRowsAtOnce, 2>(tile) : in_registers<kRowStep, 4>(tile);
  }
}
#else
constexpr Index kRowsAtOnce = 48;

inline void micro_kernel(const MicroTile& tile, bool pairs) { by_torch(tile, pairs); }
#endif

}  // namespace tileweave
