// The boundary's matmuls. The cube takes BF16, so each FP32 operand is the sum of two BF16 ones.
#pragma once

#include "../matmul.h"

namespace tileweave::mhc {

AICORE inline Operand operand(const Matrix& matrix, int64_t row = 0, int64_t column = 0) {
  return {from(matrix, row, column).address, matrix.stride};
}

AICORE inline void run_matmuls(Matmul& matmul, const Launch& launch, const Task& task) {
  const auto mhc = fetch<MhcArguments>(launch.block);
  const int64_t first = task.row * mhc.token_tile,
                count = least(mhc.token_tile, mhc.num_tokens - first);
  const int64_t n = mhc.num_streams, logits = n * (n + 2), width = n * mhc.hidden_size;
  if (count <= 0) {
    return;
  }
  const Operand streams = operand(mhc.streams, first), phi = operand(mhc.packed_phi);
  if (task.kind == kProjection) {
    matmul.run({operand(mhc.projected, first),
                streams,
                transpose(phi),
                {0, count},
                {0, 2 * logits},
                width,
                Output::kFp32},
               {}, launch.zeros);
    return;
  }
  const Operand low = operand(mhc.grad_projected, first),
                high = operand(mhc.grad_projected, first, logits);
  // This task's share of phi's gradient: [low; high] transposed, times the streams twice over.
  const Operand halves{low.first, low.stride, false, high.first, count};
  const Operand streams_twice{streams.first, streams.stride, false, streams.first, count};
  matmul.run({operand(mhc.phi_sums, task.row * logits),
              transpose(halves),
              streams_twice,
              {0, logits},
              {0, width},
              2 * count,
              Output::kFp32},
             {}, launch.zeros);
  // The streams' gradient: [high, low, high] times phi's [high; high; low].
  const Operand thirds{high.first, high.stride, false, low.first, kUnsplit, logits};
  const Operand phi_thirds{phi.first, phi.stride, false, phi.first, logits};
  matmul.run({operand(mhc.grad_streams, first),
              thirds,
              phi_thirds,
              {0, count},
              {0, width},
              3 * logits,
              Output::kFp32},
             {}, launch.zeros);
}

}  // namespace tileweave::mhc
