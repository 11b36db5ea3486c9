// What an expert computes between its matmuls, and its derivative.
#pragma once

#include "../vectors.h"

namespace tileweave::moe {

struct Activation {
  float limit;  // Infinite for none.

  struct Slopes {
    Vec value, gate, up;
  };

  Vec operator()(Vec gate, Vec up) const { return slopes(gate, up).value; }

  // The value, and its derivatives by the gate and by the up projection.
  C10_ALWAYS_INLINE Slopes slopes(Vec raw_gate, Vec raw_up) const {
    const Vec gate = at::vec::clamp_max(raw_gate, Vec(limit));
    const Vec up = at::vec::clamp(raw_up, Vec(-limit), Vec(limit));
    const Vec share = sigmoid(gate);
    const Vec silu = gate * share;
    const Vec slope = up * at::vec::fmadd(silu, Vec(1) - share, share);
    return {silu * up, Vec::blendv(slope, Vec(0), raw_gate > Vec(limit)),
            Vec::blendv(silu, Vec(0), raw_up.abs() > Vec(limit))};
  }
};

}  // namespace tileweave::moe
