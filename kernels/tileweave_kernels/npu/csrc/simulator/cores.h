// Simulated cores. They take turns on one thread, so a run is reproducible and polling is cheap.
#pragma once

#include <ucontext.h>

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <thread>

#include "pipes.h"

namespace tileweave::simulator {

struct Delays {
  uint64_t seed = 0;  // If not 0, cores go in a random order and sit out turns.
  int64_t held = -1;  // A task of this kind starts only when no other core can go on.
};

struct Core {
  static constexpr size_t kStackBytes = 256 * 1024;

  Core(Faults& faults, int64_t launch, std::function<void()> work)
      : pipes(faults), launch(launch), work(std::move(work)) {}

  Pipes pipes;
  int64_t launch;
  std::function<void()> work;
  std::map<pto::TileType, std::vector<char>> memories;
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  ucontext_t context{};
  int64_t turns_to_sit_out = 0;
  bool is_held = false, has_ended = false;
};

class Machine {
 public:
  static inline thread_local Machine* current = nullptr;

  // Peers `elsewhere` are in other processes, so a wait that nobody here can end may still end.
  Machine(const Delays& delays, bool elsewhere)
      : delays_(delays), elsewhere_(elsewhere), random_(delays.seed) {}

  void add(int64_t launch, std::function<void()> work) {
    Core& core = cores_.emplace_back(faults, launch, std::move(work));
    getcontext(&core.context);
    core.context.uc_stack = {core.stack.get(), 0, Core::kStackBytes};
    core.context.uc_link = &context_;
    makecontext(&core.context, start, 0);
    running_.push_back(&core);
  }

  // Calls `ended` as soon as the last core of a launch has.
  void run(const std::function<void(int64_t)>& ended) {
    current = this;
    while (!running_.empty()) {
      has_moved_ = false;
      if (delays_.seed) {
        std::ranges::shuffle(running_, random_);
      }
      for (Core* next : running_) {
        resume(*next);
        const auto goes_on = [&](Core* other) {
          return other->launch == next->launch && !other->has_ended;
        };
        if (next->has_ended && std::ranges::none_of(running_, goes_on)) {
          ended(next->launch);
        }
      }
      std::erase_if(running_, [](Core* each) { return each->has_ended; });
      if (!has_moved_) {
        break_standstill();
      }
    }
  }

  void pause() { swapcontext(&core->context, &context_); }

  void before_task(int64_t kind) {
    core->is_held = kind == delays_.held;
    core->turns_to_sit_out =
        delays_.seed && random_() % 4 == 0 ? static_cast<int64_t>(random_() % 32) : 0;
    has_moved_ = true;
    pause();
    has_moved_ = true;
  }

  Core* core = nullptr;
  Faults faults;
  // Of 20 ns. Time passes only while every core waits, so slow arithmetic never causes a timeout.
  int64_t ticks = 0;

 private:
  static void start() {
    current->core->work();
    current->core->pipes.check_end();
    current->core->has_ended = current->has_moved_ = true;
  }

  void resume(Core& next) {
    if (next.turns_to_sit_out > 0) {
      --next.turns_to_sit_out;
      has_moved_ = true;
    } else if (!next.is_held) {
      core = &next;
      swapcontext(&context_, &next.context);
    }
  }

  void break_standstill() {
    using Ticks = std::chrono::duration<int64_t, std::ratio<1, 50'000'000>>;
    if (const auto held = std::ranges::find_if(running_, &Core::is_held); held != running_.end()) {
      (*held)->is_held = false;
    } else if (elsewhere_) {
      const auto began = std::chrono::steady_clock::now();
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      ticks += std::chrono::duration_cast<Ticks>(std::chrono::steady_clock::now() - began).count();
    } else {
      ticks += Ticks(std::chrono::hours(1)).count();
    }
  }

  Delays delays_;
  bool elsewhere_, has_moved_ = false;
  std::mt19937_64 random_;
  std::deque<Core> cores_;
  std::vector<Core*> running_;
  ucontext_t context_{};
};

}  // namespace tileweave::simulator
