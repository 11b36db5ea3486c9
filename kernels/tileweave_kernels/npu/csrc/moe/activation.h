// SwiGLU and its gradient, on a tile of one expert's rows.
#pragma once

#include "../vectors.h"

namespace tileweave::moe {

struct SwigluRecord {
  uint32_t aligned, double_buffer;
  uint64_t rows, columns;
  uint32_t base_rows, base_columns;
  uint64_t unused[6];
};

constexpr int kBaseRows = 19, kForwardColumns = 512, kBackwardColumns = 256;
constexpr int kSlotBytes = kBaseRows * kForwardColumns * 2;
constexpr int kFirstTile = Staging::kNumSlots * kSlotBytes;

// Of each of `rows` by `columns` values, where the gate lies in z and dz, and a in a and da.
struct SwigluBlock {
  int64_t rows, columns;
  Matrix z, a, da, dz;
};

AICORE inline void swiglu(Staging& staging, const SwigluBlock& block, int64_t width, float limit) {
  using Tile = VectorTile<kBaseRows, kForwardColumns>;
  auto gate = place<Tile, kFirstTile, 2>(0, block.rows, block.columns);
  auto other = place<Tile, kFirstTile, 2>(1, block.rows, block.columns);
  staging.load<Bf16, kSlotBytes>(gate, block.z);
  if (limit > 0) {
    at_most(gate, gate, limit);
  }
  over_sigmoid(other, gate);
  divide(gate, gate, other);
  staging.load<Bf16, kSlotBytes>(other, from(block.z, 0, width));
  if (limit > 0) {
    at_most(other, other, limit);
    at_least(other, other, -limit);
  }
  multiply(gate, gate, other);
  staging.store<Bf16, kSlotBytes>(block.a, gate);
}

// Zeroes `grad` where `sign * value` is past the limit. The excess is scaled until it is 0 or 1.
template <class Tile>
AICORE inline void mask_clamped(Tile grad, Tile value, Tile mask, float sign, float limit) {
  scale(mask, value, -sign);
  shift(mask, mask, limit);
  at_most(mask, mask, 0.0F);
  scale(mask, mask, 1e38F);
  at_least(mask, mask, -1.0F);
  shift(mask, mask, 1.0F);
  multiply(grad, grad, mask);
}

AICORE inline void swiglu_grad(Staging& staging, const SwigluBlock& block, int64_t width,
                               float limit) {
  using Tile = VectorTile<kBaseRows, kBackwardColumns>;
  auto gate = place<Tile, kFirstTile, 5>(0, block.rows, block.columns);
  auto up = place<Tile, kFirstTile, 5>(1, block.rows, block.columns);
  auto grad_gate = place<Tile, kFirstTile, 5>(2, block.rows, block.columns);
  auto grad_up = place<Tile, kFirstTile, 5>(3, block.rows, block.columns);
  auto other = place<Tile, kFirstTile, 5>(4, block.rows, block.columns);
  staging.load<Bf16, kSlotBytes>(gate, block.z);
  staging.load<Bf16, kSlotBytes>(up, from(block.z, 0, width));
  staging.load<Bf16, kSlotBytes>(grad_up, block.da);
  convert(grad_gate, grad_up);
  if (limit > 0) {
    mask_clamped(grad_gate, gate, other, 1, limit);
    mask_clamped(grad_up, up, other, 1, limit);
    mask_clamped(grad_up, up, other, -1, limit);
    at_most(gate, gate, limit);
    at_most(up, up, limit);
    at_least(up, up, -limit);
  }
  multiply(grad_gate, grad_gate, up);
  auto silu = up;
  over_sigmoid(other, gate);
  divide(silu, gate, other);
  multiply(grad_up, grad_up, silu);
  staging.store<Bf16, kSlotBytes>(from(block.dz, 0, width), grad_up);
  // SiLU's slope is (1 + gate - silu) * sigmoid.
  subtract(gate, gate, silu);
  shift(gate, gate, 1.0F);
  divide(gate, gate, other);
  multiply(grad_gate, grad_gate, gate);
  staging.store<Bf16, kSlotBytes>(block.dz, grad_gate);
}

AICORE inline void run_activation(Staging& staging, const Launch& launch, const Task& task,
                                  int64_t core) {
  const auto moe = fetch<MoeArguments>(launch.block);
  const auto tiling = fetch<SwigluRecord>(fetch<Address>(moe.tilings, task.kind), core);
  const int64_t width = tiling.columns, height = tiling.rows;
  const int64_t first = fetch<int64_t>(moe.expert_starts, task.expert) + task.row * height;
  const int64_t end = least(first + height, fetch<int64_t>(moe.expert_starts, task.expert + 1));
  for (int64_t row = first; row < end; row += tiling.base_rows) {
    for (int64_t column = 0; column < width; column += tiling.base_columns) {
      const SwigluBlock block{least<int64_t>(tiling.base_rows, end - row),
                              least<int64_t>(tiling.base_columns, width - column),
                              from({moe.z, 2 * width, Type::kBf16}, row, column),
                              from({moe.a, width, Type::kBf16}, row, column),
                              from({moe.da, width, Type::kBf16}, row, column),
                              from({moe.dz, 2 * width, Type::kBf16}, row, column)};
      if (task.kind == kSwiglu) {
        swiglu(staging, block, width, moe.limit);
      } else {
        swiglu_grad(staging, block, width, moe.limit);
      }
    }
  }
}

}  // namespace tileweave::moe
