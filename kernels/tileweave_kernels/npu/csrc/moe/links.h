// Dispatch and combine: a vector core writes a tile of rows straight into a peer's window.
#pragma once

#include "../vectors.h"

namespace tileweave::moe {

// Through two slots that take the place of all other tiles. A flag's id is its slot.
AICORE inline void copy_values(Address target, Address source, int64_t num_values) {
  using Slot = VectorTile<1, 16384, Bf16>;
  for (int slot = 0; slot < 2; ++slot) {
    set_flag(PIPE_MTE3, PIPE_MTE2, flag_of(slot));
  }
  int slot = 0;
  for (int64_t at = 0; at < num_values; at += Slot::Cols, slot ^= 1) {
    const int64_t count = least<int64_t>(Slot::Cols, num_values - at);
    auto tile = place<Slot, 0, 2>(slot, 1, count);
    auto read = view_like<RowMajor<Bf16>>(tile, source + 2 * at, count);
    auto written = view_like<RowMajor<Bf16>>(tile, target + 2 * at, count);
    wait_flag(PIPE_MTE3, PIPE_MTE2, flag_of(slot));
    isa::TLOAD(tile, read);
    set_flag(PIPE_MTE2, PIPE_MTE3, flag_of(slot));
    wait_flag(PIPE_MTE2, PIPE_MTE3, flag_of(slot));
    isa::TSTORE(written, tile);
    set_flag(PIPE_MTE3, PIPE_MTE2, flag_of(slot));
  }
  for (slot = 0; slot < 2; ++slot) {
    wait_flag(PIPE_MTE3, PIPE_MTE2, flag_of(slot));
  }
}

AICORE inline void run_link(const Launch& launch, const Task& task) {
  const auto moe = fetch<MoeArguments>(launch.block);
  const bool dispatches = task.kind == kDispatch;
  const auto run = fetch<Run>(dispatches ? moe.dispatch_runs : moe.combine_runs,
                              task.expert * launch.num_ranks + task.peer);
  const int64_t first = task.row * moe.split, row_bytes = 2 * moe.hidden_size;
  const Address source = dispatches ? moe.sent : moe.results;
  const Address target =
      (dispatches ? moe.received : moe.returned) + fetch<int64_t>(launch.peer_offsets, task.peer);
  copy_values(target + (run.target_row + first) * row_bytes,
              source + (run.source_row + first) * row_bytes,
              least(moe.split, run.num_rows - first) * moe.hidden_size);
}

}  // namespace tileweave::moe
