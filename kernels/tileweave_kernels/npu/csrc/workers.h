// The loop that every cube and vector core runs, for both blocks.
//
// Worker w takes entries w, w + num_workers, ... of its queue. A signal is a DMA atomic add, which
// also reaches a peer's memory. No wait outlasts the launch's timeout.
#pragma once

#include "tiles.h"

namespace tileweave {

// `Core` has kMemory, which is where its signals start from, open(), run() and close().
template <class Core>
class Worker {
 public:
  AICORE Worker(Address launch, int64_t index)
      : launch_(fetch<Launch>(launch)),
        index_(index),
        one_(place<One, kRoom<Core::kMemory>, 1, kSignalBytes, kCapacity<Core::kMemory>>(0, 1, 8)) {
  }

  AICORE void run() {
    auto source = view_like<RowMajor<int32_t>>(one_, launch_.one, 8);
    isa::TLOAD(one_, source);
    set_flag(PIPE_MTE2, PIPE_MTE3, EVENT_ID0);
    wait_flag(PIPE_MTE2, PIPE_MTE3, EVENT_ID0);
    if (!kIsCube && index_ == 0 && launch_.num_ranks > 1) {
      announce();
    }
    Core core;
    core.open();
    const Queue queue = kIsCube ? launch_.cube : launch_.vector;
    for (int64_t entry = index_; entry < queue.num_tasks; entry += queue.num_workers) {
      if (!run_task(core, queue.first_task + entry)) {
        break;
      }
    }
    core.close();
  }

 private:
  static constexpr bool kIsCube = Core::kMemory == TileType::Mat;
  using One = pto::Tile<Core::kMemory, int32_t, 2, 8, pto::BLayout::RowMajor, DYNAMIC, DYNAMIC>;

  // All that the stream held before this launch has ended, so this rank has read the last pass's
  // rows and cleared its counters. From now on its peers may write to its window.
  AICORE void announce() {
    for (int64_t peer = 0; peer < launch_.num_ranks; ++peer) {
      signal(launch_.arrivals + offset_of(peer), launch_.rank);
    }
  }

  AICORE bool run_task(Core& core, int64_t position) {
    const auto task = fetch<Task>(launch_.tasks, position);
    const bool is_remote = task.num_peer_signals > 0 && task.peer != launch_.rank;
    if (is_remote &&
        !await(launch_.arrivals, task.peer, launch_.turn, position, task.kind, -1 - task.peer)) {
      return false;
    }
    int64_t next = task.first_event;
    for (int32_t wait = 0; wait < task.num_waits; ++wait) {
      const auto event = fetch<Event>(launch_.events, next++);
      if (!await(launch_.counters, event.counter, event.threshold, position, task.kind,
                 event.counter)) {
        return false;
      }
    }
    platform::before_task(task.kind);
    if (!(launch_.skipped >> task.kind & 1)) {
      core.run(launch_, task, index_);
    }
    pipe_barrier(PIPE_ALL);
    for (int32_t sent = 0; sent < task.num_signals + task.num_peer_signals; ++sent) {
      const int64_t offset = sent < task.num_signals ? 0 : offset_of(task.peer);
      signal(launch_.counters + offset, fetch<Event>(launch_.events, next++).counter);
    }
    return true;
  }

  AICORE int64_t offset_of(int64_t peer) const {
    return fetch<int64_t>(launch_.peer_offsets, peer);
  }

  AICORE void signal(Address counters, int64_t counter) {
    auto target = view_like<RowMajor<int32_t>>(one_, counters + counter * kCounterBytes, 8);
    isa::TSTORE<One, RowMajor<int32_t>, pto::AtomicType::AtomicAdd>(target, one_);
  }

  // False if the time is up, here or on another core. Of the tasks that are then waiting, the
  // record keeps one of the earliest kind, which is the nearest to the cause.
  AICORE bool await(Address counters, int64_t counter, int64_t threshold, int64_t position,
                    Kind kind, int64_t event) const {
    const int64_t start = platform::ticks();
    while (true) {
      const Address address = counters + counter * kCounterBytes;
      platform::write_back_and_invalidate(address);
      const int32_t count = *pointer<volatile int32_t>(address);
      // The arrivals are never reset, so they may wrap around.
      if (static_cast<int32_t>(count - threshold) >= 0) {
        return true;
      }
      platform::write_back_and_invalidate(launch_.failure);
      auto* failure = pointer<volatile Failure>(launch_.failure);
      const bool has_failed = failure->failed;
      if (has_failed || platform::ticks() - start > launch_.timeout) {
        if (!has_failed || (failure->table == launch_.table && kind < failure->kind)) {
          failure->table = launch_.table;
          failure->task = position;
          failure->kind = kind;
          failure->event = event;
          failure->count = count;
          failure->threshold = threshold;
          failure->timeout = launch_.timeout;
          failure->failed = 1;
          platform::write_back_and_invalidate(launch_.failure);
        }
        return false;
      }
      platform::pause();
    }
  }

  Launch launch_;
  int64_t index_;
  One one_;
};

}  // namespace tileweave
