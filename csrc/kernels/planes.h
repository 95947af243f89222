// Reads Format::kPlanes: its scales, minimums and codes.
#pragma once

#include "inputs.h"
#include "matrix.h"

namespace ferrule::FERRULE_ISA {

// Calls body.operator()<kLow, kHigh>() with the bits of the two planes.
template <class Body>
INLINE void with_planes(const Planes& planes, const Body& body) {
  switch (planes.bits) {
    case 2:
      return body.template operator()<2, 0>();
    case 3:
      return body.template operator()<2, 1>();
    case 4:
      return body.template operator()<4, 0>();
    case 5:
      return body.template operator()<4, 1>();
    case 6:
      return body.template operator()<4, 2>();
    default:
      return body.template operator()<8, 0>();
  }
}

// One vector of rows, in one span of a panel.
struct PlaneSpan {
  const Planes& planes;
  const std::byte* record;  // their half panel's
  const Fp16* factors;      // theirs
  int lane;                 // within the half

  // Their scales and minimums in the span's first or second group.
  INLINE void group(int g, Vec& scale, Vec& minimum) const {
    minimum = Vec{};
    if (planes.scales == Planes::kFloats) {
      const auto* const floats = reinterpret_cast<const Fp16*>(record) + lane;
      scale = widen(floats);
      if (planes.has_mins) minimum = widen(floats + kHalfPanel);
      return;
    }
    const int skipped = g && planes.group < kSpan ? planes.header_bytes / 2 : 0;
    const auto* const bytes = reinterpret_cast<const int8_t*>(record) + skipped + lane;
    Ints own = widen_bytes(bytes);
    if (planes.has_mins) {
      const bool shares_byte = planes.scales == Planes::kNibbles;
      const Ints least = shares_byte ? own >> 4 & 15 : widen_bytes(bytes + kHalfPanel);
      minimum = __builtin_convertvector(least, Vec) * widen(factors + kPanel);
      if (shares_byte) own &= 15;
    }
    scale = __builtin_convertvector(own, Vec) * widen(factors);
  }

  // Calls use(words) with each weight's integer plus the offset, four inputs to a word.
  template <class Use>
  INLINE void codes(int offset, const Use& use) const {
    const Bytes shift = static_cast<uint8_t>(offset - planes.zero) + Bytes{};
    with_planes(planes, [&]<int kLow, int kHigh>() INLINE_LAMBDA {
      Words words[kSpan / 4];
      unpack<kLow, kHigh>(words);
      UNROLLED (i, kSpan / 4) words[i] = bits_as<Words>(bits_as<Bytes>(words[i]) + shift);
      use(words);
    });
  }

  // The codes as they are stored, a byte each.
  template <int kLow, int kHigh>
  INLINE void unpack(Words (&words)[kSpan / 4]) const {
    constexpr auto mask = [](int bits) { return 0x01010101u * ((1u << bits) - 1); };
    Words stored[kLow + kHigh];
    UNROLLED (i, kLow + kHigh)
      stored[i] = load<Words>(record + planes.header_bytes + 4 * (i * kHalfPanel + lane));
    UNROLLED (i, kSpan / 4) {
      words[i] = stored[i % kLow] >> i / kLow * kLow & mask(kLow);
      if constexpr (kHigh > 0) {
        const Words high = stored[kLow + i % kHigh];
        const int up = kLow - i / kHigh * kHigh;
        words[i] |= (up >= 0 ? high << up : high >> -up) & mask(kHigh) << kLow;
      }
    }
  }
};

// A place in a panel.
struct PlaneCursor {
  const std::byte *at, *start;
  PlanePanel panel;
  int span = 0;

  INLINE PlaneCursor(const Matrix& matrix, int number) : panel(matrix.plane_panels[number]) {
    at = start = matrix.data + panel.start;
  }

  INLINE void skip_blocks(int count) {
    span += count / (kSpan / kBlock);
    at = start + panel.record_at(span) - panel.factor_bytes;
  }

  // The vector of rows from `lane` on, which is in this half, so many spans further.
  INLINE PlaneSpan rows(int further, int half, int lane) const {
    return {panel.planes[half],
            start + panel.record_at(span + further) + half * panel.planes[0].bytes,
            reinterpret_cast<const Fp16*>(start + panel.factors_at(span + further)) + lane,
            lane % kHalfPanel};
  }
};

}  // namespace ferrule::FERRULE_ISA
