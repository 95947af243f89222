// The two ways to multiply Format::kPlanes. For several rows, each slice is expanded to bytes and
// float scales in the first-level cache, so that all types share the tile kernels. One row would
// not repay that, and is multiplied as the codes are unpacked. Both ways give the same bits.
#pragma once

#include "panel.h"

namespace ferrule::FERRULE_ISA {

// Writes the cursor's slice for a PeriodReader.
template <int kOffset>
[[gnu::noinline]] void expand_planes(const PlaneCursor& start, const Slice& slice,
                                     Ahead& shared_ahead, std::byte* to) {
  constexpr int kLine = 4 * kPanel, kHeader = 2 * kLine;
  const PlaneCursor cursor = start;
  Ahead ahead = shared_ahead;
  const bool has_two_periods = slice.period < kSpan, has_mins = slice.scaling == Scaling::kMinimums;
  const int second_header = has_two_periods ? kHeader : 0;
  for (int span = 0, spans = slice.depth / kSpan; span < spans; ++span) {
    std::byte* const second = to + kHeader + kBlock / 4 * kLine;
    UNROLLED (half, 2) {
      ahead.fetch();
      for (int lane = half * kHalfPanel; lane < (half + 1) * kHalfPanel; lane += kLanes) {
        const PlaneSpan rows = cursor.rows(span, half, lane);
        const auto put_group = [&](int g, std::byte* header) INLINE_LAMBDA {
          Vec scale, minimum;
          rows.group(g, scale, minimum);
          store(header + 4 * lane, scale);
          if (has_mins) store(header + kLine + 4 * lane, minimum);
        };
        put_group(0, to);
        if (has_two_periods) put_group(1, second);
        rows.codes(kExpandsWithOffset ? kOffset : 0, [&](Words(&words)[kSpan / 4]) INLINE_LAMBDA {
          if constexpr (kHasByteMatrices) {
            UNROLLED (i, kSpan / 8) pair_weights(words[2 * i], words[2 * i + 1]);
          }
          UNROLLED (i, kBlock / 4) {
            store(to + kHeader + i * kLine + 4 * lane, words[i]);
            store(second + second_header + i * kLine + 4 * lane, words[kBlock / 4 + i]);
          }
        });
      }
    }
    to = second + second_header + kBlock / 4 * kLine;
  }
  shared_ahead = ahead;
}

// One row times half of a panel. The float steps are those of add_dot.
template <int kLow, int kHigh, int kPeriod, class Span>
[[gnu::noinline]] void half_panel_product(const PlaneCursor& start, int half, const Slice& slice,
                                          const Span* x, Ahead& shared_ahead, float* out) {
  constexpr int V = kHalfPanel / kLanes;
  constexpr bool kSmall = kLow < 8;
  const PlaneCursor cursor = start;
  Ahead ahead = shared_ahead;
  const bool has_mins = slice.scaling == Scaling::kMinimums;
  // The codes keep their zero point, and the inputs' sum makes up for it.
  const int zero = kSmall ? cursor.panel.planes[half].zero : kInt8Offset;
  Vec sums[V] = {};
  for (int span = 0, spans = slice.depth / kSpan; span < spans; ++span, ++x) {
    ahead.fetch();
    UNROLLED (v, V) {
      const PlaneSpan weights = cursor.rows(span, half, half * kHalfPanel + v * kLanes);
      Words codes[kSpan / 4];
      weights.unpack<kLow, kHigh>(codes);
      UNROLLED (i, kSpan / 4) codes[i] ^= kSmall ? 0 : kInt8Offset * 0x01010101u;
      UNROLLED (period, kSpan / kPeriod) {
        Vec scale, minimum;
        weights.group(period, scale, minimum);
        Ints dot = x->starts[period] + (Span::kWeightOffset - zero) * x->code_sums[period] + Ints{};
        UNROLLED (pair, kPeriod / 8) {
          const int i = period * kPeriod + 8 * pair;
          const Words w0 = codes[i / 4], w1 = codes[i / 4 + 1];
          if constexpr (kSmall && !kHasSigns<Span>) {
            const int8_t* const inputs = x->values + i;
            dot = dot_small_bytes(dot, w0, splat_four(inputs), w1, splat_four(inputs + 4));
          } else {
            dot = dot_inputs(dot_inputs(dot, w0, *x, i), w1, *x, i + 4);
          }
        }
        if (has_mins) sums[v] = fma(minimum, splat(x->sums[period]), sums[v]);
        sums[v] = fma(scale_dot(bits_as<Vec>(dot), scale), splat(x->scales[period]), sums[v]);
      }
    }
  }
  UNROLLED (v, V) {
    float* const to = out + half * kHalfPanel + v * kLanes;
    store(to, slice.adds ? sums[v] + load(to) : sums[v]);
  }
  shared_ahead = ahead;
}

template <class Span>
INLINE void row_times_planes(const PlaneCursor& cursor, const Slice& slice, const Span* x,
                             Ahead& ahead, float* out) {
  for (int half = 0; half < 2; ++half) {
    with_planes(cursor.panel.planes[half], [&]<int kLow, int kHigh>() INLINE_LAMBDA {
      if (slice.period == kSpan)
        half_panel_product<kLow, kHigh, kSpan>(cursor, half, slice, x, ahead, out);
      else
        half_panel_product<kLow, kHigh, kBlock>(cursor, half, slice, x, ahead, out);
    });
  }
}

}  // namespace ferrule::FERRULE_ISA
