// The ops that treat each row by itself.
#pragma once

#include "activations.h"
#include "tile.h"

namespace ferrule::FERRULE_ISA {

inline void angles(const Angles& op, const Context& context) {
  const int count = op.out.width / 2;
  for_rows(context, context.batch.rows, [&](int row) {
    const int plain = (context.batch.positions[row] + 1) / op.ratio * op.ratio - op.ratio;
    for (int i = 0; i < count; ++i) {
      const int position =
          op.axes ? context.batch.rope_positions[row * kRopeAxes + op.axes[i]] : plain;
      // Models are trained with this product rounded to fp32.
      const float angle = static_cast<float>(position) * op.frequencies[i];
      op.out[row][i] = __builtin_cosf(angle) * op.magnitude;
      op.out[row][count + i] = __builtin_sinf(angle) * op.magnitude;
    }
  });
}

INLINE void add_row(float* x, const float* add, float scale, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const int count = width - i;
    store_some(x + i, count, fma(load_some(add + i, count), splat(scale), load_some(x + i, count)));
  }
}

// Of the squares of x - center, or else of x.
template <bool kSquares>
INLINE float sum_row(const float* x, int width, float center = 0) {
  Vec sums{};
  for (int i = 0; i < width; i += kLanes) {
    const Vec v = load_some(x + i, width - i, center) - center;
    sums = kSquares ? fma(v, v, sums) : sums + v;
  }
  return sum_of(sums);
}

// The width alone fixes the order of the sum, so no batch can change a row's bits.
inline void norm(const Norm& op, const Context& context) {
  const int group = op.group;
  const auto size = static_cast<float>(group);
  for_rows(context, context.batch.count(op.over), [&](int row) {
    const Vec add_scale = splat(op.scale);
    for (int first = 0; first < op.x.width; first += group) {
      float *x = op.x[row] + first, *out = op.out[row] + first;
      const int first_gain = op.gain.size == group ? 0 : first;
      const float* add = op.add.data ? op.add[row] + first : nullptr;
      const float* gain = op.gain.data + first_gain;
      const float* bias = op.bias ? op.bias + first_gain : nullptr;
      Vec squares{};
      for (int i = 0; i < group; i += kLanes) {
        // The weights that went by since the last use have pushed these out of the cache.
        __builtin_prefetch(gain + i), __builtin_prefetch(out + i, 1);
        Vec v = load_some(x + i, group - i);
        if (add) {
          v = fma(load_some(add + i, group - i), add_scale, v);
          store_some(x + i, group - i, v);
        }
        squares = fma(v, v, squares);
      }
      const float center = op.centered ? sum_row<false>(x, group) / size : 0;
      const float mean = op.mean_square.data ? op.mean_square[row][0]
                         : op.centered       ? sum_row<true>(x, group, center) / size
                                             : sum_of(squares) / size;
      if (!(mean < kInfinity))
        context.batch.faults[op.over == Over::kLogit ? context.batch.logits_indices[row] : row] = 1;
      const float scale = 1 / __builtin_sqrtf(mean + op.eps);
      for (int i = 0; i < group; i += kLanes) {
        const int count = group - i;
        const Vec v = (load_some(x + i, count) - center) * scale * load_some(gain + i, count);
        store_some(out + i, count, bias ? v + load_some(bias + i, count) : v);
      }
    }
  });
}

inline void sum_squares(const SumSquares& op, const Context& context) {
  for_rows(context, context.batch.rows, [&](int row) {
    const float sum = op.scale * sum_row<true>(op.x[row], op.x.width);
    for (int i = 0; i < op.out.width; ++i) op.out[row][i] = i == op.at ? sum : 0;
  });
}

inline void multiply_rows(const Multiply& op, const Context& context) {
  const int width = op.out.width, runs = lesser(op.x.width, op.y.data ? op.y.width : width);
  const int run = runs < width ? width / runs : width;
  for_rows(context, context.batch.count(op.over), [&](int row) {
    for (int first = 0, number = 0; first < width; first += run, ++number) {
      for (int i = first; i < first + run; i += kLanes) {
        const int count = first + run - i;
        const auto read = [&](const Rows& from) INLINE_LAMBDA {
          return from.width < width ? splat(from[row][number]) : load_some(from[row] + i, count);
        };
        const Vec v = activate(read(op.x), op.activation) * op.scale;
        store_some(op.out[row] + i, count, op.y.data ? v * read(op.y) : v);
      }
    }
  });
}

inline void select(const Select& op, const Context& context) {
  for_rows(context, context.batch.logit_rows, [&](int row) {
    __builtin_memmove(op.out[row], op.x[context.batch.logits_indices[row]],
                      op.x.width * sizeof(float));
  });
}

inline void pool_rows(const PoolRows& op, const Context& context) {
  const Batch& batch = context.batch;
  for_rows(context, batch.logit_rows, [&](int logit_row) {
    const int first = batch.logits_indices[logit_row], width = op.x.width;
    const int rows = batch.last_visible[first] - batch.positions[first] + 1;
    float* out = op.out[logit_row];
    __builtin_memcpy(out, op.x[first], width * sizeof(float));
    for (int row = first + 1; row < first + rows; ++row) {
      for (int i = 0; i < width; i += kLanes) {
        const Vec a = load_some(out + i, width - i), b = load_some(op.x[row] + i, width - i);
        store_some(out + i, width - i, op.maximum ? max(a, b) : a + b);
      }
    }
    for (int i = 0; !op.maximum && i < width; ++i) out[i] /= static_cast<float>(rows);
  });
}

inline void add(const Add& op, const Context& context) {
  for_rows(context, context.batch.rows, [&](int row) {
    __builtin_memmove(op.out[row], op.x[row], op.x.width * sizeof(float));
    if (op.add.data) add_row(op.out[row], op.add[row], op.scale, op.x.width);
  });
}

inline void store_hidden(const StoreHidden& op, const Context& context) {
  const Batch& batch = context.batch;
  for_rows(context, op.on_logit_rows ? batch.logit_rows : batch.rows, [&](int at) {
    const int row = op.on_logit_rows ? batch.logits_indices[at] : at;
    Bf16* state = op.states.data + static_cast<size_t>(batch.slots[row]) * op.states.width;
    const float* x = op.x[at];
    for (int i = 0; i < op.x.width; ++i)
      state[op.offset + i] =
          op.integers ? bits_as<Bf16>(static_cast<uint16_t>(x[i] >= 0 && x[i] < 65536 ? x[i] : 0))
                      : to_bf16(x[i]);
  });
}

inline void load_hidden(const LoadHidden& op, const Context& context) {
  const Batch& batch = context.batch;
  for_rows(context, batch.rows, [&](int row) {
    const int slot = batch.parent_slots[row];
    const Bf16* state = op.states.data + static_cast<size_t>(greater(slot, 0)) * op.states.width;
    for (int i = 0; i < op.out.width; ++i) op.out[row][i] = slot < 0 ? 0 : to_float(state[i]);
  });
}

inline void load_image(const LoadImage& op, const Context& context) {
  const Batch& batch = context.batch;
  for_rows(context, batch.image_slots ? batch.rows : 0, [&](int row) {
    const int slot = batch.image_slots[row];
    if (slot < 0) return;
    const Bf16* own = op.features.data + static_cast<size_t>(slot) * op.features.width + op.offset;
    float* out = op.out[row];
    for (int i = 0; i < op.out.width; ++i) out[i] = (op.adds ? out[i] : 0) + to_float(own[i]);
  });
}

// NaN stays NaN, so that the next norm finds it.
inline void clamp_rows(const Clamp& op, const Context& context) {
  const Vec low = splat(op.low), high = splat(op.high);
  for_rows(context, context.batch.rows, [&](int row) {
    for (int i = 0; i < op.out.width; i += kLanes) {
      const Vec v = load_some(op.x[row] + i, op.out.width - i);
      store_some(op.out[row] + i, op.out.width - i, v < low ? low : v > high ? high : v);
    }
  });
}

}  // namespace ferrule::FERRULE_ISA
