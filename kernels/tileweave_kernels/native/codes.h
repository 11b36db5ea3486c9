// Turns runs of 32 quantised codes into FP32 values, before their scale.
#pragma once

#include <c10/util/Float8_e4m3fn.h>

#include "vectors.h"

namespace tileweave {

constexpr Index kRun = 32;
using Run = std::array<Vec, kRun / kLanes>;

class Codes {
 public:
  // Without a `table` of the 16 values of 4 bits, a code is a byte in E4M3.
  Codes(const float* table, bool high_first) : table_(table), high_first_(high_first) {
    for (size_t at = 0; table && at < sizeof(planes_); ++at) {
      planes_[at % 4][at / 4] = reinterpret_cast<const char*>(table)[at % 64];
    }
  }

  Index bytes(Index num_codes) const { return table_ ? num_codes / 2 : num_codes; }

  // Of code number `index` in a row, which lies in `byte`.
  float value(uint8_t byte, Index index) const {
    return table_ ? table_[(index % 2 == 0) == high_first_ ? byte >> 4U : byte & 15U]
                  : static_cast<float>(c10::Float8_e4m3fn(byte, c10::Float8_e4m3fn::from_bits()));
  }

  // Calls `use` with a function from a run's first byte to its values.
  template <class Use>
  void with_decoder(Use use) const {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
    if (!table_) {
      use([](const uint8_t* codes) __attribute__((always_inline)) { return e4m3(codes); });
      return;
    }
#endif
#ifdef CPU_CAPABILITY_AVX512
    // Each lane takes the 32 bits that hold its code, and the lookup reads their lowest four.
    using Lanes [[gnu::vector_size(64)]] = uint32_t;
    const Lanes lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Lanes shifts = (lanes ^ uint32_t{high_first_}) % 8 * 4;
    use([=, table = Vec::loadu(table_)](const uint8_t* codes) __attribute__((always_inline)) {
      const __m512i words = _mm512_castsi128_si512(sixteen(codes));
      const auto values = [&](uint32_t first) __attribute__((always_inline)) {
        const auto own = Lanes(_mm512_permutexvar_epi32(__m512i(lanes / 8 + first), words));
        return Vec(_mm512_permutexvar_ps(__m512i(own >> shifts), table));
      };
      return Run{values(0), values(2)};
    });
#elif defined(CPU_CAPABILITY_AVX2)
    if (!high_first_ && planes_[0] == Plane{} && planes_[1] == Plane{}) {
      use([low = plane(2), high = plane(3)](const uint8_t* codes)
              __attribute__((always_inline)) { return short_values(codes, low, high); });
    } else {
      use([*this](const uint8_t* codes)
              __attribute__((always_inline)) { return long_values(codes); });
    }
#else
    use([*this](const uint8_t* codes) {
      std::array<float, kRun> values{};
      for (Index at = 0; at < kRun; ++at) {
        values[at] = value(codes[bytes(at)], at);
      }
      Run run;
      for (size_t part = 0; part < run.size(); ++part) {
        run[part] = Vec::loadu(&values[part * kLanes]);
      }
      return run;
    });
#endif
  }

 private:
  // One of the four bytes of each of the table's values, for both halves of a vector.
  using Plane = std::array<char, 32>;

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  C10_ALWAYS_INLINE static __m128i sixteen(const uint8_t* codes) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes));
  }

  // A code's fields, put into an FP16, give 1/256 of its value. Only a NaN's carry into the
  // exponent's top bit, where the sign's extension is taken out again.
  C10_ALWAYS_INLINE static Run e4m3(const uint8_t* codes) {
    Run run;
    for (size_t half = 0; half < 2; ++half) {
      const __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(sixteen(codes + 16 * half)), 7);
      const __m256i carried = _mm256_add_epi16(bits, _mm256_set1_epi16(0x80));
      const __m256i halves = bits ^ (carried & _mm256_set1_epi16(0x4000));
#ifdef CPU_CAPABILITY_AVX512
      run[half] = _mm512_cvtph_ps(halves) * 256;
#else
      run[2 * half] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * 256;
      run[2 * half + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * 256;
#endif
    }
    return run;
  }
#endif

#ifdef CPU_CAPABILITY_AVX2
  C10_ALWAYS_INLINE __m256i plane(size_t at) const { return std::bit_cast<__m256i>(planes_[at]); }

  // Each of a value's bytes is looked up by a shuffle, and then they are put together.
  C10_ALWAYS_INLINE Run long_values(const uint8_t* codes) const {
    // A byte for each code, in the order that the unpacking undoes.
    const __m256i order = _mm256_setr_epi16(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i pairs = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(sixteen(codes)),
                                              order | _mm256_set1_epi16(-256));
    const __m256i at = (high_first_ ? _mm256_slli_epi16(pairs, 8) | _mm256_srli_epi16(pairs, 4)
                                    : _mm256_slli_epi16(pairs, 4) | pairs) &
                       _mm256_set1_epi8(15);
    const auto byte = [&](size_t number) { return _mm256_shuffle_epi8(plane(number), at); };
    const __m256i low = _mm256_unpacklo_epi8(byte(0), byte(1));
    const __m256i high = _mm256_unpacklo_epi8(byte(2), byte(3));
    const __m256i next_low = _mm256_unpackhi_epi8(byte(0), byte(1));
    const __m256i next_high = _mm256_unpackhi_epi8(byte(2), byte(3));
    return {__m256(_mm256_unpacklo_epi16(low, high)), __m256(_mm256_unpackhi_epi16(low, high)),
            __m256(_mm256_unpacklo_epi16(next_low, next_high)),
            __m256(_mm256_unpackhi_epi16(next_low, next_high))};
  }

  // For a table of BF16 values, two of which share a word.
  C10_ALWAYS_INLINE static Run short_values(const uint8_t* codes, __m256i low, __m256i high) {
    const __m256i bytes =
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(sixteen(codes)),
                            _mm256_setr_epi8(0, 4, 0, 4, 1, 5, 1, 5, 8, 12, 8, 12, 9, 13, 9, 13, 2,
                                             6, 2, 6, 3, 7, 3, 7, 10, 14, 10, 14, 11, 15, 11, 15));
    const __m256i at =
        _mm256_blend_epi16(bytes, _mm256_srli_epi16(bytes, 4), 0xAA) & _mm256_set1_epi8(15);
    const __m256i lows = _mm256_shuffle_epi8(low, at), highs = _mm256_shuffle_epi8(high, at);
    const __m256i first = _mm256_unpacklo_epi8(lows, highs),
                  second = _mm256_unpackhi_epi8(lows, highs);
    const __m256i top = _mm256_set1_epi32(-65536);
    return {__m256(_mm256_slli_epi32(first, 16)), __m256(first & top),
            __m256(_mm256_slli_epi32(second, 16)), __m256(second & top)};
  }
#endif

  const float* table_;
  bool high_first_;
  alignas(32) std::array<Plane, 4> planes_{};
};

}  // namespace tileweave
