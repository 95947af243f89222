// Elementary functions on vectors. Our own, so that their bits do not depend on the C library.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

constexpr float kLn2 = 0.69314718056f, kLog2E = 1.44269504089f;

// constant + c[0] f^n + ... + c[n - 1] f
template <int n>
INLINE Vec series(Vec f, const float (&c)[n], float constant = 1) {
  Vec p = splat(c[0]);
  UNROLLED (i, n - 1) p = fma(p, f, splat(c[i + 1]));
  return fma(p, f, splat(constant));
}

// 2^x, within 3e-7. Both series are minimax fits of the relative error on [0, 1].
INLINE Vec exp2(Vec x) {
  return by_binade(min(splat(127), x), [](Vec f) INLINE_LAMBDA {
    return series(f, {0.00186713057f, 0.00901702925f, 0.0557999139f, 0.24016445f, 0.693151312f});
  });
}

// 2^x for x <= 0, within 1e-4: a twentieth of the rounding of a bf16.
INLINE Vec rough_exp2(Vec x) {
  return by_binade(x, [](Vec f) INLINE_LAMBDA {
    return series(f, {0.0770670732f, 0.227644957f, 0.695116794f});
  });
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

// ln(1 + e^x). The quotient undoes the rounding of 1 + small.
INLINE float softplus(float x) {
  const float small = exp(splat(-__builtin_fabsf(x)))[0], sum = 1 + small;
  return (x > 0 ? x : 0) + (sum == 1 ? small : log(splat(sum))[0] * (small / (sum - 1)));
}

}  // namespace ferrule::FERRULE_ISA
