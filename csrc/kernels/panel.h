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

// out[r][lane...] = the tile's row r times the panel's rows from `lane` on.
template <class Reader, int R, int V>
[[gnu::noinline]] void tile_product(const Matrix& weight, int panel, int lane,
                                    const typename Reader::Span* x, Ahead& shared_ahead, Sums out) {
  Reader reader(weight, panel);
  Ahead ahead = shared_ahead;
  const auto each_sum = [&](const auto& body) INLINE_LAMBDA {
    UNROLLED (r, R) {
      UNROLLED (v, V) body(r, v, out[r] + lane + v * kLanes);
    }
  };
  const unsigned depth = weight.depth, group = kIsScaled<Reader> ? weight.group : depth;
  if constexpr (kIsScaled<Reader>)
    each_sum([](int, int, float* at) INLINE_LAMBDA { store(at, Vec{}); });

  for (unsigned k = 0; k < depth;) {
    const unsigned end = lesser(depth, k + group);
    if constexpr (kIsScaled<Reader>) reader.group();
    if constexpr (kIsInteger<Reader>) {
      for (const unsigned period = period_of(weight); k < end;) {
        const auto* spans = x + k / kSpan * R;
        const unsigned half = k % kSpan / kBlock;
        Ints dots[R][V];
        each_sum([&](int r, int v, float*)
                     INLINE_LAMBDA { dots[r][v] = spans[r].start(half) + Ints{}; });
        for (const unsigned stop = k + period; k < stop; k += kBlock) {
          ahead.fetch();
          reader.template block<V>(lane, [&](int i, const Words(&w)[V]) INLINE_LAMBDA {
            each_sum([&](int r, int v, float*) INLINE_LAMBDA {
              const Words inputs = load<uint32_t>(spans[r].values + k % kSpan + i) + Words{};
              dots[r][v] = dot_bytes<Reader::kSmall>(dots[r][v], w[v], inputs);
            });
          });
        }
        Vec scales[V];
        UNROLLED (v, V) scales[v] = reader.scale(lane + v * kLanes);
        each_sum([&](int r, int v, float* at) INLINE_LAMBDA {
          const Vec dot = __builtin_convertvector(dots[r][v], Vec);
          store(at, fma(dot, scales[v] * spans[r].scales[half], load(at)));
        });
      }
    } else {
      Vec sums[R][V] = {};
      for (; k < end; k += kBlock) {
        const auto* inputs = x[k / kSpan * R].values + k % kSpan;
        ahead.fetch();
        reader.template block<V>(lane, [&](int i, const auto& w) INLINE_LAMBDA {
          accumulate(sums, inputs + i, kSpan, w);
        });
      }
      each_sum([&](int r, int v, float* at) INLINE_LAMBDA {
        if constexpr (kIsScaled<Reader>)
          store(at, fma(sums[r][v], reader.scale(lane + v * kLanes), load(at)));
        else
          store(at, sums[r][v]);
      });
    }
  }
  shared_ahead = ahead;
}

// Multiplies tiles in vector registers.
template <class Reader>
struct VectorUnit {
  static constexpr int kRows = kTileRows;
  static constexpr int height(int rows) { return tile_height(rows); }

  // A short tile has registers to spare, and takes more of the panel in one pass.
  static constexpr int vecs(int height) {
    int count = kPanel / kLanes;
    while (count > kTileVecs && count * (height + 1) > kTileRows * kTileVecs) count /= 2;
    return count;
  }
  static constexpr int passes(int rows) { return kPanel / kLanes / vecs(height(rows)); }

  void multiply(const Matrix& weight, int panel, const typename Reader::Span* x, int rows,
                Ahead& ahead, Sums out) const {
    with_height(rows, [&]<int R>() {
      constexpr int V = vecs(R);
      for (int lane = 0; lane < kPanel; lane += V * kLanes)
        tile_product<Reader, R, V>(weight, panel, lane, x, ahead, out);
    });
  }
};

template <class Reader>
using Unit = VectorUnit<Reader>;

}  // namespace ferrule::FERRULE_ISA
