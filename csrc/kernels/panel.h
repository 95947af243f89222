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

  INLINE void fetch(int blocks = 1) {
    for (int i = 0; i < blocks * lines; ++i, at += 64) prefetch(at);
  }
};

using Sums = float (*)[kPanel];

// Adds one period of inputs. Integer sums are exact; only the last step rounds.
template <int kPeriod, class Reader, int R, int V>
INLINE void add_period(Reader& reader, int lane, const typename Reader::Span* spans, int half,
                       Ahead& ahead, Vec (&sums)[R][V]) {
  Ints dots[R][V];
  UNROLLED (r, R) {
    UNROLLED (v, V) dots[r][v] = spans[r].start(half) + Ints{};
  }
  UNROLLED (block, kPeriod / kBlock) {
    const int8_t* inputs = spans->values + (half + block) * kBlock;
    const auto four = [&](int r, int i) INLINE_LAMBDA {
      return load<uint32_t>(inputs + r * sizeof *spans + i) + Words{};
    };
    Words last[V] = {};
    reader.template block<V>(lane, [&](int i, const Words(&w)[V]) INLINE_LAMBDA {
      UNROLLED (r, R) {
        UNROLLED (v, V) {
          if constexpr (!Reader::kSmall)
            dots[r][v] = dot_bytes(dots[r][v], w[v], four(r, i));
          else if (i % 8)
            dots[r][v] = dot_small_bytes(dots[r][v], last[v], four(r, i - 4), w[v], four(r, i));
        }
      }
      UNROLLED (v, V) last[v] = w[v];
    });
  }
  UNROLLED (v, V) {
    const Vec scale = reader.scale(lane + v * kLanes);
    UNROLLED (r, R) {
      const Vec dot = __builtin_convertvector(dots[r][v], Vec);
      sums[r][v] = fma(dot, scale * spans[r].scales[half], sums[r][v]);
    }
  }
  ahead.fetch(kPeriod / kBlock);
}

template <int kPeriod, class Reader, int R, int V>
INLINE void add_integers(Reader& reader, int lane, const typename Reader::Span* x, int depth,
                         int group, Ahead& ahead, Vec (&sums)[R][V]) {
  for (int k = 0, next_group = 0; k < depth; k += kPeriod) {
    if (k == next_group) reader.group(), next_group += group;
    const int half = kPeriod < kSpan && k % kSpan;
    add_period<kPeriod>(reader, lane, x, half, ahead, sums);
    if (kPeriod == kSpan || half) x += R;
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
  const unsigned depth = weight.depth, group = weight.group;
  float* to = out[0] + lane;
  Vec sums[R][V] = {};
  if constexpr (requires { Reader::kResumes; }) {
    UNROLLED (r, R) {
      UNROLLED (v, V) sums[r][v] = load(to + r * kPanel + v * kLanes);
    }
  }
  if constexpr (!kIsScaled<Reader>) {
    add_floats(reader, lane, x, 0, depth, ahead, sums);
  } else if constexpr (kIsInteger<Reader>) {
    if (period_of(weight) == kSpan)
      add_integers<kSpan>(reader, lane, x, depth, group, ahead, sums);
    else
      add_integers<kBlock>(reader, lane, x, depth, group, ahead, sums);
  } else {
    for (unsigned k = 0; k < depth; k += group) {
      Vec part[R][V] = {};
      reader.group();
      add_floats(reader, lane, x, k, lesser(depth, k + group), ahead, part);
      UNROLLED (v, V) {
        UNROLLED (r, R) sums[r][v] = fma(part[r][v], reader.scale(lane + v * kLanes), sums[r][v]);
      }
    }
  }
  UNROLLED (r, R) {
    UNROLLED (v, V) store(to + r * kPanel + v * kLanes, sums[r][v]);
  }
  shared_ahead = ahead;
}

// Writes the reader's next inputs as the one panel of `plain`, in its Plain form.
template <class Reader>
[[gnu::noinline]] void expand(Reader& shared_reader, const Matrix& plain, std::byte* to) {
  Reader reader = shared_reader;
  for (int k = 0, next_group = 0, depth = plain.depth; k < depth; k += kBlock) {
    if constexpr (kIsScaled<Reader>) {
      if (k == next_group) {
        reader.group();
        __builtin_memcpy(to, reader.scales, kPanel * sizeof(float));
        to += kPanel * sizeof(float);
        next_group += plain.group;
      }
    }
    reader.template block<kPanel / kLanes>(0, [&](int, const auto& pairs) INLINE_LAMBDA {
      UNROLLED (v, kPanel / kLanes) {
        store(to + v * sizeof(Words), kExpandsToFloats ? pairs[v] << 16 : pairs[v]);
        if (kExpandsToFloats) store(to + sizeof pairs + v * sizeof(Words), pairs[v] & 0xFFFF0000);
      }
      to += sizeof pairs << kExpandsToFloats;
    });
  }
  shared_reader = reader;
}

// Multiplies tiles in vector registers.
template <class Reader>
struct VectorUnit {
  // Integer tiles hold two sums for each output. With 32 registers, half the rows keep both in
  // them. With 16, four rows keep the integer ones.
  static constexpr int kIntegerRows = kLanes == 16 ? kTileRows / 2 : 4;
  static constexpr int kRows = kIsInteger<Reader> ? kIntegerRows : kTileRows;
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
