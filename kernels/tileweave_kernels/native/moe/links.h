// The tasks that move rows between ranks, through shared memory.
#pragma once

#include "movement.h"

namespace tileweave::moe {

// The rows that one source has for one expert, as the source and as the owner number them.
struct Segment {
  Index sent = 0, received = 0, count;

  Segment(const Buffers& b, Index source, Index owner, Index expert)
      : count(b.count(source, owner, expert)) {
    for (Index earlier = 0; earlier < owner * b.num_experts + expert; ++earlier) {
      sent += b.count(source, 0, earlier);
    }
    for (Index other = 0; other < b.num_ranks; ++other) {
      for (Index earlier = 0; earlier < expert + (other < source ? 1 : 0); ++earlier) {
        received += b.count(other, owner, earlier);
      }
    }
  }
};

// The place in `rank`'s window that `buffer` is in this rank'b.
inline Matrix on_rank(const Buffers& b, Matrix buffer, Index rank) {
  buffer.data += b.addresses[rank];
  return buffer;
}

// Gathers a segment of a buffer by token, or of one by route, into the owner's rows.
inline void send(const Buffers& b, const Task& task, const Matrix& own, const Matrix& published,
                 const Matrix& target, bool by_route) {
  const Index source = b.pulls ? task.peer : b.rank;
  const Index owner = b.pulls ? b.rank : task.peer;
  const Segment segment(b, source, owner, task.row);
  const Matrix values = b.pulls ? on_rank(b, published, source) : own;
  const int32_t* routes = b.pulls ? b.published_routes + b.addresses[source] / 4 : b.row_route;
  const Matrix rows =
      by_route ? Buffers::by_route(values, routes) : values.gathered(routes, b.top_k);
  const Matrix into = on_rank(b, target, owner);
  for (Index line = 0; line < segment.count; ++line) {
    into.copy(segment.received + line, rows, segment.sent + line, into.row_stride);
  }
}

inline void redispatch(const Buffers& b, const Task& task) {
  if (b.sends_x) {
    send(b, task, b.x, b.published_x, b.x_rows, false);
  }
}

inline void dispatch(const Buffers& b, const Task& task) {
  if (b.backward) {
    send(b, task, b.dy, b.published_dy, b.dy_rows, false);
    send(b, task, b.weights, b.published_weights, b.row_weights, true);
  } else {
    redispatch(b, task);
  }
}

// combine: pushes a segment's results to its source.
inline void send_home(const Buffers& b, const Task& task) {
  const Segment segment(b, task.peer, b.rank, task.row);
  const Matrix rows = on_rank(b, b.returned, task.peer).from(segment.sent);
  const Matrix dweights = on_rank(b, b.returned_dweights, task.peer).from(segment.sent);
  for (Index line = 0; line < segment.count; ++line) {
    rows.copy(line, b.out_rows, segment.received + line, b.hidden);
    if (b.backward) {
      *dweights.at<float>(line) = sum_parts(b.dweight_parts, segment.received + line);
    }
  }
}

// Copies a run of tokens, and as many rows' routes, to where peers can read them.
inline void publish(const Buffers& b, const Task& task) {
  const Span tokens = part(task.row, b.split.tokens, b.num_tokens);
  if (tokens.count == 0) {
    return;
  }
  const Index first = tokens.first * b.top_k;
  std::copy_n(b.row_route + first, tokens.count * b.top_k, b.published_routes + first);
  b.published_x.copy(tokens.first, b.x, tokens.first, tokens.count * b.hidden);
  if (b.backward) {
    b.published_dy.copy(tokens.first, b.dy, tokens.first, tokens.count * b.hidden);
    b.published_weights.copy(tokens.first, b.weights, tokens.first, tokens.count * b.top_k);
  }
}

}  // namespace tileweave::moe
