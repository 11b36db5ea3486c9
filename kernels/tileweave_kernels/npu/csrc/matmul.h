// A cube core's BF16 matmul, with FP32 sums in a fixed order.
//
// Operands go from global memory to L1 (pipe MTE2), from there to L0A and L0B (MTE1), through the
// cube (M) into L0C, and out again (FIX). L1, L0A and L0B have two slots each, so one is filled
// while the other is read. A flag's id is its slot.
#pragma once

#include "tiles.h"

namespace tileweave {

constexpr int64_t kUnsplit = INT64_MAX;

// A matrix in two parts: from `row_split` or `column_split` on, it continues at `second`.
struct Operand {
  Address first;
  int64_t stride;
  bool transposed = false;
  Address second = 0;
  int64_t row_split = kUnsplit, column_split = kUnsplit;
};

AICORE inline Operand transpose(const Operand& of) {
  return {of.first, of.stride, !of.transposed, of.second, of.column_split, of.row_split};
}

AICORE inline Address address_of(const Operand& of, int64_t row, int64_t column, int64_t bytes) {
  const bool is_second = row >= of.row_split || column >= of.column_split;
  row -= row >= of.row_split ? of.row_split : 0;
  column -= column >= of.column_split ? of.column_split : 0;
  const int64_t offset = of.transposed ? column * of.stride + row : row * of.stride + column;
  return (is_second ? of.second : of.first) + offset * bytes;
}

enum class Output { kBf16, kFp32, kAddFp32 };

// out[rows, columns] = left[rows, :depth] * right[:depth, columns]
struct Product {
  Operand out, left, right;
  Range rows, columns;
  int64_t depth;
  Output output;
};

constexpr int kFractal = 16;
constexpr int kMostM = 128, kMostN = 256, kMostK = 64, kMostSteps = 4;

// A tile in L0 is m by n by k, and one in L1 is `steps` times as deep.
struct MatmulTiling {
  int64_t m = kMostM, n = kMostN, k = kMostK, steps = kMostSteps;
};

class Matmul {
 public:
  // Every slot starts free.
  AICORE void open() {
    for (int slot = 0; slot < 2; ++slot) {
      set_flag(PIPE_MTE1, PIPE_MTE2, flag_of(slot));
      set_flag(PIPE_M, PIPE_MTE1, flag_of(slot));
    }
    set_flag(PIPE_FIX, PIPE_M, EVENT_ID0);
  }

  // A kernel must leave no flag set.
  AICORE void close() {
    for (int slot = 0; slot < 2; ++slot) {
      wait_flag(PIPE_MTE1, PIPE_MTE2, flag_of(slot));
      wait_flag(PIPE_M, PIPE_MTE1, flag_of(slot));
    }
    wait_flag(PIPE_FIX, PIPE_M, EVENT_ID0);
  }

  // L0C is written out by rows, so a transposed result is the product of the transposes.
  AICORE void run(const Product& of, const MatmulTiling& tiling, Address zeros) {
    const Product swapped{
        transpose(of.out), transpose(of.right), transpose(of.left), of.columns, of.rows, of.depth,
        of.output};
    const Product& product = of.out.transposed ? swapped : of;
    if (product.depth == 0 && product.output == Output::kAddFp32) {
      return;
    }
    const int64_t row_split = least(product.left.row_split, product.out.row_split);
    const int64_t column_split = least(product.right.column_split, product.out.column_split);
    for (int64_t row = product.rows.begin, m = 0; row < product.rows.end; row += m) {
      m = even_share(row, product.rows.end, row_split, tiling.m);
      for (int64_t column = product.columns.begin, n = 0; column < product.columns.end;
           column += n) {
        n = even_share(column, product.columns.end, column_split, tiling.n);
        run_tile(product, tiling, row, column, place<Sums, 0>(0, m, n), zeros);
      }
    }
  }

 private:
  static constexpr int kDepth = kMostK * kMostSteps;
  template <int Rows, int Columns, bool Transposed>
  using Staged = pto::Tile<TileType::Mat, Bf16, Rows, Columns,
                           Transposed ? pto::BLayout::RowMajor : pto::BLayout::ColMajor, DYNAMIC,
                           DYNAMIC, Transposed ? pto::SLayout::ColMajor : pto::SLayout::RowMajor>;
  using Left = pto::TileLeftCompact<Bf16, kMostM, kMostK, DYNAMIC, DYNAMIC>;
  using Right = pto::TileRightCompact<Bf16, kMostK, kMostN, DYNAMIC, DYNAMIC>;
  using Sums = pto::TileAccCompact<float, kMostM, kMostN, DYNAMIC, DYNAMIC>;

  // One operand's current slot in L1. It keeps the layout that the operand has in global memory.
  template <int Rows, int Columns, int Offset>
  struct Panel {
    int slot;
    bool transposed;
    int64_t rows, columns;

    AICORE void load(Address address, int64_t stride) const {
      if (transposed) {
        auto tile = place<Staged<Rows, Columns, true>, Offset, 2>(slot, rows, columns);
        auto source = view_like<ColumnMajor<Bf16>>(tile, address, stride);
        isa::TLOAD(tile, source);
      } else {
        auto tile = place<Staged<Rows, Columns, false>, Offset, 2>(slot, rows, columns);
        auto source = view_like<RowMajor<Bf16>>(tile, address, stride);
        isa::TLOAD(tile, source);
      }
    }

    template <class Tile>
    AICORE void extract(Tile& to, uint16_t row, uint16_t column) const {
      if (transposed) {
        auto tile = place<Staged<Rows, Columns, true>, Offset, 2>(slot, rows, columns);
        isa::TEXTRACT(to, tile, row, column);
      } else {
        auto tile = place<Staged<Rows, Columns, false>, Offset, 2>(slot, rows, columns);
        isa::TEXTRACT(to, tile, row, column);
      }
    }
  };
  using LeftPanel = Panel<kMostM, kDepth, 0>;
  using RightPanel = Panel<kDepth, kMostN, 2 * kBytes<Staged<kMostM, kDepth, false>>>;

  // The size of the tile at `at`. Tiles are about equal, and none crosses `split`.
  AICORE static int64_t even_share(int64_t at, int64_t end, int64_t split, int64_t most) {
    const int64_t rest = (at < split ? least(end, split) : end) - at;
    return least(ceil_div(ceil_div(rest, ceil_div(rest, most)), kFractal) * kFractal, rest);
  }

  // The cube has no way to clear L0C, so a sum of nothing is a product of zeros.
  AICORE void run_tile(const Product& product, const MatmulTiling& tiling, int64_t row,
                       int64_t column, Sums sums, Address zeros) {
    const Operand &left = product.left, &right = product.right;
    const bool is_empty = product.depth == 0;
    const int64_t depth = is_empty ? kFractal : product.depth;
    const int64_t split = least(left.column_split, right.row_split);
    const int64_t m = sums.GetValidRow(), n = sums.GetValidCol();
    wait_flag(PIPE_FIX, PIPE_M, EVENT_ID0);
    for (int64_t at = 0, k = 0; at < depth; at += k) {
      k = least(tiling.k * tiling.steps, (at < split ? least(depth, split) : depth) - at);
      const LeftPanel left_panel{l1_slot_, left.transposed && !is_empty, m, k};
      const RightPanel right_panel{l1_slot_, right.transposed && !is_empty, k, n};
      wait_flag(PIPE_MTE1, PIPE_MTE2, flag_of(l1_slot_));
      left_panel.load(is_empty ? zeros : address_of(left, row, at, 2), is_empty ? k : left.stride);
      right_panel.load(is_empty ? zeros : address_of(right, at, column, 2),
                       is_empty ? n : right.stride);
      set_flag(PIPE_MTE2, PIPE_MTE1, flag_of(l1_slot_));
      wait_flag(PIPE_MTE2, PIPE_MTE1, flag_of(l1_slot_));
      for (int64_t step = 0; step < k; step += tiling.k) {
        multiply(sums, left_panel, right_panel, step, least(tiling.k, k - step), at + step == 0);
      }
      set_flag(PIPE_MTE1, PIPE_MTE2, flag_of(l1_slot_));
      l1_slot_ ^= 1;
    }
    set_flag(PIPE_M, PIPE_FIX, EVENT_ID0);
    wait_flag(PIPE_M, PIPE_FIX, EVENT_ID0);
    store(product, row, column, sums);
    set_flag(PIPE_FIX, PIPE_M, EVENT_ID0);
  }

  AICORE void multiply(Sums& sums, const LeftPanel& left_panel, const RightPanel& right_panel,
                       int64_t step, int64_t k, bool is_first) {
    auto left = place<Left, 0, 2>(l0_slot_, left_panel.rows, k);
    auto right = place<Right, 0, 2>(l0_slot_, k, right_panel.columns);
    wait_flag(PIPE_M, PIPE_MTE1, flag_of(l0_slot_));
    left_panel.extract(left, 0, step);
    right_panel.extract(right, step, 0);
    set_flag(PIPE_MTE1, PIPE_M, flag_of(l0_slot_));
    wait_flag(PIPE_MTE1, PIPE_M, flag_of(l0_slot_));
    if (is_first) {
      isa::TMATMUL(sums, left, right);
    } else {
      isa::TMATMUL_ACC(sums, sums, left, right);
    }
    // The cube orders its own sums only in tiles of ten fractals or more.
    if ((left_panel.rows / kFractal) * (right_panel.columns / kFractal) < 10) {
      pipe_barrier(PIPE_M);
    }
    set_flag(PIPE_M, PIPE_MTE1, flag_of(l0_slot_));
    l0_slot_ ^= 1;
  }

  // Each value has one writer, so the atomic add is as reproducible as a store.
  AICORE static void store(const Product& product, int64_t row, int64_t column, Sums& sums) {
    const Operand& out = product.out;
    if (product.output == Output::kBf16) {
      auto target = view_like<RowMajor<Bf16>>(sums, address_of(out, row, column, 2), out.stride);
      isa::TSTORE(target, sums);
      return;
    }
    auto target = view_like<RowMajor<float>>(sums, address_of(out, row, column, 4), out.stride);
    if (product.output == Output::kFp32) {
      isa::TSTORE(target, sums);
    } else {
      isa::TSTORE<Sums, RowMajor<float>, pto::AtomicType::AtomicAdd>(target, sums);
    }
  }

  int l1_slot_ = 0, l0_slot_ = 0;
};

}  // namespace tileweave
