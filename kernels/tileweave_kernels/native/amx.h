// The innermost product on Intel's matrix tiles. Unlike torch's, it can prefetch as it goes.
#pragma once

#ifdef __AMX_BF16__
#include <immintrin.h>

#include "micro_kernel.h"

namespace tileweave::amx {

constexpr Index kSide = 16, kLineBytes = 64;

// Other code of this thread may have changed the tiles' shapes since the last task.
inline void configure() {
  struct alignas(kLineBytes) Shapes {
    std::array<uint8_t, 16> palette{1};
    std::array<uint16_t, 16> bytes{64, 64, 64, 64, 64, 64, 64, 64};
    std::array<uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Shapes kShapes;
  _tile_loadconfig(&kShapes);
}

inline Index num_turns(const MicroTile& tile) {
  return ceil_div(tile.rows, 2 * kSide) * kPanel / (2 * kSide) * tile.num_words / kSide;
}

// Tiles 0 to 3 hold 32 x 32 sums, 4 and 5 rows, and 6 and 7 the panel's columns. Rows are taken 16
// at a time, whatever they hold past the last. It takes `num_turns` of the fetcher's.
inline void multiply(const MicroTile& tile, Fetcher fetcher) {
  constexpr Index kSums = 4 * kSumsStride, kLeft = 4 * kLeftStride, kRight = 4 * kPanel;
  asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory.
  for (Index row = 0; row < tile.rows; row += 2 * kSide) {
    const float* left = tile.left + row * kLeftStride;
    for (Index column = 0; column < kPanel; column += 2 * kSide) {
      float* top = tile.sums + row * kSumsStride + column;
      float* bottom = top + kSide * kSumsStride;
      if (tile.add) {
        _tile_loadd(0, top, kSums);
        _tile_loadd(1, top + kSide, kSums);
        _tile_loadd(2, bottom, kSums);
        _tile_loadd(3, bottom + kSide, kSums);
      } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
      }
      for (Index word = 0; word < tile.num_words; word += kSide) {
        _tile_stream_loadd(4, left + word, kLeft);
        _tile_loadd(6, tile.panel + word * kPanel + column, kRight);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, tile.panel + word * kPanel + column + kSide, kRight);
        _tile_dpbf16ps(1, 4, 7);
        if (row + kSide < tile.rows) {
          _tile_stream_loadd(5, left + kSide * kLeftStride + word, kLeft);
          _tile_dpbf16ps(2, 5, 6);
          _tile_dpbf16ps(3, 5, 7);
        }
        fetcher();
      }
      _tile_stored(0, top, kSums);
      _tile_stored(1, top + kSide, kSums);
      _tile_stored(2, bottom, kSums);
      _tile_stored(3, bottom + kSide, kSums);
    }
  }
  asm volatile("" ::: "memory");
}

}  // namespace tileweave::amx
#endif
