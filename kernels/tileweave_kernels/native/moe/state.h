// A pass's buffers, and the rows that the routing gives each expert. A block is a whole expert.
#pragma once

#include "../arguments.h"
#include "activation.h"

namespace tileweave::moe {

struct Span {
  Index first, count;
};

// Run number `index` of `size` out of `total`. The last may be short, and those after it empty.
inline Span part(Index index, Index size, Index total) {
  return {index * size, std::clamp<Index>(total - index * size, 0, size)};
}

// A member that is named like a buffer of the graph is that buffer. A pass lacks the others'.
struct State {
  const Arguments& in;

  Index hidden = in.whole("hidden_size"), width = in.whole("intermediate_size");
  Index num_experts = in.whole("num_experts"), top_k = in.whole("top_k");
  Index num_tokens = in.find("x")->size(0), num_ranks = in.whole("num_ranks"),
        rank = in.whole("rank");
  bool backward = in.find("dy"), pulls = in.whole("pulls"), sends_x = in.whole("sends_x");
  bool accumulate = in.whole("accumulate"), pairs = in.whole("pairs");
  Activation activation{in.real("limit")};

  struct Split {
    Index gated_columns, columns, tokens;
  } split{in.whole("gated_columns"), in.whole("columns"), in.whole("tokens")};

  const int32_t* row_route = in.pointer<int32_t>("routing");
  const int32_t* route_row = row_route + num_tokens * top_k;
  // In a group, the routes of each source for each expert, and where each rank's window lies.
  const int32_t* counts = in.pointer<int32_t>("agreed_counts");
  const int64_t* addresses = in.pointer<int64_t>("addresses");
  std::vector<Index> first_rows = find_first_rows();

  Matrix x = in.matrix("x"), dy = in.matrix("dy"), weights = in.matrix("weights");
  Matrix out = in.matrix(backward ? "dx" : "y"), dweights = in.matrix("dweights");
  // On one rank the matmuls gather these as they read.
  Matrix x_rows = counts ? in.matrix("x_rows") : x.gathered(row_route, top_k);
  Matrix dy_rows = counts ? in.matrix("dy_rows") : dy.gathered(row_route, top_k);
  Matrix row_weights = counts ? in.matrix("row_weights") : by_route(weights, row_route);
  Matrix z = in.matrix("z"), a = in.matrix(backward ? "weighted_a" : "a"), dz = in.matrix("dz");
  Matrix out_rows = in.matrix(backward ? "dx_rows" : "y_rows");
  Matrix dweight_parts = in.matrix("dweight_parts");
  Matrix returned = in.matrix("returned"), returned_dweights = in.matrix("returned_dweights");
  Matrix published_x = in.matrix("published_x"), published_dy = in.matrix("published_dy");
  Matrix published_weights = in.matrix("published_weights");
  int32_t* published_routes = in.pointer<int32_t>("published_routes");

  std::array<Stack, 2> w1 = halves("gate", "up"), dw1 = halves("dgate", "dup");
  Stack w2 = in.stack("w2"), dw2 = in.stack("dw2");

  Span rows_of(Index expert) const {
    return {first_rows[expert], first_rows[expert + 1] - first_rows[expert]};
  }

  Index count(Index source, Index owner, Index expert) const {
    return counts[(source * num_ranks + owner) * num_experts + expert];
  }

  // The rows of a matrix that has one value for each route.
  static Matrix by_route(const Matrix& values, const int32_t* routes) {
    return {values.data, values.dtype, 1, 1, routes, 1};
  }

  std::vector<Index> find_first_rows() const {
    std::vector<Index> firsts{0};
    for (Index expert = 0; expert < num_experts; ++expert) {
      Index rows = counts ? 0 : route_row[num_tokens * top_k + expert];
      for (Index source = 0; counts && source < num_ranks; ++source) {
        rows += count(source, rank, expert);
      }
      firsts.push_back(firsts.back() + rows);
    }
    return firsts;
  }

  // One tensor may hold both.
  std::array<Stack, 2> halves(std::string_view gate, std::string_view up) const {
    const Stack first = in.stack(gate);
    const bool both = first.first && !in.find(up);
    return {first, both ? Stack{first.first.from(width), first.stride} : in.stack(up)};
  }
};

}  // namespace tileweave::moe
