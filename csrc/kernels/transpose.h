// Turns rows of 32-bit words into lanes, and back.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

// Lane i gets word from[i] of a and b, laid end to end.
INLINE Words pick_words(Words a, Words b, Ints from) {
#if defined(__clang__)
  Words picked;
  UNROLLED (i, kLanes) picked[i] = from[i] < kLanes ? a[from[i]] : b[from[i] - kLanes];
  return picked;
#else
  return __builtin_shuffle(a, b, from);
#endif
}

// Each round swaps the two off-diagonal quarters of every square of 2 * kDistance words.
template <int kDistance = kLanes / 2>
INLINE void transpose_words(Words (&w)[kLanes]) {
  if constexpr (kDistance > 0) {
    const Ints lanes = lane_numbers();
    const Ints from = (lanes & kDistance) != 0 ? lanes + (kLanes - kDistance) : lanes;
    UNROLLED (i, kLanes) {
      if (i & kDistance) continue;
      const Words a = w[i], b = w[i + kDistance];
      w[i] = pick_words(a, b, from);
      w[i + kDistance] = pick_words(a, b, from + kDistance);
    }
    transpose_words<kDistance / 2>(w);
  }
}

}  // namespace ferrule::FERRULE_ISA
