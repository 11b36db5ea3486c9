// How a vector core holds the boundary's values.
//
// It takes a task's tokens in groups of 64. A value that each token has one of is a register with
// a lane for each token. The streams go through in patches of 8 tokens by 256 columns.
#pragma once

#include "../vectors.h"

namespace tileweave::mhc {

constexpr int kMostStreams = 8, kMostEntries = kMostStreams * kMostStreams;
constexpr int kMostLogits = kMostEntries + 2 * kMostStreams;
constexpr int kGroupTokens = 64, kPatchTokens = 8, kPatchColumns = 256, kTurnedColumns = 16;

using Lanes = VectorTile<1, kGroupTokens>;
using Block = VectorTile<kPatchTokens, kPatchColumns>;
using Row = VectorTile<1, kPatchColumns>;

// The registers. Those from kNormalised on lie over the blocks.
enum Register : int {
  kMix = 0,
  kPost = kMix + kMostEntries,
  kPre = kPost + kMostStreams,
  kMixSums = kPre + kMostStreams,
  kPostSums = kMixSums + kMostEntries,
  kPreSums = kPostSums + kMostStreams,
  kSquareSum = kPreSums + kMostStreams,
  kNormScale,
  kGain,
  kOverlap,
  kRms,
  kProjectionScale,
  kAlphaSums,
  kTotal = kAlphaSums + 3,
  kTerm,
  kNormalised,
  kLogits = kNormalised + kMostLogits,
  kGradLogits = kLogits + kMostLogits,
  kProbabilities = kGradLogits + kMostLogits,
  kNumRegisters = kProbabilities + kMostEntries,
};

// UB holds the slots, three rows, two blocks of scratch, the registers and the blocks.
constexpr int kSlotBytes = kBytes<Block>, kNumBlocks = 3 + kMostStreams;
constexpr int kRowsAt = Staging::kNumSlots * kSlotBytes;
constexpr int kScratchAt = kRowsAt + 3 * kBytes<Row>;
constexpr int kRegistersAt = kScratchAt + 2 * kBytes<Block>;
constexpr int kBlocksAt = kRegistersAt + kNormalised * kBytes<Lanes>;

template <class Tile>
AICORE inline void load(Staging& staging, Tile to, const Matrix& matrix) {
  if (matrix.type == Type::kBf16) {
    staging.load<Bf16, kSlotBytes>(to, matrix);
  } else if (matrix.type == Type::kFp16) {
    staging.load<half, kSlotBytes>(to, matrix);
  } else {
    staging.load<float, kSlotBytes>(to, matrix);
  }
}

template <class Tile>
AICORE inline void store(Staging& staging, const Matrix& matrix, Tile tile) {
  if (matrix.type == Type::kBf16) {
    staging.store<Bf16, kSlotBytes>(matrix, tile);
  } else if (matrix.type == Type::kFp16) {
    staging.store<half, kSlotBytes>(matrix, tile);
  } else {
    staging.store<float, kSlotBytes>(matrix, tile);
  }
}

template <class Tile>
AICORE inline void round_to_bf16(Tile to, Tile tile) {
  using Narrow = VectorTile<Tile::Rows, Tile::Cols, Bf16>;
  auto narrow = place<Narrow, kScratchAt>(0, tile.GetValidRow(), tile.GetValidCol());
  convert(narrow, tile);
  convert(to, narrow);
}

AICORE inline Block block_of(int index, int64_t rows, int64_t columns) {
  return place<Block, kBlocksAt, kNumBlocks>(index, rows, columns);
}

// `count` tokens from `first` on.
struct Group {
  const MhcArguments& mhc;
  Staging& staging;
  int64_t first, count;
  int64_t index;  // Among all groups.
  int n, num_logits;

  AICORE Lanes operator[](int at) const {
    return place<Lanes, kRegistersAt, kNumRegisters>(at, 1, count);
  }

  AICORE void clear(int at, int width) const {
    for (int column = 0; column < width; ++column) {
      fill((*this)[at + column], 0);
    }
  }

  // Fills `width` registers with columns of these tokens' rows. An absent matrix is zeros.
  AICORE void read(int at, const Matrix& matrix, int width, int first_column = 0) const {
    if (!matrix.address) {
      clear(at, width);
      return;
    }
    for (int column = 0; column < width; column += kTurnedColumns) {
      const int some = least(kTurnedColumns, width - column);
      load(staging, tall(count, some), from(matrix, first, first_column + column));
      turn(wide(kTurnedColumns, kGroupTokens), tall(kGroupTokens, kTurnedColumns));
      convert(registers(at + column, some), wide(some, count));
    }
  }

  AICORE void write(const Matrix& matrix, int at, int width, int first_column = 0) const {
    for (int column = 0; column < width; column += kTurnedColumns) {
      const int some = least(kTurnedColumns, width - column);
      store(staging, from(matrix, first, first_column + column), by_token(at + column, some));
    }
  }

  // Writes the sum over the tokens to this group's row.
  AICORE void write_totals(const Matrix& matrix, int at, int width, int first_column = 0) const {
    for (int column = 0; column < width; column += kTurnedColumns) {
      const int some = least(kTurnedColumns, width - column);
      auto values = by_token(at + column, some);
      auto totals = place<Tall, kScratchAt + kBytes<Tall>>(0, 1, some);
      isa::TCOLSUM(totals, values);
      finish();
      store(staging, from(matrix, index, first_column + column), totals);
    }
  }

 private:
  using Tall = VectorTile<kGroupTokens, kTurnedColumns>;
  using Wide = VectorTile<kTurnedColumns, kGroupTokens>;

  AICORE static Tall tall(int64_t rows, int64_t columns) {
    return place<Tall, kScratchAt>(0, rows, columns);
  }

  AICORE static Wide wide(int64_t rows, int64_t columns) {
    return place<Wide, kScratchAt + kBytes<Tall>>(0, rows, columns);
  }

  AICORE Wide registers(int at, int some) const {
    return place<Wide, kRegistersAt, kNumRegisters, kBytes<Lanes>>(at, some, count);
  }

  // Whole tiles only: for ragged ones the transpose falls back on the scalar unit.
  template <class To, class From>
  AICORE static void turn(To to, From tile) {
    auto scratch = place<Block, kScratchAt, 2>(1, kPatchTokens, kPatchColumns);
    isa::TTRANS(to, tile, scratch);
    finish();
  }

  AICORE Tall by_token(int at, int some) const {
    convert(wide(some, count), registers(at, some));
    turn(tall(kGroupTokens, kTurnedColumns), wide(kTurnedColumns, kGroupTokens));
    return tall(count, some);
  }
};

// Walks a group's streams: down its tokens, and then on to the next columns.
class Patch {
 public:
  AICORE explicit Patch(const Group& group) : group_(group) {}

  AICORE bool exists() const { return column_ < group_.mhc.hidden_size; }
  AICORE bool is_top() const { return token_ == 0; }
  AICORE bool is_bottom() const { return token_ + kPatchTokens >= group_.count; }
  AICORE int64_t column() const { return column_; }

  AICORE void advance() {
    column_ += is_bottom() ? kPatchColumns : 0;
    token_ = is_bottom() ? 0 : token_ + kPatchTokens;
  }

  // Three blocks are for any use, and then there is one for each stream.
  AICORE Block block(int index) const { return block_of(index, rows(), columns()); }
  AICORE Block stream(int index) const { return block(3 + index); }
  AICORE Row row(int index) const { return place<Row, kRowsAt, 3>(index, 1, columns()); }

  AICORE void read(Block to, const Matrix& matrix, int stream = 0) const {
    load(group_.staging, to, part_of(matrix, stream));
  }

  AICORE void write(const Matrix& matrix, Block tile, int stream = 0) const {
    store(group_.staging, part_of(matrix, stream), tile);
  }

  // Row 0, which lasts while the patch goes down.
  AICORE Row norm_weight() const {
    if (is_top()) {
      load(group_.staging, row(0), from(group_.mhc.norm_weight, 0, column_));
    }
    return row(0);
  }

  // to = each token's factor * tile
  AICORE void times(Block to, Block tile, int factor) const {
    scale_rows(to, tile, of_these_tokens<Factors>(factor, rows(), 1));
  }

  AICORE void add_times(Block to, Block tile, int factor) const {
    times(scratch(0), tile, factor);
    add(to, to, scratch(0));
  }

  // The sum over the streams, of stream i times register `first_factor + i * step`.
  AICORE void mix_streams(Block to, int first_factor, int step = 1) const {
    times(to, stream(0), first_factor);
    for (int i = 1; i < group_.n; ++i) {
      add_times(to, stream(i), first_factor + i * step);
    }
  }

  // Adds each token's dot product to a register.
  AICORE void add_dot(int at, Block first, Block second) const {
    auto products = scratch(0), spare = scratch(1);
    auto sums = of_these_tokens<Factors>(kTerm, rows(), 1);
    multiply(products, first, second);
    isa::TROWSUM(sums, products, spare);
    finish();
    auto total = of_these_tokens<Lanes>(at, 1, rows());
    add(total, total, of_these_tokens<Lanes>(kTerm, 1, rows()));
  }

 private:
  using Factors =
      pto::Tile<TileType::Vec, float, kPatchTokens, 1, pto::BLayout::ColMajor, DYNAMIC, DYNAMIC>;
  static constexpr int kPatchesDown = kGroupTokens / kPatchTokens;

  AICORE int64_t rows() const { return least<int64_t>(kPatchTokens, group_.count - token_); }
  AICORE int64_t columns() const {
    return least<int64_t>(kPatchColumns, group_.mhc.hidden_size - column_);
  }
  AICORE Block scratch(int index) const {
    return place<Block, kScratchAt, 2>(index, rows(), columns());
  }

  AICORE Matrix part_of(const Matrix& matrix, int stream) const {
    return from(matrix, group_.first + token_, stream * group_.mhc.hidden_size + column_);
  }

  template <class Tile>
  AICORE Tile of_these_tokens(int at, int64_t height, int64_t width) const {
    return place<Tile, kRegistersAt, kNormalised * kPatchesDown, kBytes<Factors>>(
        at * kPatchesDown + token_ / kPatchTokens, height, width);
  }

  const Group& group_;
  int64_t token_ = 0, column_ = 0;
};

}  // namespace tileweave::mhc
