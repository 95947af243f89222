// The AMX instructions. GCC's intrinsics do not say which memory they read, so stores that feed
// them can be dropped or moved; these do say so.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

INLINE void configure_tiles(const void* config) {
  __asm__ volatile("ldtilecfg (%0)" ::"r"(config) : "memory");
}
INLINE void release_tiles() { __asm__ volatile("tilerelease"); }

template <int T>
INLINE void zero_tile() {
  __asm__ volatile("tilezero %%tmm%c0" ::"i"(T));
}
template <int T>
INLINE void load_tile(const void* from, size_t stride) {
  __asm__ volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(T) : "memory");
}
template <int T>
INLINE void store_tile(void* to, size_t stride) {
  __asm__ volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(T) : "memory");
}

// C += A B, from signed bytes or from bf16.
template <bool kBytes, int C, int A, int B>
INLINE void dot_tiles() {
  if constexpr (kBytes)
    __asm__ volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  else
    __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
}

}  // namespace ferrule::FERRULE_ISA
