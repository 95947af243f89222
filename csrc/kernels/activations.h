// The activation functions, by themselves and as gates. A NaN stays one in each.
#pragma once

#include "maths.h"
#include "ops.h"

namespace ferrule::FERRULE_ISA {

// The normal distribution's tail past |x|, within 1e-7: Abramowitz and Stegun, 7.1.26.
INLINE Vec normal_tail(Vec x) {
  const Vec t = 1 / fma(max(-x, x), splat(0.3275911f * 0.70710678f), splat(1));
  const Vec sum =
      series(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}, 0);
  return 0.5f * sum * exp(-0.5f * x * x);
}

INLINE Vec activate(Vec x, const Activation& a) {
  using enum Activation::Function;
  switch (a.function) {
    case kIdentity:
      break;
    case kSilu:
      return x * sigmoid(x);
    case kGeluTanh:
      return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f)));
    case kGelu: {
      const Vec tail = normal_tail(x);
      return x * (x < 0 ? tail : 1 - tail);
    }
    case kRelu2:
      return max(Vec{}, x) * max(Vec{}, x);
    case kSigmoid:
      return sigmoid(x);
    case kSoftCap:  // tanh(y) is 2 sigmoid(2 y) - 1
      return a.limit * (2 * sigmoid(x * (2 / a.limit)) - 1);
    case kClampedSwiglu:
      x = min(splat(a.limit), x);
      return x * sigmoid(a.alpha * x);
    case kClampedSilu:
      return min(splat(a.limit), x * sigmoid(x));
  }
  return x;
}

INLINE Vec gate(Vec x, Vec up, const Activation& a) {
  using enum Activation::Function;
  if (a.function == kClampedSwiglu || a.function == kClampedSilu)
    up = max(splat(-a.limit), min(splat(a.limit), up)) + a.shift;
  return activate(x, a) * up;
}

}  // namespace ferrule::FERRULE_ISA
