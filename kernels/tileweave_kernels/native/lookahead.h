// Cache lines that are needed soon. They are fetched a few at a time, beside the arithmetic.
#pragma once

#include "packing.h"

namespace tileweave {

// Where a panel's rows are that long, cache lines are listed in pairs.
constexpr Index kLineBytes = kManyRegisters ? 128 : 64;

// Goes through a list of lines, `share` of them in each turn.
struct Fetcher {
  static constexpr Index kMostHandedOver = 64;
  const char* const* next;
  const char* const* end;
  Index share;

  C10_ALWAYS_INLINE static void fetch(const char* line) {
    for (Index byte = 0; byte < kLineBytes; byte += 64) {
      __builtin_prefetch(line + byte, 0, 2);
    }
  }

  C10_ALWAYS_INLINE void operator()() { fetch_up_to(share); }

  // A turn in which the caller fetches `count` of the lines itself, from the list returned.
  C10_ALWAYS_INLINE const char* const* hand_over(Index count) {
    fetch_up_to(share - count);
    return std::exchange(next, std::min(next + count, end));
  }

 private:
  C10_ALWAYS_INLINE void fetch_up_to(Index count) {
    for (const auto* stop = next + std::min(count, end - next); next < stop; ++next) {
      fetch(*next);
    }
  }
};

class Lookahead {
 public:
  // Share number `share` of `num_shares` of a piece's lines.
  void add(const Factor& piece, Index num_outer, Index depth, Index share = 0,
           Index num_shares = 1) {
    const auto& [matrix, sums_rows, quantised] = piece;
    const auto [height, width] =
        sums_rows ? std::pair{depth, num_outer} : std::pair{num_outer, depth};
    const Index across =
        ceil_div(quantised ? quantised.coding->codes.bytes(width) : width * matrix.value_bytes(),
                 kLineBytes);
    const Index first = share * height / num_shares;
    const Index stop =
        std::min((share + 1) * height / num_shares, first + (kMostLines - count_) / across);
    const Index stride =
        quantised ? quantised.coding->row_stride : matrix.row_stride * matrix.value_bytes();
    const char* start =
        quantised ? reinterpret_cast<const char*>(quantised.codes_at(0, 0)) : matrix.data;
    const char** next = lines_.data() + count_;
    for (Index row = first; row < stop; ++row) {
      const char* line = matrix.routes ? matrix.at(row) : start + row * stride;
      for (const char** end = next + across; next < end; line += kLineBytes) {
        *next++ = line;
        asm("" : "+r"(line));  // There are too few for the vector loop that GCC would make.
      }
    }
    count_ = next - lines_.data();
  }

  // Returns what fetches them all in `num_turns` turns, and makes room for the next.
  Fetcher spread(Index num_turns) {
    const Index count = std::exchange(count_, 0);
    std::fill_n(&lines_[count], Fetcher::kMostHandedOver, reinterpret_cast<const char*>(this));
    return {lines_.data(), &lines_[count], ceil_div(count, num_turns)};
  }

 private:
  static constexpr Index kMostLines = Index{128} * 1024 / kLineBytes;
  Index count_ = 0;
  std::array<const char*, kMostLines + Fetcher::kMostHandedOver> lines_{};
};

}  // namespace tileweave
