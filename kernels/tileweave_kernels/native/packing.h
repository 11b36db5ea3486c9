// Copies a piece of a matmul's factor into the layout of the micro-kernel.
//
// What is packed is 32-bit words along the summed axis. A word is one FP32 value or, where the
// processor multiplies them, a pair of BF16 values.
#pragma once

#include "quantised.h"

namespace tileweave {

// One side of a matmul. Its outer axis is the one that is not summed over.
struct Factor {
  Matrix matrix;
  bool sums_rows = false;
  // If set, it holds the values, and `matrix` only names their dtype.
  Quantised quantised{};

  // The same factor, turned so that it is read along the axis on which its values are adjacent.
  Factor as_stored() const {
    const bool turn = matrix.column_stride != 1 && matrix.row_stride == 1;
    return turn ? Factor{matrix.transposed(), !sums_rows} : *this;
  }

  Factor from(Index outer, Index depth) const {
    const auto [row, column] = sums_rows ? std::pair{depth, outer} : std::pair{outer, depth};
    return {quantised ? matrix : matrix.from(row, column), sums_rows, quantised.from(row, column)};
  }
};

inline Factor summing_rows(const Matrix& matrix) { return Factor{matrix, true}.as_stored(); }

inline Factor summing_columns(const Matrix& matrix) { return Factor{matrix, false}.as_stored(); }

constexpr Index kLongestLine = 256;

struct Packing {
  bool pairs;
  Index depth;      // The values along the summed axis.
  Index num_words;  // The words that hold them, and then zeros.
  float* room;      // As large as a panel.

  // With `outer_first`, target[outer * stride + word], and otherwise target[word * stride + outer].
  // What lies past `num_outer` may be written too, up to a whole vector.
  void pack(const Factor& factor, Index num_outer, bool outer_first, float* target,
            Index stride) const {
    const Index num_lines = factor.sums_rows ? num_words : num_outer;
    const Index length = factor.sums_rows ? num_outer : num_words;
    if (factor.quantised) {
      pack_quantised(factor, num_outer, target, stride);
      return;
    }
    if (factor.sums_rows != outer_first) {
      read_lines(factor, {0, num_lines}, length, target, stride);
      return;
    }
    constexpr Index kStride = kLongestLine + 16;
    if (in_place(factor, num_outer)) {
      for (Index first = 0; first < num_lines; first += kLanes) {
        for (Index at = 0; at < length; at += kLanes) {
          at::vec::transpose_mxn<float, kLanes, kLanes>(factor.matrix.at<float>(first) + at,
                                                        factor.matrix.row_stride / (pairs ? 2 : 1),
                                                        target + at * stride + first, stride);
        }
      }
      return;
    }
    alignas(64) float strip[kLanes * kStride];  // NOLINT: only what is read matters.
    for (Index first = 0; first < num_lines; first += kLanes) {
      read_lines(factor, {first, std::min(kLanes, num_lines - first)}, length, strip, kStride);
      for (Index at = 0; at < length; at += kLanes) {
        at::vec::transpose_mxn<float, kLanes, kLanes>(strip + at, kStride,
                                                      target + at * stride + first, stride);
      }
    }
  }

 private:
  // Of a right factor. Unless its rows are the panel's, they go through a dense piece.
  void pack_quantised(const Factor& factor, Index num_outer, float* panel, Index stride) const {
    const auto& [matrix, sums_rows, quantised] = factor;
    const auto [rows, columns] =
        sums_rows ? std::pair{depth, num_outer} : std::pair{num_outer, depth};
    if (sums_rows && !pairs) {
      quantised.expand(rows, columns, matrix.dtype, panel, stride);
      std::fill(panel + depth * stride, panel + num_words * stride, 0.0F);
      return;
    }
    const Matrix dense{reinterpret_cast<char*>(room), pairs ? c10::kBFloat16 : c10::kFloat,
                       round_up(columns, kRun)};
    if (pairs) {
      quantised.expand(rows, columns, matrix.dtype, dense.at<c10::BFloat16>(0), dense.row_stride);
    } else {
      quantised.expand(rows, columns, matrix.dtype, room, dense.row_stride);
    }
    pack({dense, sums_rows}, num_outer, false, panel, stride);
  }

  // Whether the rows are whole vectors of words as they lie.
  bool in_place(const Factor& factor, Index num_outer) const {
    const Matrix& matrix = factor.matrix;
    const Index per_word = pairs ? 2 : 1;
    return !factor.sums_rows && !matrix.routes && matrix.column_stride == 1 &&
           matrix.value_bytes() * per_word == 4 && matrix.row_stride % per_word == 0 &&
           depth == num_words * per_word && num_words % kLanes == 0 && num_outer % kLanes == 0;
  }

  // Lines with nothing to pad take the shortest way.
  void read_lines(const Factor& factor, Span lines, Index length, float* words,
                  Index stride) const {
    const Index per_word = pairs ? 2 : 1;
    Index done = 0;
    if (factor.matrix.column_stride == 1 && length % Matrix::kLoadedAtOnce == 0) {
      const Index whole = factor.sums_rows             ? depth / per_word - lines.first
                          : depth == length * per_word ? lines.count
                                                       : 0;
      done = std::clamp<Index>(whole, 0, lines.count);
    }
    if (done > 0 && !pairs) {
      factor.matrix.load_rows({lines.first, done}, length, words, stride);
    } else if (done > 0) {
      read_pairs(factor, {lines.first, done}, length, words, stride);
    }
    for (; done < lines.count; ++done) {
      read_line(factor, lines.first + done, length, words + done * stride);
    }
  }

  C10_NOINLINE static void read_pairs(const Factor& factor, Span lines, Index length, float* words,
                                      Index stride) {
    const Matrix matrix = factor.matrix;
    const bool sums_rows = factor.sums_rows;
    for (Index line = lines.first; line < lines.first + lines.count; ++line, words += stride) {
      const auto* low = matrix.at<uint16_t>(sums_rows ? 2 * line : line);
      if (sums_rows) {
        interleave(low, matrix.at<uint16_t>(2 * line + 1), length, words);
      }
      for (Index at = 0; !sums_rows && at < length; at += Matrix::kLoadedAtOnce) {
        std::memcpy(words + at, low + 2 * at, sizeof(float) * Matrix::kLoadedAtOnce);
      }
    }
  }

  C10_ALWAYS_INLINE static void interleave(const uint16_t* low, const uint16_t* high, Index count,
                                           float* words) {
    Index at = 0;
#ifdef CPU_CAPABILITY_AVX512
    const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    for (; at + 2 * kLanes <= count; at += 2 * kLanes) {
      const __m512i lows = _mm512_permutexvar_epi64(order, _mm512_loadu_si512(low + at));
      const __m512i highs = _mm512_permutexvar_epi64(order, _mm512_loadu_si512(high + at));
      _mm512_storeu_si512(words + at, _mm512_unpacklo_epi16(lows, highs));
      _mm512_storeu_si512(words + at + kLanes, _mm512_unpackhi_epi16(lows, highs));
    }
#endif
    for (; at < count; ++at) {
      words[at] = std::bit_cast<float>(low[at] | uint32_t{high[at]} << 16U);
    }
  }

  // The words of one row of the matrix, or of two if pairs run down its columns.
  C10_ALWAYS_INLINE void read_line(const Factor& factor, Index line, Index length,
                                   float* words) const {
    static constexpr std::array<uint16_t, 2 * kLongestLine> kZeros{};
    const Matrix& matrix = factor.matrix;
    const Index row = factor.sums_rows && pairs ? 2 * line : line;
    if (factor.sums_rows && row >= depth) {
      std::fill_n(words, length, 0.0F);
    } else if (!pairs) {
      const Index count = factor.sums_rows ? length : depth;
      matrix.load(line, words, count);
      std::fill(words + count, words + length, 0.0F);
    } else if (factor.sums_rows) {
      const uint16_t* high = row + 1 < depth ? matrix.at<uint16_t>(row + 1) : kZeros.data();
      interleave(matrix.at<uint16_t>(row), high, length, words);
    } else {
      std::fill(words + depth / 2, words + length, 0.0F);
      std::memcpy(words, matrix.at(line), 2 * depth);
    }
  }
};

}  // namespace tileweave
