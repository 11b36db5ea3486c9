// The task bodies through PTO's A2/A3 code (__COSTMODEL), which lowers each instruction to the
// device's intrinsics, applies its checks and counts cycles. It moves no data.
//
// PTO counts each instruction alone. Here every pipe also has a clock, which flags and barriers
// advance, so that a task's cycles allow for the overlap of its pipes.

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

// What a failed PTO_ASSERT calls.
namespace cce {
inline void printf(const char*, const char* message, const char* condition, const char* file,
                   int line) {
  throw std::invalid_argument(std::string(message) + " (" + condition + " at " + file + ":" +
                              std::to_string(line) + ")");
}
}  // namespace cce

// PTO opens std, which in C++23 has a type of this name too.
namespace pto {
using float32_t = float;
}

#include <pto/pto-inst.hpp>
// The cost model declares these instructions, but leaves their A2/A3 code out.
#include <pto/npu/a2a3/TColExpandMul.hpp>
#include <pto/npu/a2a3/TExpandS.hpp>
#include <pto/npu/a2a3/TRowExpandMul.hpp>

namespace tileweave::cost_model {

constexpr int kNumPipes = 8;

struct Clocks {
  std::array<int64_t, kNumPipes> now{}, busy{};
  std::array<std::array<std::array<int64_t, 2>, kNumPipes>, kNumPipes> set_at{};

  int64_t latest() const { return std::ranges::max(now); }
  void set(int from, int to, int id) { set_at[from][to].at(id) = now[from]; }
  void wait(int from, int to, int id) { now[to] = std::max(now[to], set_at[from][to].at(id)); }
  void barrier(int pipe) {
    if (pipe == PIPE_ALL) {
      now.fill(latest());
    }
  }
};

inline thread_local Clocks clocks;

}  // namespace tileweave::cost_model

namespace tileweave::isa {

// To the cost model a null tile has no address yet, so all are moved up.
template <class Tile>
void TASSIGN(Tile& tile, int64_t offset) {
  tile.data() = reinterpret_cast<typename Tile::DType*>(offset + (int64_t{1} << 20));
}

void issue(int pipe, const char*, auto&& run, auto&...) {
  pto::mocker::ResetTrace();
  run();
  const auto cycles = static_cast<int64_t>(pto::mocker::GetLastPtoInstrCycles());
  cost_model::clocks.now[pipe] += cycles;
  cost_model::clocks.busy[pipe] += cycles;
}

template <class Tile, class View, pto::AtomicType Atomic = pto::AtomicType::AtomicNone>
void TSTORE(View& view, Tile& tile) {
  const int pipe = Tile::Loc == pto::TileType::Acc ? PIPE_FIX : PIPE_MTE3;
  issue(pipe, "TSTORE", [&] { pto::TSTORE<Tile, View, Atomic>(view, tile); });
}

}  // namespace tileweave::isa

// Counters do not move, so every wait times out at once; the tasks that are modelled have none.
namespace tileweave::platform {

inline int64_t ticks() {
  static thread_local int64_t now = 0;
  return now += int64_t{1} << 40;
}
inline void write_back_and_invalidate(uint64_t) {}
inline void pause() {}
inline void before_task(int32_t) {}

}  // namespace tileweave::platform

#define set_flag(from, to, id) tileweave::cost_model::clocks.set(from, to, id)
#define wait_flag(from, to, id) tileweave::cost_model::clocks.wait(from, to, id)
#define pipe_barrier(pipe) tileweave::cost_model::clocks.barrier(pipe)

#include "instructions.h"
// The kernels come after all that they use.
#include "../cube_core.h"
#include "../vector_core.h"
#include "../workers.h"

// Runs a worker on one task, without its waits. `cycles` gets the task's, then those of its busiest
// pipe and of all pipes together. Returns the text of a failed check, or null.
extern "C" __attribute__((visibility("default"))) const char* tileweave_model(
    tileweave::Address address, int64_t position, int64_t* cycles) {
  using namespace tileweave;
  auto launch = fetch<Launch>(address);
  auto task = fetch<Task>(launch.tasks, position);
  const bool is_cube = position < launch.vector.first_task;
  task.first_event += task.num_waits;
  task.num_waits = 0;
  launch.tasks = reinterpret_cast<Address>(&task);
  launch.cube = {0, 1, launch.cube.num_workers};
  launch.vector = {0, 1, launch.vector.num_workers};
  launch.rank = task.peer;
  cost_model::clocks = {};
  try {
    if (is_cube) {
      Worker<CubeCore>(reinterpret_cast<Address>(&launch), 0).run();
    } else {
      Worker<VectorCore>(reinterpret_cast<Address>(&launch), 0).run();
    }
  } catch (const std::invalid_argument& error) {
    static thread_local std::string text;
    return (text = error.what()).c_str();
  }
  cycles[0] = cost_model::clocks.latest();
  cycles[1] = std::ranges::max(cost_model::clocks.busy);
  cycles[2] = 0;
  for (const int64_t busy : cost_model::clocks.busy) {
    cycles[2] += busy;
  }
  return nullptr;
}
