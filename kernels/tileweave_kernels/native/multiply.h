// A blocked matmul around torch's micro-kernel, with FP32 sums in a fixed order.
#pragma once

#include <ATen/native/CPUBlas.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

#include "packing.h"

namespace tileweave {

namespace blas = at::native::cpublas;

// `left` times each of `rights`, which lie side by side in the result.
struct Term {
  Factor left;
  c10::ArrayRef<Factor> rights;
  Index depth;
};

class Multiplier {
 public:
  static constexpr Index kMostColumns = kLongestLine;  // Of all of a term's `rights` together.
  using Finish = c10::function_ref<void(Index row, float* values)>;

  static Multiplier& of_this_thread() {
    thread_local const auto multiplier = std::make_unique<Multiplier>();
    return *multiplier;
  }

  // Where the values of a term's second right factor begin.
  static Index offset(Index num_columns) { return round_up(num_columns, kPanel); }

  // Hands each row of the terms' sum to `finish`, while it is in the cache.
  void multiply(c10::ArrayRef<Term> terms, Index num_rows, Index num_columns, bool allow_pairs,
                Finish finish) {
    const Index height = round_up(ceil_div(num_rows, ceil_div(num_rows, kMostRows)), kRowStep);
    for (Index top = 0; top < num_rows; top += height) {
      const Index rows = std::min(height, num_rows - top);
      if (num_rows <= kFewRows && terms.size() == 1 && has_dense_lines(terms[0])) {
        by_dots(terms[0], rows, num_columns);
      } else {
        for (const Term& term : terms) {
          by_blocks(term, top, rows, num_columns, allow_pairs && has_pairs(term),
                    &term != terms.data());
        }
      }
      for (Index row = 0; row < rows; ++row) {
        finish(top + row, &sums_[row * kWideStride]);
      }
    }
  }

 private:
  // The packed pieces and the sums fit a core's L2, and a panel of the right piece its L1.
  static constexpr Index kMostRows = 240, kWords = 128, kFewRows = 4;
  static constexpr Index kLeftStride = kWords + 16, kWideStride = kMostColumns + 16;
  // oneDNN generates code for each shape, so the shapes come in steps.
  static constexpr Index kRowsAtOnce = 48, kRowStep = 3;
#ifdef __x86_64__
  static constexpr Index kPanel = 4 * kLanes;
#else
  static constexpr Index kPanel = kMostColumns / 2;  // Elsewhere each call goes to the BLAS.
#endif

  static bool has_dense_lines(const Term& term) {
    return !term.left.sums_rows &&
           std::all_of(term.rights.begin(), term.rights.end(), [](const Factor& right) {
             return !right.sums_rows && right.matrix.column_stride == 1;
           });
  }

  static bool has_pairs(const Term& term) {
    const auto fits = [](const Factor& factor) {
      return factor.matrix.dtype == c10::kBFloat16 && factor.matrix.column_stride == 1;
    };
    return fits(term.left) && std::all_of(term.rights.begin(), term.rights.end(), fits);
  }

  void by_blocks(const Term& term, Index top, Index rows, Index num_columns, bool pairs, bool add) {
    const Index step = pairs ? 2 * kWords : kWords;
    const Index width = offset(num_columns);
    // AMX takes 16 words at a time.
    const Index word_step = pairs && blas::could_pack(c10::kBFloat16) ? 16 : 4;
    for (Index first = 0; first < term.depth; first += step) {
      const Index depth = std::min(step, term.depth - first);
      const Packing packing{pairs, depth, round_up(ceil_div(depth, pairs ? 2 : 1), word_step)};
      packing.pack(term.left.from(top, first), rows, true, left_.data(), kLeftStride);
      Index end = 0;
      for (const Factor& right : term.rights) {
        packing.pack(right.from(0, first), num_columns, false, &right_[end], kWideStride);
        end += width;
      }
      for (Index column = 0; column < end; column += kPanel) {
        for (Index row = 0; row < rows; row += kRowsAtOnce) {
          const Index count = std::min(kRowsAtOnce, round_up(rows - row, kRowStep));
          product(packing, count, row, column, add || first > 0);
        }
      }
    }
    blas::brgemm_release(pairs);
  }

  void product(const Packing& packing, Index rows, Index row, Index column, bool add) {
    const float* left = &left_[row * kLeftStride];
    const float* right = &right_[column];
    float* sums = &sums_[row * kWideStride + column];
    if (packing.pairs) {
      blas::brgemm(rows, kPanel, 2 * packing.num_words, 2 * kLeftStride, kWideStride, kWideStride,
                   add, reinterpret_cast<const c10::BFloat16*>(left),
                   reinterpret_cast<const c10::BFloat16*>(right), sums, true);
    } else {
      blas::brgemm(rows, kPanel, packing.num_words, kLeftStride, kWideStride, kWideStride, add,
                   left, right, sums);
    }
  }

  // For a few rows the time is the weights' way from memory, so they are read once, in place.
  void by_dots(const Term& term, Index rows, Index num_columns) {
    lines_.resize(rows * term.depth);
    for (Index row = 0; row < rows; ++row) {
      term.left.matrix.load(row, &lines_[row * term.depth], term.depth);
    }
    float* sums = sums_.data();
    for (const Factor& right : term.rights) {
      right.matrix.with_row(0, [&](const auto* weights) {
        // Four far-apart runs of lines, each of which the hardware then prefetches as a stream.
        const Index quarter = ceil_div(num_columns, 4);
        for (Index first = 0; first < quarter; ++first) {
          std::array<Index, 4> columns{};
          std::array<decltype(weights), 4> lines{};
          for (Index run = 0; run < 4; ++run) {
            columns[run] = std::min(first + run * quarter, num_columns - 1);
            lines[run] = weights + columns[run] * right.matrix.row_stride;
          }
          for (Index row = 0; row < rows; ++row) {
            const auto results = dots<1>({&lines_[row * term.depth]}, lines, term.depth);
            for (Index run = 0; run < 4; ++run) {
              sums[row * kWideStride + columns[run]] = results[0][run];
            }
          }
        }
      });
      sums += offset(num_columns);
    }
  }

  alignas(64) std::array<float, kMostRows * kLeftStride> left_{};
  alignas(64) std::array<float, kWords * kWideStride> right_{};
  alignas(64) std::array<float, kMostRows * kWideStride> sums_{};
  std::vector<float> lines_;
};

}  // namespace tileweave
