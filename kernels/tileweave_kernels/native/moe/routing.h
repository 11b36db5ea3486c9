// Sorts routes by expert into the table that `tileweave_kernels.common.routing` describes.
#pragma once

#include <numeric>

#include "../arguments.h"

namespace tileweave::moe {

template <class Id>
bool sort_routes(const Id* ids, Index num_routes, Index num_experts, int32_t* table) {
  int32_t* row_route = table;
  int32_t* route_row = table + num_routes;
  int32_t* counts = route_row + num_routes;
  std::fill_n(counts, num_experts, 0);
  for (const Id id : List<Id>{ids, num_routes}) {
    if (id < -1 || id >= num_experts) {
      return false;
    }
    if (id >= 0) {
      ++counts[id];
    }
  }
  std::vector<int32_t> next(num_experts + 1);
  std::partial_sum(counts, counts + num_experts, next.begin() + 1);
  for (int32_t route = 0; route < num_routes; ++route) {
    const int32_t row = next[ids[route] < 0 ? num_experts : ids[route]]++;
    row_route[row] = route;
    route_row[route] = ids[route] < 0 ? -1 : row;
  }
  return true;
}

// Fills "routing", unless an id is out of range.
inline bool route(const Arguments& in) {
  const Index num_experts = in.whole("num_experts");
  auto* table = in.pointer<int32_t>("routing");
  if (in.matrix("ids").dtype == c10::kInt) {
    return sort_routes(in.pointer<int32_t>("ids"), in.call.num_rows, num_experts, table);
  }
  return sort_routes(in.pointer<int64_t>("ids"), in.call.num_rows, num_experts, table);
}

}  // namespace tileweave::moe
