// The kernels on PTO's CPU simulator (__CPU_SIM), with the checks that a device would not forgive.

#include <atomic>
#include <pto/pto-inst.hpp>
#include <set>
#include <string_view>

#include "cores.h"

namespace tileweave::simulator {

inline Core& this_core() { return *Machine::current->core; }

inline void report(const char* kind, const std::string& text) {
  Machine::current->faults.try_emplace(kind, text);
}

// From then on no data moves, since it would overrun a memory.
inline bool has_bad_tile() { return Machine::current->faults.contains("tile"); }

// The tests take flags and barriers out by their file and line, to show that each is missed.
inline std::set<std::pair<int, std::string>> removed_lines;

inline bool is_kept(std::string_view file, int line) {
  return std::ranges::none_of(removed_lines, [&](const auto& removed) {
    return removed.first == line && file.ends_with(removed.second);
  });
}

template <class T>
constexpr bool kIsTile = pto::is_tile_data_v<std::remove_cvref_t<T>>;
template <class T>
constexpr bool kIsView = pto::is_global_data_v<std::remove_cvref_t<T>>;

template <class T>
Access access_of(T& operand, bool writes) {
  constexpr int64_t kSize = sizeof(typename T::DType);
  const auto begin = reinterpret_cast<uintptr_t>(operand.data());
  if constexpr (kIsView<T>) {
    constexpr int kOuter = T::layout == pto::Layout::ND ? 3 : 4;
    const int64_t row_bytes = operand.GetShape(7 - kOuter) * kSize;
    return {begin, operand.GetShape(kOuter), row_bytes, operand.GetStride(kOuter) * kSize, writes,
            true};
  } else {
    const int64_t rows = operand.GetValidRow(), columns = operand.GetValidCol();
    if (rows < 1 || rows > T::Rows || columns < 1 || columns > T::Cols) {
      report("tile", "a tile of " + std::to_string(T::Rows) + " by " + std::to_string(T::Cols) +
                         " is given " + std::to_string(rows) + " by " + std::to_string(columns));
    }
    if constexpr (T::isBoxedLayout || !T::isRowMajor) {
      return {begin, 1, T::Numel * kSize, T::Numel * kSize, writes, false};
    } else {
      return {begin, rows, columns * kSize, T::Cols * kSize, writes, false};
    }
  }
}

// The simulator pads a loaded tile with zeros, where a device leaves what was there.
template <class Tile>
void spoil_padding(Tile& tile) {
  for (unsigned row = 0; row < Tile::Rows; ++row) {
    const unsigned valid = row < tile.GetValidRow() ? tile.GetValidCol() : 0;
    void* padding = tile.data() + row * Tile::Cols + valid;
    std::memset(padding, 0xFF, (Tile::Cols - valid) * sizeof(typename Tile::DType));
  }
}

}  // namespace tileweave::simulator

namespace tileweave::isa {

using simulator::this_core;

// Each core has memories of its own, which start as NaN.
template <class Tile>
void TASSIGN(Tile& tile, int64_t offset) {
  using enum pto::TileType;
  constexpr int64_t kKib = Tile::Loc == Vec   ? 192
                           : Tile::Loc == Mat ? 512
                           : Tile::Loc == Acc ? 128
                                              : 64;
  auto& memory = this_core().memories.try_emplace(Tile::Loc, kKib * 1024, -1).first->second;
  if (offset < 0 || offset + Tile::Numel * sizeof(typename Tile::DType) > memory.size()) {
    simulator::report("tile", "a tile lies outside its memory, at " + std::to_string(offset));
    offset = 0;
  }
  tile.data() = reinterpret_cast<typename Tile::DType*>(memory.data() + offset);
}

template <class To, class... Others>
void issue(int pipe, const char* name, auto&& run, To& to, Others&... others) {
  std::array<simulator::Access, 1 + sizeof...(Others)> accesses{simulator::access_of(to, true)};
  size_t count = 1;
  const auto add = [&]<class T>(T& operand) {
    if constexpr (simulator::kIsTile<T> || simulator::kIsView<T>) {
      accesses[count++] = simulator::access_of(operand, false);
    }
  };
  (add(others), ...);
  const bool in_order = pipe == PIPE_M && (to.GetValidRow() / 16) * (to.GetValidCol() / 16) >= 10;
  this_core().pipes.issue(pipe, name, {accesses.data(), count}, in_order);
  if (simulator::has_bad_tile()) {
    return;
  }
  run();
  if constexpr (To::Loc == pto::TileType::Vec && (simulator::kIsView<Others> || ...)) {
    simulator::spoil_padding(to);
  }
}

// The simulator's own store cannot round FP32 sums to BF16 in every release, and ignores atomics.
template <class Tile, class View, pto::AtomicType Atomic = pto::AtomicType::AtomicNone>
void TSTORE(View& view, Tile& tile) {
  using Value = typename View::DType;
  constexpr bool kIsSignal = std::is_same_v<Value, int32_t>;
  const int pipe = Tile::Loc == pto::TileType::Acc ? PIPE_FIX : PIPE_MTE3;
  const std::array accesses{simulator::access_of(tile, false), simulator::access_of(view, true)};
  if constexpr (kIsSignal) {
    this_core().pipes.check_signal(pipe);
  }
  this_core().pipes.issue(pipe, "TSTORE", {accesses.data(), kIsSignal ? 1U : 2U});
  if (!kIsSignal && simulator::has_bad_tile()) {
    return;
  }
  if constexpr (Tile::Loc == pto::TileType::Vec && Atomic == pto::AtomicType::AtomicNone) {
    pto::TSTORE(view, tile);
  } else {
    for (unsigned row = 0; row < tile.GetValidRow(); ++row) {
      for (unsigned column = 0; column < tile.GetValidCol(); ++column) {
        const auto value =
            static_cast<Value>(tile.data()[pto::GetTileElementOffset<Tile>(row, column)]);
        Value& target = view.data()[row * view.GetStride(3) + column];
        if constexpr (Atomic == pto::AtomicType::AtomicAdd) {
          std::atomic_ref(target).fetch_add(value);
        } else {
          target = value;
        }
      }
    }
  }
}

}  // namespace tileweave::isa

namespace tileweave::platform {

inline int64_t ticks() { return simulator::Machine::current->ticks; }
inline void write_back_and_invalidate(uint64_t) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
}
inline void pause() { simulator::Machine::current->pause(); }
inline void before_task(int32_t kind) { simulator::Machine::current->before_task(kind); }

}  // namespace tileweave::platform

#undef set_flag
#undef wait_flag
#define TILEWEAVE_SYNC(call)                               \
  if (tileweave::simulator::is_kept(__FILE__, __LINE__)) { \
    tileweave::simulator::this_core().pipes.call;          \
  }
#define set_flag(from, to, id) TILEWEAVE_SYNC(set(from, to, id))
#define wait_flag(from, to, id) TILEWEAVE_SYNC(wait(from, to, id))
#define pipe_barrier(pipe) TILEWEAVE_SYNC(barrier(pipe))

#include "instructions.h"
// The kernels come after all that they use.
#include "../cube_core.h"
#include "../vector_core.h"
#include "../workers.h"

namespace tileweave::simulator {

inline Delays delays;

// Returns the faults that the checks found, or null.
inline const char* simulate(std::span<const Address> launches, void (*ended)(int64_t)) {
  Machine machine(delays, fetch<Launch>(launches[0]).num_ranks > std::ssize(launches));
  for (int64_t index = 0; index < std::ssize(launches); ++index) {
    const Address address = launches[index];
    const auto launch = fetch<Launch>(address);
    for (int64_t core = 0; core < launch.cube.num_workers; ++core) {
      machine.add(index, [=] { Worker<CubeCore>(address, core).run(); });
    }
    for (int64_t core = 0; core < launch.vector.num_workers; ++core) {
      machine.add(index, [=] { Worker<VectorCore>(address, core).run(); });
    }
  }
  machine.run([&](int64_t index) { ended ? ended(index) : void(); });
  static thread_local std::string text;
  text.clear();
  for (const auto& [kind, fault] : machine.faults) {
    text += (text.empty() ? "" : "; ") + kind + ": " + fault;
  }
  return text.empty() ? nullptr : text.c_str();
}

}  // namespace tileweave::simulator

#pragma GCC visibility push(default)
extern "C" {

// As device.cpp's, but it returns when the launch has ended.
const char* tileweave_launch(uint32_t num_blocks, void*, tileweave::Address launch) {
  const auto queues = tileweave::fetch<tileweave::Launch>(launch);
  if (queues.cube.num_workers != num_blocks ||
      queues.vector.num_workers != 2 * int64_t{num_blocks}) {
    return "the launch has other cores than its plan";
  }
  return tileweave::simulator::simulate({&launch, 1}, nullptr);
}

// All ranks of a group at once.
const char* tileweave_simulate(const tileweave::Address* launches, size_t count,
                               void (*ended)(int64_t)) {
  return tileweave::simulator::simulate({launches, count}, ended);
}

void tileweave_delay(uint64_t seed, int64_t held) { tileweave::simulator::delays = {seed, held}; }

// A null file puts every line back.
void tileweave_remove_line(const char* file, int line) {
  if (file) {
    tileweave::simulator::removed_lines.emplace(line, file);
  } else {
    tileweave::simulator::removed_lines.clear();
  }
}

// For the test of the host's mirror.
void tileweave_sizes(int64_t* sizes) {
  using namespace tileweave;
  std::ranges::copy(
      std::array{sizeof(Task), sizeof(Launch), sizeof(MoeArguments), sizeof(MhcArguments)}, sizes);
}
}
#pragma GCC visibility pop
