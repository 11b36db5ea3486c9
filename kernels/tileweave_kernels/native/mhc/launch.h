// Runs a `native` plan of the mHC boundary.
#pragma once

#include "streams_grad.h"

namespace tileweave::mhc {

inline bool run(const Arguments& arguments) {
  return Workers(arguments).run<Buffers>(
      arguments, Buffers{arguments},
      {{"boundary", boundary}, {"boundary_grad", boundary_grad}, {"parameter_sum", parameter_sum}});
}

}  // namespace tileweave::mhc
