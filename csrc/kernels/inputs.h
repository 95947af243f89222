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
};

// Inputs that share a scale: a span, or half of one if the weights' groups end there.
INLINE int period_of(const Matrix& matrix) { return matrix.group % kSpan ? kBlock : kSpan; }

// An integer below 2^22 in size that is added to this float's bits is added to its value.
constexpr float kRounder = 0x1.8p23f;

// Each period of each row is quantized by itself, so no other row can change it.
//
// With Matrix::power_scales, `scales` holds kRounder times the scale, and `starts` has that float's
// bits in place of kRounder's. A dot product then comes out scaled, which saves a multiplication.
template <int kOffset>
struct IntSpan {
  static constexpr int kWeightOffset = kOffset;
  int8_t values[kSpan];
  float scales[2];
  int32_t starts[2];  // kRounder's bits, less what the weights' offset adds to a dot product
};

// For signed weights where dot_bytes takes unsigned inputs. A negative x multiplies as |x| * ~w,
// which is x * w - |x|, and `starts` makes up for that. Unlike a negation, flipping bits leaves the
// multipliers' ports free.
template <int kOffset>
  requires(kOffset == 0 && kPairsSmallBytes)
struct IntSpan<kOffset> {
  static constexpr int kWeightOffset = kOffset;
  int8_t values[kSpan];  // without their signs
  int8_t signs[kSpan];   // all ones, or zeros
  float scales[2];
  int32_t starts[2];
};

template <class Span>
constexpr bool kHasSigns = requires(Span span) { span.signs; };

INLINE Words splat_four(const int8_t* bytes) { return load<uint32_t>(bytes) + Words{}; }

// Each lane gains the dot product of its four weights and the span's inputs from i on.
template <class Span>
INLINE Ints dot_inputs(Ints sums, Words weights, const Span& x, int i) {
  if constexpr (kHasSigns<Span>) weights ^= splat_four(x.signs + i);
  return dot_bytes(sums, weights, splat_four(x.values + i));
}

// For weights whose minimums and zero points multiply the sum of a period's rounded inputs.
template <int kOffset>
struct SummedSpan : IntSpan<kOffset> {
  float sums[2];
  int32_t code_sums[2];  // before the scale
};

// A span that is short, or whose inputs the weight takes in another order.
[[gnu::noinline]] inline void gather_span(const float* x, const Matrix& weight, int k, float* to) {
  for (int i = 0; i < kSpan; ++i, ++k)
    to[i] = k < weight.columns ? x[weight.order ? weight.order[k] : k] : 0;
}

// Hands use(i, values) each span of inputs [begin, end), as the weight takes them.
template <class Use>
INLINE void each_span(const float* x, const Matrix& weight, int begin, int end, const Use& use) {
  const int plain_end = weight.order ? 0 : weight.columns;
  const bool rotated = weight.rotated;
  for (int k = begin, i = 0; k < end; k += kSpan, ++i) {
    const float* from = x + k;
    float gathered[kSpan];
    if (__builtin_expect(k + kSpan > plain_end, 0))
      gather_span(x, weight, k, gathered), from = gathered;
    prefetch(x + k + 512), prefetch(x + k + 528);
    Vec values[kSpanVecs];
    UNROLLED (v, kSpanVecs) values[v] = load(from + v * kLanes);
    if (rotated) hadamard(values);
    use(i, values);
  }
}

// Lane i gets the lanes of all[i], combined. That takes a fraction of a reduce for each.
template <int kCount, class V, class Combine>
INLINE V reduce_each(const V (&all)[kCount], const Combine& combine) {
  if constexpr (kCount == 1) {
    return all[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const auto upper = (lane_numbers() & kHalf) != 0;
    V folded[kHalf];
    UNROLLED (i, kHalf) {
      const V a = all[i], b = all[i + kHalf];
      folded[i] = combine(upper ? b : a, partners<kHalf>(upper ? a : b));
    }
    return reduce_each(folded, combine);
  }
}

// Quantizes up to kLanes periods. Their scales are worked out together, one in each lane.
template <int kPeriod, class Span>
INLINE void quantize_periods(const float* x, const Matrix& weight, int begin, int end, Span* to,
                             int height) {
  constexpr int kVecs = kPeriod / kLanes, kHalves = kSpan / kPeriod;
  const auto larger = [](Ints a, Ints b) INLINE_LAMBDA { return a > b ? a : b; };
  const unsigned count = (end - begin) / kPeriod;
  Vec values[kLanes][kVecs];
  Ints sizes[kLanes];
  Words totals[kLanes], negatives[kLanes];
  UNROLLED (i, kLanes) sizes[i] = Ints{}, totals[i] = negatives[i] = Words{};
  each_span(x, weight, begin, end, [&](int span, const Vec(&own)[kSpanVecs]) INLINE_LAMBDA {
    UNROLLED (half, kHalves) {
      // As integers, sizes keep their order and NaN is the largest: it reaches the scale.
      Ints size{};
      UNROLLED (v, kVecs) {
        values[span * kHalves + half][v] = own[half * kVecs + v];
        size = larger(size, bits_as<Ints>(own[half * kVecs + v]) & 0x7FFFFFFF);
      }
      sizes[span * kHalves + half] = size;
    }
  });
  const Vec peaks = bits_as<Vec>(reduce_each(sizes, larger));
  float stretches[kLanes], scales[kLanes];
  Vec rounders = splat(kRounder);
  if (weight.power_scales) {
    const Words least = bits_as<Words>(max(peaks, splat(1e-30f)) * (1.0f / 127));
    const Vec powers = bits_as<Vec>((least + 0x7FFFFF) & 0x7F800000);
    rounders *= powers;
    store(stretches, 1 / powers);
    store(scales, rounders + (peaks - peaks));  // NaN if a value is not finite
  } else {
    store(stretches, peaks > 1e-30f ? 127 / peaks : Vec{});
    store(scales, peaks * (1.0f / 127));
  }
  constexpr auto kBits = __builtin_bit_cast(int32_t, kRounder);
  for (unsigned i = 0; i < count; ++i) {
    Span& span = to[i / kHalves * height];
    const int first = i % kHalves * kPeriod;
    Words total{}, negative{};
    UNROLLED (v, kVecs) {
      const auto rounded = bits_as<Ints>(fma(values[i][v], splat(stretches[i]), splat(kRounder)));
      store(span.values + first + v * kLanes, low_bytes(rounded));
      total += bits_as<Words>(rounded);
      negative += bits_as<Words>(rounded < kBits ? rounded : kBits + Ints{});
    }
    totals[i] = total;
    if constexpr (kHasSigns<Span>) {
      negatives[i] = negative;
      for (int j = 0; j < kPeriod; ++j) {
        const int8_t code = span.values[first + j];
        span.signs[first + j] = code < 0 ? -1 : 0;
        span.values[first + j] = code < 0 ? -code : code;
      }
    }
  }
  const auto sum_codes = [](const Words(&biased)[kLanes]) INLINE_LAMBDA {
    const Words sums = reduce_each(biased, [](Words a, Words b) INLINE_LAMBDA { return a + b; });
    return sums - uint32_t{kPeriod} * kBits;
  };
  int32_t starts[kLanes];
  float value_sums[kLanes];
  const Words code_sums = sum_codes(totals);
  const Words excess = kHasSigns<Span> ? sum_codes(negatives) : Span::kWeightOffset * code_sums;
  store(starts, bits_as<Words>(rounders) - excess);
  store(value_sums, __builtin_convertvector(bits_as<Ints>(code_sums), Vec) * load(scales));
  for (unsigned i = 0; i < count; ++i) {
    to[i / kHalves * height].scales[i % kHalves] = scales[i];
    to[i / kHalves * height].starts[i % kHalves] = starts[i];
    if constexpr (requires { to->sums; }) {
      to[i / kHalves * height].sums[i % kHalves] = value_sums[i];
      to[i / kHalves * height].code_sums[i % kHalves] = code_sums[i];
    }
  }
}

// Fills to[0], to[height], ... from inputs [begin, end) of one row.
template <class Span>
  requires requires { Span::kWeightOffset; }
void pack_row(const float* x, const Matrix& weight, int begin, int end, Span* to, int height) {
  const int period = period_of(weight), step = kLanes * period;
  for (int k = begin; k < end; k += step, to += step / kSpan * height) {
    if (period == kSpan)
      quantize_periods<kSpan>(x, weight, k, lesser(end, k + step), to, height);
    else
      quantize_periods<kBlock>(x, weight, k, lesser(end, k + step), to, height);
  }
}

template <class Element>
void pack_row(const float* x, const Matrix& weight, int begin, int end, FloatSpan<Element>* to,
              int height) {
  each_span(x, weight, begin, end, [&](int span, const Vec(&values)[kSpanVecs]) INLINE_LAMBDA {
    UNROLLED (v, kSpanVecs) put(to[span * height].values + v * kLanes, values[v]);
  });
}

}  // namespace ferrule::FERRULE_ISA
