// A blocked matmul with FP32 sums in a fixed order.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

#include "amx.h"
#include "micro_kernel.h"

namespace tileweave {

// How far ahead of its use a row is asked for.
constexpr Index kRowsAhead = 8;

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

  // Hands each row of the terms' sum to `finish`, while it is in the cache. `touched`, if there is
  // one, has the sum's shape, and `finish` reads or writes it. Without a `finish` the sum is stored
  // there, piece by piece, which hides the stores behind the arithmetic.
  void multiply(c10::ArrayRef<Term> terms, Index num_rows, Index num_columns, bool allow_pairs,
                const Matrix& touched, Finish finish = {}) {
    const Index height = round_up(ceil_div(num_rows, ceil_div(num_rows, kMostRows)), kRowsAtOnce);
    for (Index top = 0; top < num_rows; top += height) {
      const Index rows = std::min(height, num_rows - top);
      for (const Term& term : terms) {
        const bool add = &term != terms.data();
        const Matrix last = touched && &term == &terms.back() ? touched.from(top) : Matrix{};
        const Matrix out = finish ? Matrix{} : last;
        if (num_rows > kFewRows || !has_dense_lines(term)) {
          by_blocks({term.left.from(top, 0), term.rights, term.depth}, rows, num_columns,
                    allow_pairs && has_pairs(term), add, finish ? last : Matrix{}, out);
          continue;
        }
        by_dots(term, rows, num_columns, add);
        if (out) {
          out.store_rows({0, rows}, num_columns, sums_.data(), kSumsStride);
        }
      }
      for (Index row = 0; finish && row < rows; ++row) {
        if (touched && row + kRowsAhead < rows) {
          touched.prefetch(top + row + kRowsAhead, num_columns);
        }
        finish(top + row, &sums_[row * kSumsStride]);
      }
    }
  }

 private:
  // The packed rows and the sums fit a core's L2, and the panel its L1.
  static constexpr Index kMostRows = 288, kFewRows = 4;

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

  void by_blocks(const Term& term, Index rows, Index num_columns, bool pairs, bool add,
                 const Matrix& touched, const Matrix& out) {
    const Index step = pairs ? 2 * kWords : kWords;
    const bool tiles = pairs && blas::could_pack(c10::kBFloat16);
    const Index word_step = tiles ? 16 : kWordsAtOnce;
#ifdef __AMX_BF16__
    if (tiles) {
      amx::configure();
    }
#endif
    const Index across = ceil_div(num_columns, kPanel);
    const Index num_panels = across * std::ssize(term.rights);
    const auto columns_of = [&](Index panel) {
      return std::min(kPanel, num_columns - panel % across * kPanel);
    };
    const auto piece_of = [&](Index panel, Index first) {
      return term.rights[panel / across].from(panel % across * kPanel, first);
    };
    for (Index first = 0; first < term.depth; first += step) {
      const Index depth = std::min(step, term.depth - first);
      const Index next_depth = std::min(step, term.depth - first - depth);
      const Packing packing{pairs, depth, round_up(ceil_div(depth, pairs ? 2 : 1), word_step),
                            expanded_.data()};
      packing.pack(term.left.from(0, first), rows, true, left_.data(), kLeftStride);
      for (Index panel = 0; panel < num_panels; ++panel) {
        packing.pack(piece_of(panel, first), columns_of(panel), false, panel_.data(), kPanel);
        if (panel + 1 < num_panels) {
          ahead_.add(piece_of(panel + 1, first), columns_of(panel + 1), depth);
        } else if (next_depth > 0) {
          ahead_.add(piece_of(0, first + depth), columns_of(0), next_depth);
        }
        if (out && next_depth == 0 && panel + 1 < num_panels) {
          ahead_.add({out.from(0, (panel + 1) * kPanel)}, rows, columns_of(panel + 1));
        }
        if (next_depth > 0) {
          ahead_.add(term.left.from(0, first + depth), rows, next_depth, panel, num_panels);
        } else if (touched) {
          ahead_.add({touched}, rows, num_columns, panel, num_panels);
        }
        by_panel({rows, packing.num_words, left_.data(), panel_.data(), &sums_[panel * kPanel],
                  add || first > 0},
                 pairs, tiles, out && next_depth == 0 ? out.from(0, panel * kPanel) : Matrix{},
                 columns_of(panel));
      }
    }
    blas::brgemm_release(pairs);
  }

  void by_panel(const MicroTile& whole, bool pairs, [[maybe_unused]] bool tiles, const Matrix& out,
                Index num_columns) {
    const auto store = [&](Index row, Index most) {
      if (out) {
        out.store_rows({row, std::min(most, whole.rows - row)}, num_columns,
                       whole.sums + row * kSumsStride, kSumsStride);
      }
    };
#ifdef __AMX_BF16__
    if (tiles) {
      amx::multiply(whole, ahead_.spread(amx::num_turns(whole)));
      store(0, whole.rows);
      return;
    }
#endif
    auto fetch = ahead_.spread(ceil_div(whole.rows, kRowsAtOnce) * num_turns(whole.num_words));
    for (Index row = 0; row < whole.rows; row += kRowsAtOnce) {
      micro_kernel(
          {std::min(kRowsAtOnce, round_up(whole.rows - row, kRowStep)), whole.num_words,
           whole.left + row * kLeftStride, whole.panel, whole.sums + row * kSumsStride, whole.add},
          pairs, fetch);
      store(row, kRowsAtOnce);
    }
  }

  // For a few rows the time is the weights' way from memory, so they are read once, in place.
  void by_dots(const Term& term, Index rows, Index num_columns, bool add) {
    lines_.resize(rows * term.depth);
    for (Index row = 0; row < rows; ++row) {
      term.left.matrix.load(row, &lines_[row * term.depth], term.depth);
    }
    float* sums = sums_.data();
    for (const Factor& right : term.rights) {
      const auto put = [&](Index row, Index column, float value) {
        float& sum = sums[row * kSumsStride + column];
        sum = value + (add ? sum : 0);
      };
      for (Index row = 0; right.quantised && row < rows; ++row) {
        right.quantised.dots(num_columns, &lines_[row * term.depth], term.depth,
                             [&](Index column, float value) { put(row, column, value); });
      }
      right.matrix.with_row(0, [&](const auto* weights) {
        // Four far-apart runs of lines, each of which the hardware then prefetches as a stream.
        const Index quarter = right.quantised ? 0 : ceil_div(num_columns, 4);
        for (Index first = 0; first < quarter; ++first) {
          std::array<Index, 4> columns{};
          std::array<decltype(weights), 4> lines{};
          for (Index run = 0; run < 4; ++run) {
            columns[run] = std::min(first + run * quarter, num_columns - 1);
            lines[run] = weights + columns[run] * right.matrix.row_stride;
          }
          for (Index row = 0; row < rows; ++row) {
            const auto results = dots<1>({&lines_[row * term.depth]}, lines, term.depth);
            for (Index run = 0; run < 4 && first + run * quarter < num_columns; ++run) {
              put(row, columns[run], results[0][run]);
            }
          }
        }
      });
      sums += offset(num_columns);
    }
  }

  alignas(64) std::array<float, kMostRows * kLeftStride> left_{};
  alignas(64) std::array<float, kWords * kPanel> panel_{}, expanded_{};
  alignas(64) std::array<float, kMostRows * kSumsStride> sums_{};
  std::vector<float> lines_;
  Lookahead ahead_;
};

}  // namespace tileweave
