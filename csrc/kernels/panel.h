// A tile of rows times a panel of weights. One row goes through the same instructions, in the same
// order, whatever the height of its tile.
#pragma once

#include "readers.h"
#include "tile.h"

namespace ferrule::FERRULE_ISA {

// Lines of memory to ask for while a tile is computed: `lines` with each block of inputs.
struct Ahead {
  const std::byte* at;
  int lines;

  INLINE void fetch() {
    for (int i = 0; i < lines; ++i, at += 64) prefetch(at);
  }
};

using Sums = float (*)[kPanel];

// Adds one period of inputs, from k on. Integer sums are exact; only the last step rounds.
template <class Reader, int R, int V>
INLINE void add_period(Reader& reader, int lane, const typename Reader::Span* x, unsigned k,
                       unsigned period, Ahead& ahead, Vec (&sums)[R][V]) {
  const auto* spans = x + k / kSpan * R;
  const size_t half = k % kSpan / kBlock;
  Ints dots[R][V];
  UNROLLED (r, R) {
    UNROLLED (v, V) dots[r][v] = spans[r].start(half) + Ints{};
  }
  const int8_t *inputs = spans->values + half * kBlock, *const end = inputs + period;
  do {
    ahead.fetch();
    reader.template block<V>(lane, [&](int i, const Words(&w)[V]) INLINE_LAMBDA {
      UNROLLED (r, R) {
        const Words four = load<uint32_t>(inputs + r * sizeof *spans + i) + Words{};
        UNROLLED (v, V) dots[r][v] = dot_bytes<Reader::kSmall>(dots[r][v], w[v], four);
      }
    });
  } while ((inputs += kBlock) < end);
  UNROLLED (v, V) {
    const Vec scale = reader.scale(lane + v * kLanes);
    UNROLLED (r, R) {
      const Vec dot = __builtin_convertvector(dots[r][v], Vec);
      sums[r][v] = fma(dot, scale * spans[r].scales[half], sums[r][v]);
    }
  }
}

template <class Reader, int R, int V>
INLINE void add_floats(Reader& reader, int lane, const typename Reader::Span* x, unsigned begin,
                       unsigned end, Ahead& ahead, Vec (&sums)[R][V]) {
  for (unsigned k = begin; k < end; k += kBlock) {
    const auto* inputs = x[k / kSpan * R].values + k % kSpan;
    ahead.fetch();
    reader.template block<V>(
        lane, [&](int i, const auto& w) INLINE_LAMBDA { accumulate(sums, inputs + i, kSpan, w); });
  }
}

// out[r][lane...] = the tile's row r times the panel's rows from `lane` on.
template <class Reader, int R, int V>
[[gnu::noinline]] void tile_product(const Matrix& weight, int panel, int lane,
                                    const typename Reader::Span* x, Ahead& shared_ahead, Sums out) {
  if constexpr (V * kLanes == kPanel) lane = 0;
  Reader reader(weight, panel);
  Ahead ahead = shared_ahead;
  const unsigned depth = weight.depth, group = weight.group, period = period_of(weight);
  Vec sums[R][V] = {};
  if constexpr (!kIsScaled<Reader>) {
    add_floats(reader, lane, x, 0, depth, ahead, sums);
  } else {
    for (unsigned k = 0; k < depth;) {
      const unsigned end = lesser(depth, k + group);
      reader.group();
      if constexpr (kIsInteger<Reader>) {
        for (; k < end; k += period) add_period(reader, lane, x, k, period, ahead, sums);
      } else {
        Vec part[R][V] = {};
        add_floats(reader, lane, x, k, end, ahead, part);
        UNROLLED (v, V) {
          UNROLLED (r, R) sums[r][v] = fma(part[r][v], reader.scale(lane + v * kLanes), sums[r][v]);
        }
        k = end;
      }
    }
  }
  float* to = out[0] + lane;
  UNROLLED (r, R) {
    UNROLLED (v, V) store(to + r * kPanel + v * kLanes, sums[r][v]);
  }
  shared_ahead = ahead;
}

// Writes a panel as its reader's Plain form reads it, and returns that one-panel matrix.
template <class Reader>
Matrix expand_panel(const Matrix& weight, int panel, std::byte* scratch) {
  Reader reader(weight, panel);
  std::byte* to = scratch;
  for (int k = 0, next_group = 0; k < weight.depth; k += kBlock) {
    if constexpr (kIsScaled<Reader>) {
      if (k == next_group) {
        reader.group();
        __builtin_memcpy(to, reader.scales, kPanel * sizeof(float));
        to += kPanel * sizeof(float);
        next_group += weight.group;
      }
    }
    reader.template block<kPanel / kLanes>(0, [&](int, const auto& pairs) INLINE_LAMBDA {
      UNROLLED (v, kPanel / kLanes) store(to + v * sizeof(Words), pairs[v]);
      to += sizeof pairs;
    });
  }
  Matrix plain = weight;
  plain.data = scratch;
  return plain;
}

// Multiplies tiles in vector registers.
template <class Reader>
struct VectorUnit {
  // Integer tiles hold two sums for each output. With 32 registers, half the rows keep both in
  // them.
  static constexpr int kRows = kIsInteger<Reader> && kLanes == 16 ? kTileRows / 2 : kTileRows;
  static constexpr int height(int rows) { return tile_height(rows); }

  static constexpr int vecs(int height) { return tile_vecs(height, kPanel / kLanes); }
  static constexpr int passes(int rows) { return kPanel / kLanes / vecs(height(rows)); }

  void multiply(const Matrix& weight, int panel, const typename Reader::Span* x, int rows,
                Ahead& ahead, Sums out) const {
    with_height<kRows>(rows, [&]<int R>() {
      constexpr int V = vecs(R);
      for (int lane = 0; lane < kPanel; lane += V * kLanes)
        tile_product<Reader, R, V>(weight, panel, lane, x, ahead, out);
    });
  }
};

// amx.h takes some readers for itself.
template <class Reader>
struct UnitFor {
  using Type = VectorUnit<Reader>;
};
template <class Reader>
using Unit = typename UnitFor<Reader>::Type;

}  // namespace ferrule::FERRULE_ISA
