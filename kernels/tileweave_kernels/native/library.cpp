// The native kernels, as the operators `torch.ops.tileweave_native.*`.
#include <torch/library.h>

#include "mhc/launch.h"
#include "moe/launch.h"

namespace tileweave {
namespace {

template <bool (*kRun)(const Arguments&)>
bool with_arguments(const std::vector<std::string>& ops, const std::vector<std::string>& names,
                    at::TensorList tensors, const c10::Dict<std::string, double>& numbers) {
  return kRun({ops, names, tensors, numbers});
}

}  // namespace

TORCH_LIBRARY(tileweave_native, library) {
  library.def("moe", with_arguments<moe::run>);
  library.def("mhc", with_arguments<mhc::run>);
  library.def("route", moe::route);
  library.def("sum_routes", moe::sum_all_routes);
}

}  // namespace tileweave
