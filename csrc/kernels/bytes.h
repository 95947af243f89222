// Vectors of bytes: table look-ups and integer dot products. With vec.h and tiles.h, this is all
// that knows the instruction set.
#pragma once

#include "vec.h"

namespace ferrule::FERRULE_ISA {

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using NarrowBytes = int8_t __attribute__((vector_size(kLanes)));

INLINE NarrowBytes low_bytes(Ints x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i four = _mm256_shuffle_epi8(bits_as<__m256i>(x), _mm256_set1_epi32(0x0C080400));
  const Words words = bits_as<Words>(four);
  return bits_as<NarrowBytes>(words[0] | uint64_t{words[4]} << 32);
#else
  return __builtin_convertvector(x, NarrowBytes);
#endif
}

// Sixteen bytes, repeated to fill a vector.
INLINE Bytes load_table(const uint8_t* entries) {
#if defined(__AVX512F__)
  return bits_as<Bytes>(_mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(entries)));
#elif defined(__AVX2__)
  return bits_as<Bytes>(_mm256_broadcastsi128_si256(load<__m128i>(entries)));
#else
  return load<Bytes>(entries);
#endif
}

// Indices are below 16.
INLINE Bytes look_up(Bytes table, Bytes indices) {
#if defined(__AVX512F__)
  return bits_as<Bytes>(_mm512_shuffle_epi8(bits_as<__m512i>(table), bits_as<__m512i>(indices)));
#elif defined(__AVX2__)
  return bits_as<Bytes>(_mm256_shuffle_epi8(bits_as<__m256i>(table), bits_as<__m256i>(indices)));
#elif defined(__aarch64__)
  return vqtbl1q_u8(table, indices);
#else
  Bytes found;
  for (int i = 0; i < 16; ++i) found[i] = table[indices[i]];
  return found;
#endif
}

// The bf16 values, exactly, of the e4m3 codes in the high and in the low byte of each half-word.
INLINE void expand_e4m3(Words codes, Words& high, Words& low) {
  // Adding these gives each size, subnormals too, 5 bits of exponent and 3 of mantissa.
  static constexpr uint8_t kNormalize[16] = {0, 255, 6, 9, 12, 13, 14, 15, 16};
  static constexpr uint8_t kBias[16] = {0, 0x3B, 0x3B, 0x3B, 0x3B, 0x3B, 0x3B, 0x3B, 0x3B};
  const Bytes bytes = bits_as<Bytes>(codes), sizes = bytes & 0x7F;
  const Bytes kind = sizes < 8 ? sizes : 8 + Bytes{};
  const auto normal = bits_as<Halves>(sizes + look_up(load_table(kNormalize), kind));
  const auto top = bits_as<Halves>(look_up(load_table(kBias), kind) | (bytes & 0x80));
  high = bits_as<Words>((normal >> 4 & 0x0FF0) + (top & 0xFF00));
  low = bits_as<Words>((normal << 4 & 0x0FF0) + (top << 8));
}

// VNNI multiplies unsigned bytes by signed ones, so there int8 weights carry an offset.
#if defined(__AVX512VNNI__)
constexpr int kInt8Offset = 128;
#else
constexpr int kInt8Offset = 0;
#endif

#if defined(__AVX2__)
// Integer sums may be regrouped. Left alone, the compiler stores every product and adds them last.
template <class V>
INLINE Ints add_now(Ints sums, V products) {
  sums += bits_as<Ints>(products);
  __asm__ volatile("" : "+v"(sums));
  return sums;
}
#endif

// Each lane gains the dot product of its four weights and four inputs. Inputs are never -128.
INLINE Ints dot_bytes(Ints sums, Words weights, Words inputs) {
#if defined(__AVX512F__)
  __m512i w = bits_as<__m512i>(weights), x = bits_as<__m512i>(inputs);
#if defined(__AVX512VNNI__)
  return bits_as<Ints>(_mm512_dpbusd_epi32(bits_as<__m512i>(sums), w, x));
#else
  x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
  w = _mm512_abs_epi8(w);
  return add_now(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(w, x), _mm512_set1_epi16(1)));
#endif
#elif defined(__AVX2__)
  __m256i w = bits_as<__m256i>(weights), x = bits_as<__m256i>(inputs);
  x = _mm256_sign_epi8(x, w);
  w = _mm256_abs_epi8(w);
  return add_now(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(w, x), _mm256_set1_epi16(1)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, bits_as<int8x16_t>(weights), bits_as<int8x16_t>(inputs));
#else
  const auto odd = [](auto v) INLINE_LAMBDA { return bits_as<Shorts>(v) >> 8; };
  const auto even = [&](Words v) INLINE_LAMBDA { return odd(v << 8); };
  const auto pairs = bits_as<Words>(odd(weights) * odd(inputs) + even(weights) * even(inputs));
  return sums + (bits_as<Ints>(pairs) >> 16) + (bits_as<Ints>(pairs << 16) >> 16);
#endif
}

// The same for two words of weights in [0, 63]. Without VNNI, that saves a multiplication.
INLINE Ints dot_small_bytes(Ints sums, Words w0, Words x0, Words w1, Words x1) {
#if defined(__AVX512F__) && !defined(__AVX512VNNI__)
  const auto pairs = _mm512_add_epi16(_mm512_maddubs_epi16(__m512i(w0), __m512i(x0)),
                                      _mm512_maddubs_epi16(__m512i(w1), __m512i(x1)));
  return add_now(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  const auto pairs = _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(w0), __m256i(x0)),
                                      _mm256_maddubs_epi16(__m256i(w1), __m256i(x1)));
  return add_now(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
  return dot_bytes(dot_bytes(sums, w0, x0), w1, x1);
#endif
}

}  // namespace ferrule::FERRULE_ISA
