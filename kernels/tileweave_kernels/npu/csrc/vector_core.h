// The tasks of a vector core.
#pragma once

#include "mhc/parameters.h"
#include "mhc/streams_grad.h"
#include "moe/activation.h"
#include "moe/links.h"

namespace tileweave {

class VectorCore : public Staging {
 public:
  static constexpr TileType kMemory = TileType::Vec;

  AICORE void run(const Launch& launch, const Task& task, int64_t core) {
    if (task.kind == kDispatch || task.kind == kCombine) {
      moe::run_link(launch, task);
    } else if (task.kind == kSwiglu || task.kind == kSwigluGrad) {
      moe::run_activation(*this, launch, task, core);
    } else if (task.kind == kPackPhi || task.kind == kParameterSum) {
      run_columns(fetch<MhcArguments>(launch.block), task);
    } else if (task.kind != kTerminate) {
      run_tokens(fetch<MhcArguments>(launch.block), task, core);
    }
  }

 private:
  AICORE void run_columns(const MhcArguments& arguments, const Task& task) {
    const int64_t first = task.column * arguments.parameter_columns;
    const Range columns{first, least(first + arguments.parameter_columns, arguments.hidden_size)};
    if (task.kind == kPackPhi) {
      mhc::pack_phi(*this, arguments, columns);
    } else {
      mhc::parameter_sum(*this, arguments, columns);
    }
  }

  AICORE void run_tokens(const MhcArguments& arguments, const Task& task, int64_t core) {
    const int64_t tile = arguments.token_tile,
                  end = least((task.row + 1) * tile, arguments.num_tokens);
    const int n = static_cast<int>(arguments.num_streams);
    int64_t index = task.row * ceil_div(tile, mhc::kGroupTokens);
    for (int64_t first = task.row * tile; first < end; first += mhc::kGroupTokens) {
      const auto count = least<int64_t>(mhc::kGroupTokens, end - first);
      const mhc::Group group{arguments, *this, first, count, index++, n, n * (n + 2)};
      switch (task.kind) {
        case kPostMix:
          mhc::post_mix(group);
          break;
        case kMapping:
          mhc::mapping(group);
          break;
        case kBlockInput:
          mhc::block_input(group);
          break;
        case kPrepare:
          mhc::prepare(group, core);
          break;
        default:
          mhc::previous_grad(group);
      }
    }
  }
};

}  // namespace tileweave
