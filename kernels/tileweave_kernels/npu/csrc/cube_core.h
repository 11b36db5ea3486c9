// The tasks of a cube core.
#pragma once

#include "mhc/matmuls.h"
#include "moe/matmuls.h"

namespace tileweave {

class CubeCore : public Matmul {
 public:
  static constexpr TileType kMemory = TileType::Mat;

  AICORE void run(const Launch& launch, const Task& task, int64_t core) {
    if (task.kind == kProjection || task.kind == kPhiGrad) {
      mhc::run_matmuls(*this, launch, task);
    } else {
      moe::run_matmul(*this, launch, task, core);
    }
  }
};

}  // namespace tileweave
