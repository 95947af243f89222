// Pools each group of tokens into one entry, by a softmax of each channel that runs token by token.
#pragma once

#include "maths.h"
#include "recurrence.h"

namespace ferrule::FERRULE_ISA {

constexpr int kCompressChannels = 128;  // in one task

// A softmax's highest score, sum of weights and weighted sum. It is empty while the sum is zero.
struct RunningSoftmax {
  Vec peak, total, sum;

  INLINE void add(Vec score, Vec value) {
    const Vec before = total == 0 ? score : peak;
    peak = max(before, score);
    const Vec fading = exp(before - peak), weight = exp(score - peak);
    total = fma(total, fading, weight);
    sum = fma(sum, fading, weight * value);
  }
};

// The planes are as in ferrule.program.ops.Compress.
inline void compress(const Compress& op, const Context& context) {
  const int dim = op.state.width, series = op.in[0].width / dim;
  recur(op, context, kCompressChannels, [&](int unit, int row, Rows from, Rows to) INLINE_LAMBDA {
    const float counted = from[0][0];
    const int place = counted > 0 && counted < op.ratio ? static_cast<int>(counted) : 0;
    const bool completes = place == op.ratio - 1;
    for (int i = 0; i < to.width; i += kLanes) {
      const int channel = unit * kCompressChannels + i, count = to.width - i;
      const auto plane = [&](int number) { return load_some(from[number] + i, count); };
      RunningSoftmax groups[2] = {};  // the row's own, and the next
      Vec entry = plane(1), unsound = plane(0) * 0;
      for (int g = 0; g < series; ++g) {
        const int at = (series - 1 - g) * dim + channel;
        const Vec bias = load_some(op.position_bias + place * series * dim + at, count);
        groups[g] = {plane(2 + 3 * g), plane(3 + 3 * g), plane(4 + 3 * g)};
        groups[g].add(load_some(op.in[1][row] + at, count) + bias,
                      load_some(op.in[0][row] + at, count));
        unsound += groups[g].sum * 0;
      }
      if (completes) {
        entry = groups[0].sum / groups[0].total;
        groups[0] = groups[1];
        groups[1] = RunningSoftmax{};
      }
      store_some(to[0] + i, count, splat(completes ? 0.0f : static_cast<float>(place + 1)));
      store_some(to[1] + i, count, entry);
      for (int g = 0; g < series; ++g) {
        store_some(to[2 + 3 * g] + i, count, groups[g].peak);
        store_some(to[3 + 3 * g] + i, count, groups[g].total);
        store_some(to[4 + 3 * g] + i, count, groups[g].sum);
      }
      store_some(op.out[row] + channel, count, entry + unsound);
    }
  });
}

inline Needs compress_needs(const Compress& op, const Context&, const Limits&) {
  return recurrence_needs(op, kCompressChannels);
}

}  // namespace ferrule::FERRULE_ISA
