// Quantizes weights to integers at load: ferrule.weights.quantize's search, in vector registers.
#pragma once

#include "bytes.h"
#include "hadamard.h"
#include "tile.h"
#include "transpose.h"

namespace ferrule::FERRULE_ISA {

// Each lane has a group of its own, so that no sum crosses lanes. Returns the scales, and leaves
// each value's code in its low bits.
template <bool kNibbles>
INLINE Vec quantize_groups(const Quantize& op, Vec (&x)[kSpan]) {
  constexpr float kHalf = kNibbles ? 8 : 128;
  const Vec rounder = splat(0x1.8p23f);
  const Bytes table = load_table(reinterpret_cast<const uint8_t*>(op.table));
  const auto code = [&](Vec value, Vec stretch) INLINE_LAMBDA {
    Vec steps = value * stretch;
    if constexpr (kNibbles)
      steps *= fma(max(steps, -steps), splat(-op.bend), splat(1 + 8 * op.bend));
    return min(splat(kHalf - 1), max(splat(-kHalf), steps)) + (rounder + (kNibbles ? 8.0f : 0.0f));
  };
  const auto value_of = [&](Vec coded) INLINE_LAMBDA {
    if constexpr (!kNibbles) return coded - rounder;
    const Bytes found = look_up(table, bits_as<Bytes>(bits_as<Words>(coded) << 28 >> 4));
    return __builtin_convertvector(bits_as<Ints>(found) >> 24, Vec);
  };
  Vec least{}, most{}, zeros{};
  UNROLLED (i, kSpan) least = min(x[i], least), most = max(x[i], most), zeros += x[i] - x[i];
  const Vec peak = most > -least ? most : least;
  const Ints usable = max(most, -least) > 1e-30f;
  const Vec unit = usable ? 1 / peak : Vec{};
  UNROLLED (i, kSpan) x[i] *= unit;

  Vec best{}, best_stretch{}, best_scale{};
  for (int c = 0; c < op.reaches.size; ++c) {
    const Vec stretch = splat(-op.reaches.data[c]);
    Vec cross[2] = {}, square[2] = {};
    UNROLLED (i, kSpan) {
      const Vec q = value_of(code(x[i], stretch));
      cross[i % 2] = fma(q, x[i], cross[i % 2]);
      square[i % 2] = fma(q, q, square[i % 2]);
    }
    const Vec scale = (cross[0] + cross[1]) / max(square[0] + square[1], splat(1));
    const Vec gain = scale * (cross[0] + cross[1]);
    best_stretch = gain > best ? stretch : best_stretch;
    best_scale = gain > best ? scale : best_scale;
    best = max(gain, best);
  }
  UNROLLED (i, kSpan) x[i] = code(x[i], best_stretch);
  return best_scale * peak + zeros;
}

template <int kBits>
INLINE void store_codes(const Quantize& op, size_t first, int count, const Vec (&x)[kSpan]) {
  constexpr int kInWord = 32 / kBits, kWords = kSpan / kInWord, kStored = lesser(kWords, kLanes);
  UNROLLED (part, kWords / kStored) {
    Words words[kLanes] = {};
    UNROLLED (i, kStored * kInWord) {
      const Words code = bits_as<Words>(x[part * kStored * kInWord + i]) & ((1u << kBits) - 1);
      words[i / kInWord] |= code << i % kInWord * kBits;
    }
    transpose_words(words);
    uint8_t* to = op.codes + 4 * (first * kWords + part * kStored);
    UNROLLED (lane, kLanes)
      if (lane < count) __builtin_memcpy(to + 4 * lane * kWords, &words[lane], 4 * kStored);
  }
}

// The matrix is a run of whole groups.
template <class Element>
void quantize_run(const Quantize& op, size_t first, int count) {
  constexpr int kWords = kSpan * sizeof(Element) / 4;
  const int bits = op.bits;
  Words words[kWords / kLanes][kLanes];
  UNROLLED (part, kWords / kLanes) {
    const std::byte* from = op.values + 4 * (first * kWords + part * kLanes);
    UNROLLED (lane, kLanes)
      words[part][lane] = lane < count ? load<Words>(from + 4 * lane * kWords) : Words{};
    transpose_words(words[part]);
  }
  Vec x[kSpan];
  UNROLLED (i, kWords) {
    const Words w = words[i / kLanes][i % kLanes];
    if constexpr (sizeof(Element) == 4) {
      x[i] = bits_as<Vec>(w);
    } else if (op.format == Format::kBf16) {
      x[2 * i] = bits_as<Vec>(w << 16), x[2 * i + 1] = bits_as<Vec>(w & 0xFFFF0000);
    } else {
      const NarrowHalves fp16[] = {__builtin_convertvector(w, NarrowHalves),
                                   __builtin_convertvector(w >> 16, NarrowHalves)};
      UNROLLED (h, 2) x[2 * i + h] = widen(reinterpret_cast<const Fp16*>(fp16 + h));
    }
  }
  if (op.rotated) hadamard_across(x);
  const Vec scales = bits == 4 ? quantize_groups<true>(op, x) : quantize_groups<false>(op, x);
  store_some(op.scales + first, count, scales * (op.rotated ? 1.0f / kSpan : 1));
  bits == 4 ? store_codes<4>(op, first, count, x) : store_codes<8>(op, first, count, x);
}

inline void quantize(const Quantize& op, Pool& pool) {
  constexpr size_t kRun = 1024;
  pool.run(static_cast<int>(ceil_div(op.groups, kRun)), [&](int task, int) {
    for (size_t first = task * kRun; first < lesser(op.groups, (task + 1) * kRun);
         first += kLanes) {
      const int count = static_cast<int>(lesser<size_t>(kLanes, op.groups - first));
      if (op.format == Format::kFp32)
        quantize_run<float>(op, first, count);
      else
        quantize_run<Fp16>(op, first, count);
    }
  });
}

}  // namespace ferrule::FERRULE_ISA
