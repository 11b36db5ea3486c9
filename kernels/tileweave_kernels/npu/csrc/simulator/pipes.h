// Checks a core's accesses against its flags and barriers, which PTO's CPU simulator ignores.
//
// Each pipe has a vector clock of the instructions that have ended before its next one starts. A
// pipe does not even order its own instructions, but for the cube's sums in large tiles.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace tileweave::simulator {

struct Access {
  uintptr_t begin;
  int64_t num_rows, row_bytes, stride;
  bool writes, is_global;

  uintptr_t end() const { return begin + (num_rows - 1) * stride + row_bytes; }

  bool overlaps(const Access& other) const {
    if (end() <= other.begin || other.end() <= begin) {
      return false;
    }
    for (int64_t row = 0; row < num_rows; ++row) {
      // The other's first row that ends after this one starts.
      const auto start = static_cast<int64_t>(begin + row * stride - other.begin);
      const int64_t theirs =
          start < other.row_bytes ? 0 : (start - other.row_bytes) / other.stride + 1;
      if (theirs < other.num_rows && theirs * other.stride < start + row_bytes) {
        return true;
      }
    }
    return false;
  }
};

// The first fault of each kind.
using Faults = std::map<std::string, std::string>;

class Pipes {
 public:
  explicit Pipes(Faults& faults) : faults_(faults) {}

  void issue(int pipe, const char* name, std::span<const Access> accesses, bool in_order = false) {
    for (int other = 0; other < kNumPipes; ++other) {
      const auto& history = history_[other];
      for (auto past = history.rbegin();
           past != history.rend() && past->number > ended_[pipe][other]; ++past) {
        for (const Access& access : accesses) {
          if ((access.writes || past->access.writes) && !(in_order && other == pipe) &&
              access.overlaps(past->access)) {
            faults_.try_emplace("hazard", std::string(name) + " may overtake " + past->name);
          }
        }
      }
    }
    ++issued_[pipe];
    for (const Access& access : accesses) {
      history_[pipe].push_back({issued_[pipe], name, access});
    }
  }

  // A signal tells other cores that all of this core's reads and writes have ended.
  void check_signal(int pipe) {
    for (int other = 0; other < kNumPipes; ++other) {
      for (const Past& past : history_[other]) {
        if (past.access.is_global && past.number > ended_[pipe][other]) {
          faults_.try_emplace("hazard", std::string("a signal may overtake ") + past.name);
        }
      }
    }
  }

  // A flag is one bit: it must have been taken before it is set again.
  void set(int from, int to, int id) {
    Flag& flag = flags_[from][to].at(id);
    if (flag.is_set || flag.taken_at > ended_[from][to]) {
      faults_.try_emplace("flag", "a flag may be set twice: " + describe(from, to, id));
    }
    flag.is_set = true;
    flag.ended = ended_[from];
    flag.ended[from] = issued_[from];
  }

  void wait(int from, int to, int id) {
    Flag& flag = flags_[from][to].at(id);
    if (!flag.is_set) {
      faults_.try_emplace("flag", "nothing sets a flag that is awaited: " + describe(from, to, id));
      return;
    }
    std::ranges::transform(ended_[to], flag.ended, ended_[to].begin(), std::ranges::max);
    flag.is_set = false;
    flag.taken_at = ++issued_[to];
  }

  void barrier(int pipe) {
    if (pipe != PIPE_ALL) {
      ended_[pipe][pipe] = issued_[pipe];
      return;
    }
    ended_.fill(issued_);
    history_.fill({});
  }

  void check_end() {
    for (int from = 0; from < kNumPipes; ++from) {
      for (int to = 0; to < kNumPipes; ++to) {
        for (int id = 0; id < kNumIds; ++id) {
          if (flags_[from][to][id].is_set) {
            faults_.try_emplace("flag", "a flag is left set: " + describe(from, to, id));
          }
        }
      }
    }
  }

 private:
  static constexpr int kNumPipes = 8, kNumIds = 8;
  using Clock = std::array<int64_t, kNumPipes>;

  struct Past {
    int64_t number;
    const char* name;
    Access access;
  };

  struct Flag {
    bool is_set = false;
    int64_t taken_at = 0;
    Clock ended{};
  };

  static std::string describe(int from, int to, int id) {
    static const std::map<int, std::string> names{
        {PIPE_S, "S"},       {PIPE_V, "V"},       {PIPE_M, "M"},    {PIPE_MTE1, "MTE1"},
        {PIPE_MTE2, "MTE2"}, {PIPE_MTE3, "MTE3"}, {PIPE_FIX, "FIX"}};
    return names.at(from) + " to " + names.at(to) + ", id " + std::to_string(id);
  }

  Faults& faults_;
  Clock issued_{};
  std::array<Clock, kNumPipes> ended_{};
  std::array<std::vector<Past>, kNumPipes> history_;
  std::array<std::array<std::array<Flag, kNumIds>, kNumPipes>, kNumPipes> flags_{};
};

}  // namespace tileweave::simulator
