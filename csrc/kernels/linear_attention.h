// Mamba-2 and the gated delta rule, one token at a time, in prefill as in decode.
//
// A head's state is a matrix of [key_dim][value_dim] whose columns do not interact. It is stored as
// strips of columns, [strip][key_dim][column], and a task advances one strip. At the usual 128 keys
// that is 16 KB, which stays in the first-level cache over all the rows of a prompt.
#pragma once

#include "maths.h"
#include "recurrence.h"

namespace ferrule::FERRULE_ISA {
namespace strips {

using enum LinearAttention::Input;

constexpr float kUnitEps = 1e-6f;  // in the delta rule's L2 norms, as the models were trained
// A smaller decay counts as 0. It could be subnormal, which some CPUs multiply very slowly.
constexpr float kLeastDecay = 1e-30f;

INLINE float inverse_length(const float* x, int size) {
  Vec squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Vec v = load_some(x + i, size - i);
    squares = fma(v, v, squares);
  }
  return 1 / __builtin_sqrtf(sum_of(squares) + kUnitEps);
}

// sums[v] = the sum over i of weights[i] * entry(i, v). Eight chains hide the additions' latency.
template <int V, class Entry>
INLINE void weighted_sum(Vec (&sums)[V], const float* weights, int count, const Entry& entry) {
  constexpr int kChains = V < 8 ? 8 / V : 1;
  Vec parts[kChains][V] = {};
  const auto add = [&](int i, Vec(&part)[V]) INLINE_LAMBDA {
    const Vec weight = splat(weights[i]);
    UNROLLED (v, V) part[v] = fma(entry(i, v), weight, part[v]);
  };
  int i = 0;
  for (; i + kChains <= count; i += kChains)
    UNROLLED (c, kChains) add(i + c, parts[c]);
  for (; i < count; ++i) add(i, parts[0]);
  UNROLLED (v, V) {
    sums[v] = parts[0][v];
    UNROLLED (c, kChains - 1) sums[v] += parts[c + 1][v];
  }
}

template <int kColumns>
void advance(const LinearAttention& op, int strip, int row, const float* from, float* to) {
  constexpr int V = ceil_div(kColumns, kLanes);
  const int keys = op.key_dim, column = strip * kColumns, head = column / op.value_dim;
  const int group = head / (op.out.width / op.value_dim / (op.in[kKey].width / keys));
  const float* __restrict query = op.in[kQuery][row] + group * keys;
  const float* __restrict key = op.in[kKey][row] + group * keys;
  const auto before = [&](int i, int v) INLINE_LAMBDA {
    return load_some(from + i * kColumns + v * kLanes, kColumns);
  };

  const float dt = softplus(op.in[kDt][row][head] + op.dt_bias[head]);
  const float faded = exp(splat(-op.rates[head] * dt))[0];
  const Vec decay = splat(faded < kLeastDecay ? 0 : faded);
  Vec value[V], update[V], out[V];
  UNROLLED (v, V) value[v] = load_some(op.in[kValue][row] + column + v * kLanes, kColumns);
  float out_scale = 1;
  if (op.skip) {
    UNROLLED (v, V) update[v] = value[v] * dt;
  } else {
    const float unit = inverse_length(key, keys), beta = sigmoid(splat(op.in[kBeta][row][head]))[0];
    out_scale = inverse_length(query, keys) / __builtin_sqrtf(static_cast<float>(keys));
    weighted_sum(update, key, keys, before);
    UNROLLED (v, V) update[v] = (value[v] - update[v] * (decay * unit)) * (beta * unit);
  }
  weighted_sum(out, query, keys, [&](int i, int v) INLINE_LAMBDA {
    const Vec after = fma(before(i, v), decay, update[v] * key[i]);
    store_some(to + i * kColumns + v * kLanes, kColumns, after);
    return after;
  });
  const Vec skip = splat(op.skip ? op.skip[head] : 0);
  UNROLLED (v, V)
    store_some(op.out[row] + column + v * kLanes, kColumns,
               fma(value[v], skip, out[v] * out_scale));
}

// Every published head is a multiple of 16 wide.
constexpr int columns(int value_dim) { return value_dim % 32 == 0 ? 32 : value_dim % 16 ? 1 : 16; }

}  // namespace strips

inline void linear_attention(const LinearAttention& op, const Context& context) {
  const int columns = strips::columns(op.value_dim);
  const auto advance = columns == 32   ? strips::advance<32>
                       : columns == 16 ? strips::advance<16>
                                       : strips::advance<1>;
  recur(op, context, columns * op.key_dim,
        [&](int strip, int row, Rows from, Rows to) { advance(op, strip, row, from[0], to[0]); });
}

inline Needs linear_attention_needs(const LinearAttention& op, const Context&, const Limits&) {
  return recurrence_needs(op, strips::columns(op.value_dim) * op.key_dim);
}

}  // namespace ferrule::FERRULE_ISA
