// Matrix products. One row goes through the same instructions, in the same order, as a thousand.
#pragma once

#include "maths.h"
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

// A tile's inputs lie as [span][row][kSpan], so that the kernel reads them as one stream too.
template <class Input>
void pack_row(const float* x, const Matrix& weight, Input* to, int height) {
  for (int k = 0; k < weight.depth; k += kLanes)
    put(to + k / kSpan * kSpan * height + k % kSpan, load_some(x + k, weight.columns - k));
}

// sums[r][lane...] = the tile's row r times the panel's rows from `lane` on.
template <class Reader, int R, int V>
[[gnu::noinline]] void tile_product(const Matrix& weight, int panel, int lane,
                                    const typename Reader::Input* x, Ahead& shared_ahead,
                                    float (*out)[kPanel]) {
  Reader reader{weight.data + panel * weight.panel_bytes};
  Ahead ahead = shared_ahead;
  Vec sums[R][V] = {};
  for (int k = 0; k < weight.depth; k += kBlock) {
    const auto* inputs = x + k / kSpan * kSpan * R + k % kSpan;
    ahead.fetch();
    reader.template block<V>(
        lane, [&](int i, const auto& w) INLINE_LAMBDA { accumulate(sums, inputs + i, kSpan, w); });
  }
  UNROLLED (r, R)
    UNROLLED (v, V) store(out[r] + lane + v * kLanes, sums[r][v]);
  shared_ahead = ahead;
}

// A short tile has registers to spare, and takes more of the panel in one pass.
constexpr int tile_vecs(int height) {
  int vecs = kPanel / kLanes;
  while (vecs > kTileVecs && vecs * (height + 1) > kTileRows * kTileVecs) vecs /= 2;
  return vecs;
}

INLINE Vec activate(Vec x, Activation activation) {
  if (activation == Activation::kSilu) return x * sigmoid(x);
  return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f)));
}

// Adds the bias, applies the gate or the scale, and writes one row of a panel's outputs.
INLINE void finish_row(const Linear& op, int panel, const float* sums, float* out) {
  const Matrix& weight = *op.weight;
  const auto value = [&](int lane) INLINE_LAMBDA {
    const Vec sum = load(sums + lane);
    return weight.bias ? sum + load(weight.bias + panel * kPanel + lane) : sum;
  };
  const int width = kPanel >> weight.gated;
  for (int lane = 0, at = panel * width; lane < width; lane += kLanes, at += kLanes) {
    const Vec v = weight.gated ? activate(value(lane), op.activation) * value(width + lane)
                               : value(lane) * op.scale;
    store_some(out + at, weight.rows - at, v);
  }
}

// Rows [first, first + count) times one panel.
template <class Reader>
void panel_product(const Linear& op, int panel, int first, int count,
                   const typename Reader::Input* packed) {
  const Matrix& weight = *op.weight;
  const std::byte* start = weight.data + panel * weight.panel_bytes;
  // One pass over the panel is bound by memory, and fetches just ahead of itself. Several passes
  // share the fetching of the next panel among them.
  const int narrowest = tile_vecs(tile_height(lesser(count, kTileRows)));
  const int passes = ceil_div(count, kTileRows) * (kPanel / kLanes / narrowest);
  const size_t blocks = static_cast<size_t>(passes) * (weight.depth / kBlock);
  Ahead ahead{start + (passes == 1 ? 4096 : weight.panel_bytes),
              static_cast<int>(ceil_div(weight.panel_bytes / 64, blocks))};

  for (int row = first; row < first + count; row += kTileRows) {
    const int rows = lesser(kTileRows, first + count - row);
    const auto* x = packed + static_cast<size_t>(row) * weight.depth;
    alignas(64) float sums[kTileRows][kPanel];
    with_height(rows, [&]<int R>() {
      constexpr int V = tile_vecs(R);
      for (int lane = 0; lane < kPanel; lane += V * kLanes)
        tile_product<Reader, R, V>(weight, panel, lane, x, ahead, sums);
    });
    for (int r = 0; r < rows; ++r) finish_row(op, panel, sums[r], op.out[row + r]);
  }
}

inline void linear(const Linear& op, const Context& context) {
  const Matrix& weight = *op.weight;
  const int rows = op.on_logit_rows ? context.batch.logit_rows : context.batch.rows;
  if (rows == 0) return;
  with_reader(weight.format, [&]<class Reader>() {
    using Input = typename Reader::Input;
    auto* packed = reinterpret_cast<Input*>(context.shared);
    const int tiles = ceil_div(rows, kTileRows);
    context.pool->run(tiles, [&](int tile, int) {
      const int first = tile * kTileRows, count = lesser(kTileRows, rows - first);
      const int height = tile_height(count);
      Input* to = packed + static_cast<size_t>(first) * weight.depth;
      for (int r = 0; r < height; ++r)
        pack_row(op.x[first + lesser(r, count - 1)], weight, to + r * kSpan, height);
    });
    // A band of rows stays in the core's cache while every panel passes by.
    constexpr size_t kBandBytes = 384 << 10;
    const int fit = static_cast<int>(kBandBytes / (kTileRows * weight.depth * sizeof(Input)));
    const int band = ceil_div(tiles, ceil_div(tiles, greater(fit, 4))) * kTileRows;
    context.pool->run(ceil_div(rows, band) * weight.panels, [&](int task, int) {
      const int first = task / weight.panels * band;
      panel_product<Reader>(op, task % weight.panels, first, lesser(band, rows - first), packed);
    });
  });
}

inline Needs linear_needs(const Linear& op, const Context&, const Limits& limits) {
  const size_t rows = op.on_logit_rows ? limits.logit_rows : limits.step_rows;
  return {(rows + 1) * op.weight->depth * sizeof(float), 0};
}

}  // namespace ferrule::FERRULE_ISA
