// A pass's buffers, and the rows that the routing gives each expert. A block is a whole expert.
#pragma once

#include <bitset>

#include "../workers.h"
#include "activation.h"
#include "parameter.h"

namespace tileweave::moe {

// One of an expert's two matmuls, with what is added to it.
struct Linear {
  Matrix inputs, dout, bias_inputs, low, dlow;
  Parameter weight, bias, lora_a, lora_b, dweight, dbias, dlora_a, dlora_b;
  float scale;
};

// A member that is named like a buffer of the graph is that buffer. A pass lacks the others'.
struct Buffers {
  const Arguments& in;

  Index hidden = in.whole("hidden_size"), width = in.whole("intermediate_size");
  Index num_experts = in.whole("num_experts"), top_k = in.whole("top_k");
  Index num_tokens = in.call.num_tokens, num_ranks = in.whole("num_ranks"), rank = in.whole("rank");
  bool backward = in.find("dy"), pulls = in.whole("pulls"), sends_x = in.whole("sends_x");
  bool accumulate = in.whole("accumulate"), pairs = in.whole("pairs");
  Activation activation{in};

  struct Split {
    const Arguments& in;
    Index gated_columns = in.whole("gated_columns"), columns = in.whole("columns");
    Index act_columns = in.whole("act_columns"), ranks = in.whole("ranks");
    Index grad_rows = in.whole("grad_rows"), grad_columns = in.whole("grad_columns");
    Index tokens = in.whole("tokens");
    Index num_slices = in.whole("num_slices"), slice_rows = in.whole("slice_rows");
    std::bitset<64> sliced_ops{static_cast<uint64_t>(in.whole("sliced_ops"))};
  } split{in};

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

  float one = 1;
  Linear up = linear("1", activation.gated && !activation.interleaved ? 2 : 1, x_rows, dz,
                     {reinterpret_cast<char*>(&one)});
  Linear down = linear("2", 1, a, dy_rows, row_weights);

  Span rows_of(Index expert) const {
    return {first_rows[expert], first_rows[expert + 1] - first_rows[expert]};
  }

  // A task's share of its expert's rows, as in `MoeSplit.slice_of`.
  Span slice_of(const Task& task) const {
    const auto [first, total] = rows_of(task.row);
    const Index count = std::clamp<Index>(ceil_div(total, split.slice_rows), 1, split.num_slices);
    const Index index = task.column % split.num_slices;
    const Index start = std::min(index, count) * total / count;
    return {first + start, std::min(index + 1, count) * total / count - start};
  }

  Index column_of(const Task& task) const { return task.column / split.num_slices; }

  bool is_spare(const Task& task) const {
    return split.sliced_ops[task.op] && task.column % split.num_slices && !slice_of(task).count;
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

  Linear linear(const std::string& number, Index halves, const Matrix& inputs, const Matrix& dout,
                const Matrix& bias_inputs) const {
    return {inputs,
            dout,
            bias_inputs,
            in.matrix("low" + number),
            in.matrix("dlow" + number),
            Parameter(in, "w" + number, halves, "up"),
            Parameter(in, "bias" + number, halves),
            Parameter(in, "lora_a" + number, 1),
            Parameter(in, "lora_b" + number, halves),
            Parameter(in, "dw" + number, halves, "dup"),
            Parameter(in, "dbias" + number, halves),
            Parameter(in, "dlora_a" + number, 1),
            Parameter(in, "dlora_b" + number, halves),
            in.real("scale" + number)};
  }
};

}  // namespace tileweave::moe
