// Views of global and on-chip memory.
//
// The kernels are C++17 without #ifdefs. Whoever includes them first defines the namespace `isa`,
// which has PTO's instructions, and `platform`; device.cpp shows what those need.
#pragma once

#include "arguments.h"

namespace tileweave {

using Bf16 = bfloat16_t;
using pto::DYNAMIC;
using pto::TileType;

template <class T>
AICORE inline T least(T first, T second) {
  return first < second ? first : second;
}

AICORE inline int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

struct Range {
  int64_t begin, end;
};

template <class T>
AICORE inline __gm__ T* pointer(Address address) {
  return reinterpret_cast<__gm__ T*>(address);
}

// A struct cannot be assigned across address spaces, so it is copied word by word.
template <class T>
AICORE inline T fetch(Address array, int64_t index = 0) {
  static_assert(sizeof(T) % sizeof(uint64_t) == 0);
  alignas(uint64_t) T value;
  for (uint32_t word = 0; word < sizeof(T) / sizeof(uint64_t); ++word) {
    reinterpret_cast<uint64_t*>(&value)[word] = pointer<uint64_t>(array + index * sizeof(T))[word];
  }
  return value;
}

AICORE inline int64_t bytes_of(Type type) { return type == Type::kFp32 ? 4 : 2; }

// The part of `matrix` from one value on.
AICORE inline Matrix from(Matrix matrix, int64_t row, int64_t column) {
  matrix.address += (row * matrix.stride + column) * bytes_of(matrix.type);
  return matrix;
}

using Extent = pto::Shape<1, 1, 1, DYNAMIC, DYNAMIC>;
template <class T>
using RowMajor = pto::GlobalTensor<T, Extent, pto::Stride<1, 1, 1, DYNAMIC, 1>, pto::Layout::ND>;
template <class T>
using ColumnMajor = pto::GlobalTensor<T, Extent, pto::Stride<1, 1, 1, 1, DYNAMIC>, pto::Layout::DN>;

// Global memory with the shape of `tile`.
template <class View, class Tile>
AICORE inline View view_like(const Tile& tile, Address address, int64_t stride) {
  const int64_t rows = tile.GetValidRow(), columns = tile.GetValidCol();
  return View(pointer<typename View::RawDType>(address), Extent(rows, columns),
              typename View::Stride(stride));
}

// The bytes of each memory of an Atlas A2 or A3 core. PTO keeps the last 8 KiB of the 192 in UB.
template <TileType Memory>
constexpr int kCapacity = 1024 * (Memory == TileType::Vec   ? 184
                                  : Memory == TileType::Mat ? 512
                                  : Memory == TileType::Acc ? 128
                                                            : 64);

// In L1 and in UB, the bytes at the end that hold the value that a signal adds.
constexpr int kSignalBytes = 64;

template <TileType Memory>
constexpr int kRoom =
    kCapacity<Memory> - (Memory == TileType::Vec || Memory == TileType::Mat ? kSignalBytes : 0);

template <class Tile>
constexpr int kBytes = Tile::Rows * Tile::Cols * static_cast<int>(sizeof(typename Tile::DType));

// The `index`-th of `Count` tiles that lie `Pitch` bytes apart from `Offset` on. Every tile is made
// here, so one that does not fit its memory does not compile.
template <class Tile, int Offset, int Count = 1, int Pitch = kBytes<Tile>,
          int Room = kRoom<Tile::Loc>>
AICORE inline Tile place(int64_t index, int64_t rows, int64_t columns) {
  static_assert(Offset >= 0 && Offset + (Count - 1) * Pitch + kBytes<Tile> <= Room,
                "the tiles do not fit the core's memory");
  static_assert(Offset % 32 == 0 && Pitch % 32 == 0, "a tile starts at a multiple of 32 bytes");
  Tile tile(rows, columns);
  isa::TASSIGN(tile, Offset + index * Pitch);
  return tile;
}

AICORE inline event_t flag_of(int slot) { return static_cast<event_t>(slot); }

}  // namespace tileweave
