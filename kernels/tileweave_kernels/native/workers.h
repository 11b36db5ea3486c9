// The loop that runs a plan: torch's threads draw tasks from one counter and wait on events.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "arguments.h"

namespace tileweave {

// A record of `tileweave_plan.table.TASK`.
struct Task {
  struct Wait {
    int32_t counter, threshold, per_block;
  };
  int32_t op, row, column, expert, peer, block;
  std::array<Wait, 2> waits;
  std::array<int32_t, 2> signals;
  int32_t peer_signal;
};

template <class Buffers>
using TaskFunctions =
    std::initializer_list<std::pair<std::string_view, void (*)(const Buffers&, const Task&)>>;

// The queue is in topological order, so what a task waits for has been drawn by a running worker.
//
// A wait for another rank that outlasts `kLongestWait` ends the call. Python, which knows the
// timeout, the peers' health and of Ctrl-C, waits it out and calls again for the tasks that are not
// `done`.
class Workers {
 public:
  explicit Workers(const Arguments& arguments)
      : tasks_(arguments.pointer<const Task>("tasks")),
        num_tasks_(arguments.whole("num_tasks")),
        counters_(arguments.pointer<int32_t>("counters")),
        addresses_(arguments.pointer<int64_t>("addresses")),
        done_(arguments.pointer<bool>("done")),
        times_(arguments.pointer<int64_t>("times")),
        rank_(arguments.whole("rank")),
        row_size_(counters_ ? arguments.whole("num_ranks") + 1 : 1),
        own_counters_(counters_ ? 0 : arguments.whole("num_events") + 1),
        is_remote_(arguments.whole("num_events") + 1) {
    TORCH_INTERNAL_ASSERT(arguments.find("tasks")->width * sizeof(int32_t) == sizeof(Task));
    counters_ = counters_ ? counters_ : own_counters_.data();
    for (Index index = 0; addresses_ && index < num_tasks_; ++index) {
      is_remote_[tasks_[index].peer_signal] = true;
    }
  }

  // Returns whether every task has run. Those of an op without a function only signal. So do spare
  // ones, before the workers start, which would contend for their tickets.
  template <class Buffers>
  bool run(const Arguments& arguments, const Buffers& buffers, TaskFunctions<Buffers> functions,
           const std::function<bool(const Task&)>& is_spare = {}) {
    std::vector<void (*)(const Buffers&, const Task&)> by_op(arguments.binding.ops.count);
    for (const auto& [name, function] : functions) {
      if (const Number* op = arguments.binding.ops.find(name)) {
        by_op[static_cast<size_t>(op->value)] = function;
      }
    }
    compute_ = [&](const Task& task) {
      if (by_op[task.op]) {
        by_op[task.op](buffers, task);
      }
    };
    queue_.reserve(num_tasks_);
    for (Index index = 0; index < num_tasks_; ++index) {
      if (done_ && done_[index]) {
        continue;
      }
      if (is_spare && is_spare(tasks_[index])) {
        finish(index);
      } else {
        queue_.push_back(index);
      }
    }
    const auto work = [](int64_t worker, int64_t, void* self) {
      static_cast<Workers*>(self)->work(worker);
    };
    // These and their twins in `work` repeat the pool's own ordering, for the thread sanitizer.
    ticket_.store(0, std::memory_order_release);
    torch_parallel_for(0, std::min(std::ssize(queue_), arguments.call.num_threads), 1, work, this);
    const std::scoped_lock lock(leaving_);
    if (error_) {
      std::rethrow_exception(error_);
    }
    return !stopped_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kYielding{200}, kLongestNap{500},
      kLongestWait{100'000};

  void work(Index worker) noexcept {
    std::exception_ptr error;
    try {
      for (size_t turn = ticket_++; turn < queue_.size() && !stopped_; turn = ticket_++) {
        run_task(worker, queue_[turn]);
      }
    } catch (...) {
      error = std::current_exception();
      stopped_ = true;
    }
    const std::scoped_lock lock(leaving_);
    error_ = error_ ? error_ : error;
  }

  void run_task(Index worker, Index index) {
    const Task& task = tasks_[index];
    const int64_t earlier = times_ ? times_[4 * index + 1] : 0;
    const int64_t drawn = earlier ? earlier : now();
    note(index, {worker, drawn, 0, 0});
    for (const Task::Wait& wait : task.waits) {
      if (wait.counter && !await(wait)) {
        return;
      }
    }
    const int64_t started = now();
    compute_(task);
    note(index, {worker, drawn, started, now()});
    finish(index);
  }

  void finish(Index index) {
    const Task& task = tasks_[index];
    if (done_) {
      done_[index] = true;
    }
    for (const int32_t counter : task.signals) {
      if (counter) {
        __atomic_fetch_add(total_of(counter), 1, __ATOMIC_RELEASE);
      }
    }
    if (task.peer_signal) {
      int32_t* row = counters_ + addresses_[task.peer] / 4 + task.peer_signal * row_size_;
      // The total comes first, since the host waits on the ranks' columns.
      __atomic_fetch_add(row + row_size_ - 1, 1, __ATOMIC_RELEASE);
      __atomic_fetch_add(row + rank_, 1, __ATOMIC_RELEASE);
    }
  }

  // Gives up the core, for longer as the wait goes on. False if the call ends first.
  bool await(const Task::Wait& wait) {
    const auto has_fired = [&] {
      return __atomic_load_n(total_of(wait.counter), __ATOMIC_ACQUIRE) >= wait.threshold;
    };
    if (has_fired()) {
      return true;
    }
    for (const auto began = Clock::now(); !has_fired();) {
      const auto waited = Clock::now() - began;
      if (stopped_ || (is_remote_[wait.counter] && waited > kLongestWait)) {
        stopped_ = true;
        return false;
      }
      if (waited < kYielding) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, kLongestNap));
      }
    }
    return true;
  }

  int32_t* total_of(int32_t counter) const { return counters_ + (counter + 1) * row_size_ - 1; }

  int64_t now() const {
    using std::chrono::system_clock;
    return times_ ? std::chrono::nanoseconds(system_clock::now().time_since_epoch()).count() : 0;
  }

  // A row of `observe.new_times`.
  void note(Index index, const std::array<int64_t, 4>& row) const {
    if (times_) {
      std::copy(row.begin(), row.end(), times_ + 4 * index);
    }
  }

  const Task* tasks_;
  Index num_tasks_;
  int32_t* counters_;
  const int64_t* addresses_;
  bool* done_;
  int64_t* times_;
  Index rank_, row_size_;
  std::vector<int32_t> own_counters_;
  std::vector<bool> is_remote_;
  std::vector<Index> queue_;
  std::function<void(const Task&)> compute_;
  alignas(64) std::atomic<size_t> ticket_{0};
  alignas(64) std::atomic<bool> stopped_{false};
  std::mutex leaving_;
  std::exception_ptr error_;
};

}  // namespace tileweave
