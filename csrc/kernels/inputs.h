// A product's inputs, converted for its weights. A tile's lie as [span][row]: one stream.
#pragma once

#include "bytes.h"
#include "hadamard.h"
#include "matrix.h"

namespace ferrule::FERRULE_ISA {

constexpr int kSpanVecs = kSpan / kLanes;

template <class Element>
struct FloatSpan {
  Element values[kSpan];

  INLINE void set(const Vec (&x)[kSpanVecs], int) {
    UNROLLED (v, kSpanVecs) put(values + v * kLanes, x[v]);
  }
};

// Inputs that share a scale: a span, or half of one if the weights' groups end there.
INLINE int period_of(const Matrix& matrix) { return matrix.group % kSpan ? kBlock : kSpan; }

// Each period of each row is quantized by itself, so no other row can change it.
template <int kOffset>
struct IntSpan {
  static constexpr int kWeightOffset = kOffset;
  int8_t values[kSpan];
  float scales[2];
  int32_t starts[2];  // undoes the offset that the weights carry

  INLINE void set(const Vec (&x)[kSpanVecs], int period) {
    if (period == kSpan) return set<kSpanVecs>(x, 0);
    set<kSpanVecs / 2>(x, 0);
    set<kSpanVecs / 2>(x + kSpanVecs / 2, 1);
  }

  INLINE int32_t start(int half) const { return kOffset ? starts[half] : 0; }

 private:
  template <int kVecs>
  INLINE void set(const Vec* x, int half) {
    // As integers, sizes keep their order and NaN is the largest: it reaches the scale.
    Ints sizes{};
    UNROLLED (v, kVecs) sizes = larger(sizes, bits_as<Ints>(x[v]) & 0x7FFFFFFF);
    const float peak = bits_as<float>(max_of(sizes));
    const Vec rounder = splat(0x1.8p23f), stretch = splat(peak > 1e-30f ? 127 / peak : 0);
    Vec total{};
    UNROLLED (v, kVecs) {
      const Vec rounded = fma(x[v], stretch, rounder);
      store(values + half * kBlock + v * kLanes, low_bytes(bits_as<Ints>(rounded)));
      total += rounded - rounder;
    }
    scales[half] = peak * (1.0f / 127);
    if constexpr (kOffset)
      starts[half] = peak < kInfinity ? -kOffset * static_cast<int>(sum_of(total)) : 0;
  }

  static INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }
};

// Fills to[0], to[height], ... from one row.
template <class Span>
void pack_row(const float* x, const Matrix& weight, Span* to, int height) {
  const int period = period_of(weight);
  for (int k = 0; k < weight.depth; k += kSpan, to += height) {
    const int count = lesser(kSpan, weight.columns - k);
    const float* from = x + k;
    float gathered[kSpan];
    if (weight.order) {
      for (int i = 0; i < count; ++i) gathered[i] = x[weight.order[k + i]];
      from = gathered;
    }
    Vec values[kSpanVecs];
    UNROLLED (v, kSpanVecs) values[v] = load_some(from + v * kLanes, count - v * kLanes);
    if (weight.rotated) hadamard(values);
    to->set(values, period);
  }
}

}  // namespace ferrule::FERRULE_ISA
