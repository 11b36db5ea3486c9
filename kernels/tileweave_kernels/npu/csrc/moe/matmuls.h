// The MoE's six matmuls. A task is one core's share of the output's columns for one expert.
#pragma once

#include "../matmul.h"

namespace tileweave::moe {

// From this core's copy of the op's record.
AICORE inline MatmulTiling read_matmul_tiling(Address file, int64_t core) {
  constexpr int kSlots = 504, kBaseM = 426, kBaseN = 427, kBaseK = 428, kStepK = 444;
  const auto* record = pointer<uint32_t>(file) + core * kSlots;
  return {record[kBaseM], record[kBaseN], record[kBaseK], record[kStepK]};
}

// As `AscendMoe.core_columns`.
AICORE inline Range core_columns(int64_t width, int64_t core, int64_t num_cores) {
  const int64_t fractals = ceil_div(width, kFractal);
  return {core * fractals / num_cores * kFractal,
          least((core + 1) * fractals / num_cores * kFractal, width)};
}

// One expert's [outputs, inputs].
AICORE inline Operand expert_of(const Stack& stack, int64_t expert, int64_t bytes, int64_t split) {
  const int64_t offset = expert * stack.expert_stride * bytes;
  return {stack.first + offset, stack.stride, stack.transposed != 0, stack.second + offset, split};
}

AICORE inline Operand rows_from(Address buffer, int64_t first, int64_t width) {
  return {buffer + first * width * 2, width};
}

AICORE inline void run_matmul(Matmul& matmul, const Launch& launch, const Task& task,
                              int64_t core) {
  const auto moe = fetch<MoeArguments>(launch.block);
  const int64_t hidden = moe.hidden_size, width = moe.intermediate_size, expert = task.expert;
  const auto first = fetch<int64_t>(moe.expert_starts, expert);
  const int64_t num_rows = fetch<int64_t>(moe.expert_starts, expert + 1) - first;
  const Operand w1 = expert_of(moe.w1, expert, 2, width),
                w2 = expert_of(moe.w2, expert, 2, kUnsplit);
  const Operand received = rows_from(moe.received, first, hidden);
  const Operand results = rows_from(moe.results, first, hidden);
  const Operand a = rows_from(moe.a, first, width), dz = rows_from(moe.dz, first, 2 * width);
  const int64_t grad_bytes = moe.accumulate ? 4 : 2;
  const Output grad = moe.accumulate ? Output::kAddFp32 : Output::kBf16, plain = Output::kBf16;
  const Range rows{0, num_rows};
  Product product{};
  switch (task.kind) {
    case kUpProj:
      product = {rows_from(moe.z, first, 2 * width),
                 received,
                 transpose(w1),
                 rows,
                 {0, 2 * width},
                 hidden,
                 plain};
      break;
    case kDownProj:
      product = {results, a, transpose(w2), rows, {0, hidden}, width, plain};
      break;
    case kActGrad:
      product = {rows_from(moe.da, first, width), received, w2, rows, {0, width}, hidden, plain};
      break;
    case kGateGrad:
      product = {results, dz, w1, rows, {0, hidden}, 2 * width, plain};
      break;
    case kW2Grad: {
      const Operand dw2 = expert_of(moe.dw2, expert, grad_bytes, kUnsplit);
      product = {transpose(dw2), transpose(a), received, {0, width}, {0, hidden}, num_rows, grad};
      break;
    }
    default: {
      const Operand dw1 = expert_of(moe.dw1, expert, grad_bytes, width);
      const Operand x = rows_from(moe.x_rows, first, hidden);
      product = {transpose(dw1), transpose(x), dz, {0, hidden}, {0, 2 * width}, num_rows, grad};
    }
  }
  product.columns = core_columns(product.columns.end, task.column, launch.cube.num_workers);
  matmul.run(product, read_matmul_tiling(fetch<Address>(moe.tilings, task.kind), core),
             launch.zeros);
}

}  // namespace tileweave::moe
