// A vector core's arithmetic, which is all in FP32, and its way to and from global memory.
#pragma once

#include <type_traits>

#include "tiles.h"

namespace tileweave {

template <int Rows, int Columns, class T = float>
using VectorTile =
    pto::Tile<TileType::Vec, T, Rows, Columns, pto::BLayout::RowMajor, DYNAMIC, DYNAMIC>;

// The vector pipe may start an instruction before the last has ended, so each is followed by this.
AICORE inline void finish() { pipe_barrier(PIPE_V); }

#define TILEWEAVE_OF_ONE(name, instruction)     \
  template <class Tile>                         \
  AICORE inline void name(Tile to, Tile tile) { \
    isa::instruction(to, tile);                 \
    finish();                                   \
  }
#define TILEWEAVE_OF_TWO(name, instruction)                  \
  template <class Tile, class Other>                         \
  AICORE inline void name(Tile to, Tile tile, Other other) { \
    isa::instruction(to, tile, other);                       \
    finish();                                                \
  }
TILEWEAVE_OF_ONE(exponential, TEXP)
TILEWEAVE_OF_ONE(square_root, TSQRT)
TILEWEAVE_OF_TWO(add, TADD)
TILEWEAVE_OF_TWO(subtract, TSUB)
TILEWEAVE_OF_TWO(multiply, TMUL)
TILEWEAVE_OF_TWO(divide, TDIV)
TILEWEAVE_OF_TWO(maximum, TMAX)
TILEWEAVE_OF_TWO(shift, TADDS)
TILEWEAVE_OF_TWO(scale, TMULS)
TILEWEAVE_OF_TWO(at_least, TMAXS)
TILEWEAVE_OF_TWO(at_most, TMINS)
TILEWEAVE_OF_TWO(scale_rows, TROWEXPANDMUL)
TILEWEAVE_OF_TWO(scale_columns, TCOLEXPANDMUL)
#undef TILEWEAVE_OF_ONE
#undef TILEWEAVE_OF_TWO

template <class Tile>
AICORE inline void fill(Tile tile, float value) {
  isa::TEXPANDS(tile, value);
  finish();
}

// Rounds to nearest, with ties to even. Between two FP32 tiles it is a copy.
template <class To, class From>
AICORE inline void convert(To to, From tile) {
  if constexpr (std::is_same_v<To, From>) {
    isa::TMULS(to, tile, 1.0F);
  } else {
    constexpr bool kWidens = std::is_same_v<typename To::DType, float>;
    isa::TCVT(to, tile, kWidens ? pto::RoundMode::CAST_NONE : pto::RoundMode::CAST_RINT);
  }
  finish();
}

// A true division: the reciprocal instructions are approximate.
template <class Tile>
AICORE inline void reciprocal(Tile to, Tile tile) {
  fill(to, 1);
  divide(to, to, tile);
}

// 1 + exp(-value), which is one over the sigmoid.
template <class Tile>
AICORE inline void over_sigmoid(Tile to, Tile tile) {
  scale(to, tile, -1.0F);
  exponential(to, to);
  shift(to, to, 1.0F);
}

// Values arrive (pipe MTE2) and leave (MTE3) through two slots each, at the start of UB, and are
// converted on the way. So no other tile is touched by any pipe but V, and transfers overlap the
// arithmetic. A flag's id is its slot. `SlotBytes` may change between tasks.
class Staging {
 public:
  static constexpr int kNumSlots = 4;

  AICORE void open() {
    for (int slot = 0; slot < 2; ++slot) {
      set_flag(PIPE_V, PIPE_MTE2, flag_of(slot));
      set_flag(PIPE_MTE3, PIPE_V, flag_of(slot));
    }
  }

  AICORE void close() {
    for (int slot = 0; slot < 2; ++slot) {
      wait_flag(PIPE_V, PIPE_MTE2, flag_of(slot));
      wait_flag(PIPE_MTE3, PIPE_V, flag_of(slot));
    }
  }

  template <class T, int SlotBytes, class Tile>
  AICORE void load(Tile to, const Matrix& matrix) {
    auto staged = slot_like<T, SlotBytes>(to, in_);
    auto source = view_like<RowMajor<T>>(to, matrix.address, matrix.stride);
    wait_flag(PIPE_V, PIPE_MTE2, flag_of(in_));
    isa::TLOAD(staged, source);
    set_flag(PIPE_MTE2, PIPE_V, flag_of(in_));
    wait_flag(PIPE_MTE2, PIPE_V, flag_of(in_));
    convert(to, staged);
    set_flag(PIPE_V, PIPE_MTE2, flag_of(in_));
    in_ ^= 1;
  }

  template <class T, int SlotBytes, class Tile>
  AICORE void store(const Matrix& matrix, Tile tile) {
    auto staged = slot_like<T, SlotBytes>(tile, 2 + out_);
    auto target = view_like<RowMajor<T>>(tile, matrix.address, matrix.stride);
    wait_flag(PIPE_MTE3, PIPE_V, flag_of(out_));
    convert(staged, tile);
    set_flag(PIPE_V, PIPE_MTE3, flag_of(out_));
    wait_flag(PIPE_V, PIPE_MTE3, flag_of(out_));
    isa::TSTORE(target, staged);
    set_flag(PIPE_MTE3, PIPE_V, flag_of(out_));
    out_ ^= 1;
  }

 private:
  template <class T, int SlotBytes, class Tile>
  AICORE static VectorTile<Tile::Rows, Tile::Cols, T> slot_like(const Tile& tile, int slot) {
    using Slot = VectorTile<Tile::Rows, Tile::Cols, T>;
    static_assert(kBytes<Slot> <= SlotBytes, "the tile does not fit a slot");
    return place<Slot, 0, kNumSlots, SlotBytes>(slot, tile.GetValidRow(), tile.GetValidCol());
  }

  int in_ = 0, out_ = 0;
};

}  // namespace tileweave
