// A reader for each weight format. It walks one panel, a block of inputs at a time, and hands
// V vectors of weights to `use(input, weights)`. `lane` is the first of the panel's rows to read.
#pragma once

#include "matrix.h"
#include "vec.h"

namespace ferrule::FERRULE_ISA {

struct Bf16Reader {
  using Input = Operand;
  const std::byte* at;

  template <int V, class Use>
  INLINE void block(int lane, const Use& use) {
    for (int k = 0; k < kBlock; k += 2, at += 4 * kPanel) {
      Words w[V];
      UNROLLED (v, V) w[v] = load<Words>(at + 4 * (lane + v * kLanes));
      use(k, w);
    }
  }
};

template <class Element>
struct FloatReader {
  using Input = float;
  const std::byte* at;

  template <int V, class Use>
  INLINE void block(int lane, const Use& use) {
    for (int k = 0; k < kBlock; ++k, at += sizeof(Element) * kPanel) {
      Vec w[V];
      UNROLLED (v, V) {
        const auto* from = reinterpret_cast<const Element*>(at) + lane + v * kLanes;
        if constexpr (sizeof(Element) == 2)
          w[v] = widen(from);
        else
          w[v] = load(from);
      }
      use(k, w);
    }
  }
};

// Calls body.operator()<Reader>() with the format's reader.
template <class Body>
INLINE void with_reader(Format format, const Body& body) {
  switch (format) {
    case Format::kBf16:
      return body.template operator()<Bf16Reader>();
    case Format::kFp16:
      return body.template operator()<FloatReader<Fp16>>();
    case Format::kFp32:
      return body.template operator()<FloatReader<float>>();
  }
}

}  // namespace ferrule::FERRULE_ISA
