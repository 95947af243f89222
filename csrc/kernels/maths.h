// Elementary functions on vectors. Our own, so that their bits do not depend on the C library.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

constexpr float kLn2 = 0.69314718056f, kLog2E = 1.44269504089f;

// 2^x, within 2e-7. Exactly 0 below -126, exactly 1 at 0, and NaN for NaN.
INLINE Vec exp2(Vec x) {
  const Vec rounder = splat(0x1.8p23f + 127);  // adding it leaves a biased integer in the low bits
  x = min(splat(127), max(splat(-127), x));
  const Vec shifted = x + rounder, f = x - (shifted - rounder);
  Vec p = splat(1.53533619e-4f);
  p = fma(p, f, splat(1.33988744e-3f));
  p = fma(p, f, splat(9.61843736e-3f));
  p = fma(p, f, splat(5.55033247e-2f));
  p = fma(p, f, splat(2.40226479e-1f));
  p = fma(p, f, splat(6.93147203e-1f));
  return fma(p, f, splat(1)) * bits_as<Vec>(bits_as<Words>(shifted) << 23);
}

INLINE Vec exp(Vec x) { return exp2(x * kLog2E); }

// For a positive, normal x = m 2^e with m near 1, ln m = 2 atanh((m - 1) / (m + 1)).
INLINE Vec log(Vec x) {
  const Ints e = (bits_as<Ints>(x) - bits_as<int32_t>(0.70710678f)) >> 23;
  const Vec m = bits_as<Vec>(bits_as<Words>(x) - (bits_as<Words>(e) << 23));
  const Vec s = (m - 1) / (m + 1), square = s * s;
  Vec p = splat(2.0f / 9);
  UNROLLED (i, 4) p = fma(p, square, splat(2.0f / (7 - 2 * i)));
  return fma(__builtin_convertvector(e, Vec), splat(kLn2), p * s);
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

}  // namespace ferrule::FERRULE_ISA
