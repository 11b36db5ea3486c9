// What an expert computes between its matmuls, and its derivative.
#pragma once

#include <numbers>

#include "../arguments.h"

namespace tileweave::moe {

// The fields of `tileweave_plan.moe.Activation`. A cap of 0 is none.
struct Activation {
  enum Function : uint8_t { kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };

  const Arguments& in;
  Function function = static_cast<Function>(in.whole("function"));
  bool gated = in.whole("gated"), interleaved = in.whole("interleaved");
  bool limit_after = in.whole("limit_after");
  float limit = in.real("limit"), alpha = in.real("alpha");
  float offset = in.real("offset");
  float gate_cap = in.real("gate_cap"), up_cap = in.real("up_cap");

  struct Slopes {
    Vec value, gate, up;
  };

  // The value, and its derivatives by the gate and by the up projection.
  C10_ALWAYS_INLINE Slopes slopes(Vec raw_gate, Vec raw_up) const {
    const Vec most(limit);
    const Vec gate = limit_after ? raw_gate : at::vec::clamp_max(raw_gate, most);
    Curve capped = cap(gate, gate_cap);
    if (function >= kRelu) {  // Minus infinity times a share of zero is NaN.
      capped.value = at::vec::clamp_min(capped.value, Vec(0));
    }
    const Curve share = share_of(gated ? gate : capped.value);
    const Vec rise = function == kRelu ? Vec(0) : capped.value * share.slope;
    const Vec raw = capped.value * share.value;
    const Vec value = limit_after ? at::vec::clamp_max(raw, most) : raw;
    const Vec slope = Vec::blendv(gated ? at::vec::fmadd(share.value, capped.slope, rise)
                                        : (share.value + rise) * capped.slope,
                                  Vec(0), (limit_after ? raw : raw_gate) > most);
    if (!gated) {
      return {value, slope, Vec(0)};
    }
    const Curve up = cap(at::vec::clamp(raw_up, most.neg(), most), up_cap);
    const Vec factor = up.value + Vec(offset);
    return {value * factor, slope * factor,
            Vec::blendv(value * up.slope, Vec(0), raw_up.abs() > most)};
  }

 private:
  struct Curve {
    Vec value, slope;
  };

  C10_ALWAYS_INLINE Curve share_of(Vec gate) const {
    constexpr float kToErf = std::numbers::sqrt2_v<float> / 2;
    constexpr float kPeak = std::numbers::inv_sqrtpi_v<float> * kToErf;
    constexpr float kSteepness = 4 * kPeak, kCubic = 0.044715F * kSteepness;
    const auto logistic = [](Vec argument, Vec slope) __attribute__((always_inline)) {
      const Vec share = sigmoid(argument);
      return Curve{share, slope * share * (Vec(1) - share)};
    };
    const Vec square = gate * gate;
    const Vec step = Vec::blendv(Vec(0), Vec(1), gate > Vec(0));
    switch (function) {
      case kSilu:
        return logistic(Vec(alpha) * gate, Vec(alpha));
      case kGelu:
        return {at::vec::fmadd((gate * Vec(kToErf)).erf(), Vec(0.5), Vec(0.5)),
                (square * Vec(-0.5)).exp() * Vec(kPeak)};
      case kGeluTanh:
        return logistic(gate * at::vec::fmadd(square, Vec(kCubic), Vec(kSteepness)),
                        at::vec::fmadd(square, Vec(3 * kCubic), Vec(kSteepness)));
      case kRelu:
        return {step, Vec(0)};
      default:
        return {at::vec::clamp_min(gate, Vec(0)), step};
    }
  }

  // Several times as fast as torch's tanh. The series serves where the sigmoid's form cancels.
  C10_ALWAYS_INLINE static Curve cap(Vec values, float at) {
    if (at == 0) {
      return {values, Vec(1)};
    }
    const Vec x = values * Vec(1 / at);
    Vec series(62.0F / 2835);
    for (const float coefficient : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F}) {
      series = at::vec::fmadd(series, x * x, Vec(coefficient));
    }
    const Vec far = at::vec::fmadd(sigmoid(x + x), Vec(2), Vec(-1));
    const Vec tanh = Vec::blendv(far, x * series, x.abs() < Vec(0.3F));
    return {tanh * Vec(at), Vec(1) - tanh * tanh};
  }
};

}  // namespace tileweave::moe
