// The native kernels' entry points, which `native/workers.py` calls.
#include <sys/mman.h>

#include "mhc/launch.h"
#include "moe/launch.h"

namespace tileweave {
namespace {

// Null if `run` has finished, an empty text if it has not, and otherwise its error.
const char* outcome(bool (*run)(const Arguments&), const Binding* binding, const Call* call) {
  thread_local std::string error;
  try {
    return run({*binding, *call}) ? nullptr : "";
  } catch (const std::exception& exception) {
    error = exception.what();
    return error.c_str();
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* run_moe(const Binding* binding, const Call* call) {
  return outcome(moe::run, binding, call);
}

const char* run_mhc(const Binding* binding, const Call* call) {
  return outcome(mhc::run, binding, call);
}

const char* sort_routes(const Binding* binding, const Call* call) {
  return outcome(moe::route, binding, call);
}

const char* sum_routes(const Binding* binding, const Call* call) {
  return outcome(moe::sum_all_routes, binding, call);
}

// Faults on the small pages of fresh results can take as long as the arithmetic.
void ask_for_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20U;
  if (std::align(kHugePage, kHugePage, start, size)) {
    madvise(start, size - size % kHugePage, MADV_HUGEPAGE);
  }
#endif
}
}
#pragma GCC visibility pop

}  // namespace tileweave
