// The Walsh-Hadamard transform H of 32 values, not normalized: H H = 32.
//
// One outlier among a span's inputs would leave the others few of their 8 bits. H spreads it over
// all 32, and weights that were quantized as W H / 32 give the same product.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

// Between vectors: each lane by itself.
template <int kCount, int kDistance = 1>
INLINE void hadamard_across(Vec (&x)[kCount]) {
  if constexpr (kDistance < kCount) {
    UNROLLED (i, kCount) {
      if (i & kDistance) continue;
      const Vec first = x[i];
      x[i] = first + x[i + kDistance];
      x[i + kDistance] = first - x[i + kDistance];
    }
    hadamard_across<kCount, 2 * kDistance>(x);
  }
}

// Over all the lanes of the vectors.
template <int kCount, int kDistance = 1>
INLINE void hadamard(Vec (&x)[kCount]) {
  if constexpr (kDistance == kLanes) {
    hadamard_across(x);
  } else {
    const Vec signs = (lane_numbers() & kDistance) != 0 ? splat(-1) : splat(1);
    UNROLLED (i, kCount) x[i] = fma(x[i], signs, partners<kDistance>(x[i]));
    hadamard<kCount, 2 * kDistance>(x);
  }
}

}  // namespace ferrule::FERRULE_ISA
