// The tasks that move rows between ranks, through shared memory.
#pragma once

#include "movement.h"

namespace tileweave::moe {

// The rows that one source has for one expert, as the source and as the owner number them.
struct Segment {
  Index sent = 0, received = 0, count;

  Segment(const State& s, Index source, Index owner, Index expert)
      : count(s.count(source, owner, expert)) {
    for (Index earlier = 0; earlier < owner * s.num_experts + expert; ++earlier) {
      sent += s.count(source, 0, earlier);
    }
    for (Index other = 0; other < s.num_ranks; ++other) {
      for (Index earlier = 0; earlier < expert + (other < source ? 1 : 0); ++earlier) {
        received += s.count(other, owner, earlier);
      }
    }
  }
};

// The place in `rank`'s window that `buffer` is in this rank's.
inline Matrix on_rank(const State& s, Matrix buffer, Index rank) {
  buffer.data += s.addresses[rank];
  return buffer;
}

// Gathers a segment of a buffer by token, or of one by route, into the owner's rows.
inline void send(const State& s, const Task& task, const Matrix& own, const Matrix& published,
                 const Matrix& target, bool by_route) {
  const Index source = s.pulls ? task.peer : s.rank;
  const Index owner = s.pulls ? s.rank : task.peer;
  const Segment segment(s, source, owner, task.row);
  const Matrix values = s.pulls ? on_rank(s, published, source) : own;
  const int32_t* routes = s.pulls ? s.published_routes + s.addresses[source] / 4 : s.row_route;
  const Matrix rows = by_route ? State::by_route(values, routes) : values.gathered(routes, s.top_k);
  const Matrix into = on_rank(s, target, owner);
  for (Index line = 0; line < segment.count; ++line) {
    into.copy(segment.received + line, rows, segment.sent + line, into.row_stride);
  }
}

inline void redispatch(const State& s, const Task& task) {
  if (s.sends_x) {
    send(s, task, s.x, s.published_x, s.x_rows, false);
  }
}

inline void dispatch(const State& s, const Task& task) {
  if (s.backward) {
    send(s, task, s.dy, s.published_dy, s.dy_rows, false);
    send(s, task, s.weights, s.published_weights, s.row_weights, true);
  } else {
    redispatch(s, task);
  }
}

// combine: pushes a segment's results to its source.
inline void send_home(const State& s, const Task& task) {
  const Segment segment(s, task.peer, s.rank, task.row);
  const Matrix rows = on_rank(s, s.returned, task.peer).from(segment.sent);
  const Matrix dweights = on_rank(s, s.returned_dweights, task.peer).from(segment.sent);
  for (Index line = 0; line < segment.count; ++line) {
    rows.copy(line, s.out_rows, segment.received + line, s.hidden);
    if (s.backward) {
      *dweights.at<float>(line) = sum_parts(s.dweight_parts, segment.received + line);
    }
  }
}

// Copies a run of tokens, and as many rows' routes, to where peers can read them.
inline void publish(const State& s, const Task& task) {
  const Span tokens = part(task.row, s.split.tokens, s.num_tokens);
  if (tokens.count == 0) {
    return;
  }
  const Index first = tokens.first * s.top_k;
  std::copy_n(s.row_route + first, tokens.count * s.top_k, s.published_routes + first);
  s.published_x.copy(tokens.first, s.x, tokens.first, tokens.count * s.hidden);
  if (s.backward) {
    s.published_dy.copy(tokens.first, s.dy, tokens.first, tokens.count * s.hidden);
    s.published_weights.copy(tokens.first, s.weights, tokens.first, tokens.count * s.top_k);
  }
}

}  // namespace tileweave::moe
