// Runs a `native` plan of the mHC boundary.
#pragma once

#include "streams_grad.h"

namespace tileweave::mhc {

inline bool run(const Arguments& arguments) {
  const Buffers b{arguments};
  bool finished = false;
  b.residual.with_row(0, [&]<class T>(T* /*typed*/) {
    finished = Workers(arguments).run<Buffers>(arguments, b,
                                               {{"boundary", boundary<T>},
                                                {"boundary_grad", boundary_grad<T>},
                                                {"phi_grad", phi_grad},
                                                {"parameter_sum", parameter_sum}});
  });
  return finished;
}

}  // namespace tileweave::mhc
