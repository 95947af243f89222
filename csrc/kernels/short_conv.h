// The short causal convolution. Its state is the inputs before the row, oldest first.
#pragma once

#include "maths.h"
#include "recurrence.h"

namespace ferrule::FERRULE_ISA {

// With four taps, a task's taps and state take 7 KiB and stay in the first-level cache.
constexpr int kConvChannels = 256;

inline void short_conv(const ShortConv& op, const Context& context) {
  const int planes = op.state.planes;
  const size_t channels = op.state.width;
  recur(op, context, kConvChannels, [&](int unit, int row, Rows from, Rows to) INLINE_LAMBDA {
    for (int i = 0; i < to.width; i += kLanes) {
      const int channel = unit * kConvChannels + i, count = to.width - i;
      const Vec x = load_some(op.in[0][row] + channel, count);
      Vec sum = op.bias ? load_some(op.bias + channel, count) : Vec{};
      Vec older = load_some(from[0] + i, count);
      for (int tap = 0; tap < planes; ++tap) {
        sum = fma(older, load_some(op.taps + tap * channels + channel, count), sum);
        older = tap + 1 < planes ? load_some(from[tap + 1] + i, count) : x;
        store_some(to[tap] + i, count, older);
      }
      sum = fma(x, load_some(op.taps + planes * channels + channel, count), sum);
      store_some(op.out[row] + channel, count, op.silu ? sum * sigmoid(sum) : sum);
    }
  });
}

inline Needs short_conv_needs(const ShortConv& op, const Context&, const Limits&) {
  return recurrence_needs(op, kConvChannels);
}

}  // namespace ferrule::FERRULE_ISA
