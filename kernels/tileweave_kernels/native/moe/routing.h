// Sorts routes by expert into the table that `tileweave_kernels.torch.moe.routing` describes.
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
  for (const Id id : c10::ArrayRef<Id>(ids, num_routes)) {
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

// Fills `table`, unless an id is out of range.
inline bool route(const at::Tensor& ids, const at::Tensor& table) {
  const Index num_experts = table.numel() - 2 * ids.numel();
  auto* entries = table.data_ptr<int32_t>();
  if (ids.scalar_type() == c10::kInt) {
    return sort_routes(ids.const_data_ptr<int32_t>(), ids.numel(), num_experts, entries);
  }
  return sort_routes(ids.const_data_ptr<int64_t>(), ids.numel(), num_experts, entries);
}

}  // namespace tileweave::moe
