// The innermost product: a few packed rows times a packed panel, into FP32 sums.
#pragma once

#include <ATen/native/CPUBlas.h>

#include "lookahead.h"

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
constexpr Index kRowStep = 3, kWordsAtOnce = 4;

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

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
// Its arithmetic is no faster than torch's. But it can prefetch as it goes, which hides the
// operands' way from memory.
constexpr Index kRowsAtOnce = 2 * kRowStep;

template <bool kPairs>
C10_ALWAYS_INLINE Vec add_products(Vec left, Vec right, Vec sum) {
#ifdef __AVX512BF16__
  if constexpr (kPairs) {
    return _mm512_dpbf16_ps(sum, std::bit_cast<__m512bh>(left), std::bit_cast<__m512bh>(right));
  }
#endif
  return at::vec::fmadd(left, right, sum);
}

template <size_t kRows, size_t kVectors, bool kPairs>
C10_NOINLINE void in_registers(const MicroTile& tile, Fetcher& fetcher) {
  const c10::ForcedUnroll<kRows * kVectors> each_sum;
  const Index num_steps = kPanel / (kVectors * kLanes) * tile.num_words / kWordsAtOnce;
  // AVX2 has room for one prefetch in its inner loop, and no more.
  const char* const* lines = kManyRegisters ? nullptr : fetcher.hand_over(num_steps);
  const float* end = tile.left + tile.num_words;
  for (Index column = 0; column < kPanel; column += kVectors * kLanes) {
    auto sums = zeros(std::make_index_sequence<kRows * kVectors>());
    const float* right = tile.panel + column;
    for (const float* left = tile.left; left < end; left += kWordsAtOnce) {
      if constexpr (kManyRegisters) {
        fetcher();
      } else {
        Fetcher::fetch(*lines++);
      }
      c10::ForcedUnroll<kWordsAtOnce>()([&](auto word) __attribute__((always_inline)) {
        each_sum([&](auto at) __attribute__((always_inline)) {
          const Vec value(left[at / kVectors * kLeftStride + word]);
          const Vec values = load_vector(right + word * kPanel + at % kVectors * kLanes);
          sums[at] = add_products<kPairs>(value, values, sums[at]);
        });
      });
      right += kWordsAtOnce * kPanel;
    }
    each_sum([&, first = tile.sums + column, add = tile.add](auto at)
                 __attribute__((always_inline)) {
                   float* place = first + at / kVectors * kSumsStride + at % kVectors * kLanes;
                   (add ? sums[at] + load_vector(place) : sums[at]).store(place);
                 });
  }
}

template <bool kPairs>
void in_registers(const MicroTile& tile, Fetcher& fetcher) {
  if (tile.rows == kRowsAtOnce) {
    in_registers<kRowsAtOnce, kManyRegisters ? 4 : 2, kPairs>(tile, fetcher);
  } else {
    in_registers<kRowStep, 4, kPairs>(tile, fetcher);
  }
}

// How many of the fetcher's turns the micro-kernel takes.
inline Index num_turns(Index num_words) { return kManyRegisters ? num_words / kWordsAtOnce : 1; }

inline void micro_kernel(const MicroTile& tile, bool pairs, Fetcher& fetcher) {
  if (!pairs) {
    in_registers<false>(tile, fetcher);
    return;
  }
#ifdef __AVX512BF16__
  in_registers<true>(tile, fetcher);
#else
  by_torch(tile, pairs);
#endif
}
#else
constexpr Index kRowsAtOnce = 48;

inline Index num_turns(Index /*num_words*/) { return 1; }

inline void micro_kernel(const MicroTile& tile, bool pairs, Fetcher& fetcher) {
  fetcher();
  by_torch(tile, pairs);
}
#endif

}  // namespace tileweave
