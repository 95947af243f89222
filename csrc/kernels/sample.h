// Sampling and logprobs, with no sort. The noise is a pure function of (key, position, token).
#pragma once

#include "maths.h"
#include "tile.h"

namespace ferrule::FERRULE_ISA {

template <class T>
INLINE T scramble(T x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

class Sampler {
 public:
  Sampler(const Sample& op, Carver& memory)
      : op_(op),
        size_(round_up(op.vocab, kLanes)),
        logits_(memory.take<float>(size_)),
        weights_(memory.take<float>(size_)) {}

  void run(SampleTask& task) {
    const Sampling* sampling = task.sampling;
    if (sampling) task.token = 0;
    task.fault = !read(task.logits);
    if (task.fault) return;
    if (sampling) adjust(task);
    const int best = argmax([&](int i) INLINE_LAMBDA { return load(logits_ + i); });
    task.fault = logits_[best] == -kInfinity;
    if (task.fault) return;

    const float temperature = sampling ? lesser(sampling->temperature, 1e30f) : 0;
    const bool random = temperature > 0 && sampling->top_k != 1;
    if (sampling) task.token = best;
    if (!random && !task.score) return;
    const float total =
        weigh(logits_[best], temperature > 0 ? 1 / greater(temperature, 1e-30f) : 1);
    if (random) task.token = race(*sampling, task.position, cutoff(*sampling, total));
    if (task.score) score(task, log(splat(total))[0]);
  }

 private:
  // Returns whether every logit is finite.
  bool read(const float* from) {
    Vec zeros{};
    for (int i = 0; i < size_; i += kLanes) {
      const Vec v = load_some(from + i, op_.vocab - i);
      zeros += v - v;
      store(logits_ + i, v);
    }
    for (int i = op_.vocab; i < size_; ++i) logits_[i] = -kInfinity;
    return sum_of(zeros) == 0;
  }

  void adjust(const SampleTask& task) {
    const Sampling& s = *task.sampling;
    const auto bounded = [](float x) { return greater(-1e37f, lesser(x, 1e37f)); };
    if (s.repetition_penalty != 1 || s.frequency_penalty != 0 || s.presence_penalty != 0) {
      float* counts = weights_;
      for (int i = 0; i < task.output.size; ++i) counts[task.output.data[i]] = 0;
      for (int i = 0; i < task.output.size; ++i) counts[task.output.data[i]] += 1;
      for (int i = 0; i < task.output.size; ++i) {
        const int token = task.output.data[i];
        if (counts[token] == 0) continue;
        float x = logits_[token];
        x = x > 0 ? x / s.repetition_penalty : x * s.repetition_penalty;
        logits_[token] = bounded(x - counts[token] * s.frequency_penalty - s.presence_penalty);
        counts[token] = 0;
      }
    }
    for (int i = 0; i < task.bias_ids.size; ++i) {
      float& x = logits_[task.bias_ids.data[i]];
      x = bounded(x + task.biases[i]);
    }
    for (int i = op_.sampled_vocab; i < op_.vocab; ++i) logits_[i] = -kInfinity;
    if (task.mask) {
      for (int i = 0; i < size_; i += kLanes) {
        const Words bits = (task.mask[i / 32] >> i % 32) + Words{};
        const Ints allowed = (bits >> bits_as<Words>(lane_numbers()) & 1) != 0;
        store(logits_ + i, allowed ? load(logits_ + i) : splat(-kInfinity));
      }
    }
    if (task.banned.size) ban(task.banned);
  }

  // A grammar that can only end outranks the least length.
  void ban(List<int32_t> tokens) {
    __builtin_memcpy(weights_, logits_, size_ * sizeof(float));
    for (int i = 0; i < tokens.size; ++i) logits_[tokens.data[i]] = -kInfinity;
    const int best = argmax([&](int i) INLINE_LAMBDA { return load(logits_ + i); });
    if (logits_[best] == -kInfinity) __builtin_memcpy(logits_, weights_, size_ * sizeof(float));
  }

  // The lowest index wins a tie.
  template <class Values>
  INLINE int argmax(const Values& values) const {
    Vec peaks = splat(-kInfinity);
    Ints places{};
    for (int i = 0; i < size_; i += kLanes) {
      const Vec v = values(i);
      places = v > peaks ? lane_numbers() + i : places;
      peaks = max(v, peaks);
    }
    int best = 0;
    for (int lane = 1; lane < kLanes; ++lane) {
      const bool tie = peaks[lane] == peaks[best] && places[lane] < places[best];
      if (tie || peaks[lane] > peaks[best]) best = lane;
    }
    return places[best];
  }

  // Leaves logits that are at most 0, and their exponentials. Returns the sum of those.
  float weigh(float peak, float coldness) {
    Vec total{};
    for (int i = 0; i < size_; i += kLanes) {
      const Vec x = (load(logits_ + i) - peak) * coldness, weight = exp(x);
      store(logits_ + i, x);
      store(weights_ + i, weight);
      total += weight;
    }
    return sum_of(total);
  }

  // The lowest logit that the filters keep, by bisection over the bits of its magnitude.
  float cutoff(const Sampling& s, float total) const {
    const float floor = s.min_p > 1e-37f ? log(splat(s.min_p))[0] : -kInfinity;
    if (s.top_k == 0 && s.top_p >= 1) return floor;
    const float enough_count = s.top_k ? static_cast<float>(s.top_k) : kInfinity;
    const float enough_mass = s.top_p < 1 ? s.top_p * total : kInfinity;
    uint32_t low = 0, high = bits_as<uint32_t>(kInfinity);
    while (low < high) {
      const uint32_t middle = low + (high - low) / 2;
      Vec count{}, mass{};
      for (int i = 0; i < size_; i += kLanes) {
        const Ints kept = load(logits_ + i) >= -bits_as<float>(middle);
        count = kept ? count + 1 : count;
        mass = kept ? mass + load(weights_ + i) : mass;
      }
      if (sum_of(count) >= enough_count || sum_of(mass) >= enough_mass)
        high = middle;
      else
        low = middle + 1;
    }
    return greater(floor, -bits_as<float>(low));
  }

  // Each token waits an exponential time at the rate of its weight. The first to arrive is drawn.
  int race(const Sampling& s, int position, float lowest) const {
    const uint32_t a = scramble(static_cast<uint32_t>(s.key) + position * 0x9E3779B9u);
    const uint32_t b = scramble(static_cast<uint32_t>(s.key >> 32) ^ a);
    return argmax([&](int i) INLINE_LAMBDA {
      const Words bits = scramble(scramble(bits_as<Words>(lane_numbers() + i) + a) ^ b);
      const Vec uniform =
          (__builtin_convertvector(bits_as<Ints>(bits >> 9), Vec) + 0.5f) * 0x1p-23f;
      return load(logits_ + i) >= lowest ? load(weights_ + i) / -log(uniform) : splat(-1);
    });
  }

  void score(const SampleTask& task, float log_total) const {
    const auto logprob = [&](int token) {
      return greater(logits_[token] - log_total, kFloorLogprob);
    };
    TokenLogprobs& out = *task.score;
    out.logprob = logprob(task.token);
    for (int i = 0; i < task.named.size; ++i) out.named[i] = logprob(task.named.data[i]);
    int* top = out.top_ids;
    for (int token = 0, held = 0; task.top && token < op_.vocab; ++token) {
      if (held == task.top && logits_[token] <= logits_[top[held - 1]]) continue;
      int at = held < task.top ? held++ : held - 1;
      for (; at > 0 && logits_[top[at - 1]] < logits_[token]; --at) top[at] = top[at - 1];
      top[at] = token;
    }
    for (int i = 0; i < task.top; ++i) out.top[i] = logprob(top[i]);
  }

  const Sample& op_;
  const int size_;
  float *const logits_, *const weights_;
};

inline void sample(const Sample& op, const Context& context) {
  context.pool->run(op.count, [&](int index, int thread) {
    Carver memory(context, thread);
    Sampler(op, memory).run(op.tasks[index]);
  });
}

inline Needs sample_needs(const Sample& op, const Context&, const Limits&) {
  Carver own;
  Sampler(op, own);
  return {0, own.bytes()};
}

}  // namespace ferrule::FERRULE_ISA
