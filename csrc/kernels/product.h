// Matrix products, several at a time, spread over the threads.
#pragma once

#include "maths.h"
#include "panel.h"

#if defined(FERRULE_TILES)
#include "amx.h"
#endif

namespace ferrule::FERRULE_ISA {

// out[out_rows[i]] = weight times x[x_rows[i]] for i below `rows`. Null lists are 0, 1, 2, ...
struct Product {
  const Matrix* weight;
  Rows out, x;
  int rows;
  Activation activation = Activation::kSilu;
  float scale = 1;
  const int32_t *out_rows = nullptr, *x_rows = nullptr;

  // Set by multiply. A band of rows stays in the core's cache while every panel passes by.
  std::byte* packed = nullptr;
  int band = 0, first_tile = 0, first_task = 0;
};

// Scratch for so many rows in all, after `taken`. A tile may have a padding row, and the matrix
// unit reads past it. Each thread may expand a panel, with a scale for every block.
inline Needs product_needs(const Carver& taken, size_t rows, size_t products, int columns) {
  const size_t depth = round_up(columns, kSpan);
  return {taken.bytes() + (rows + products) * depth * sizeof(float) + 64 * products + 4096,
          depth * kPanel * sizeof(Operand) + depth / kBlock * kPanel * sizeof(float)};
}

INLINE Vec activate(Vec x, Activation activation) {
  if (activation == Activation::kSilu) return x * sigmoid(x);
  return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f)));
}

// Applies the factors, the bias, and the gate or the scale, and writes a tile's outputs.
inline void finish_tile(const Product& product, int panel, int first, int rows, Sums sums) {
  const Matrix& weight = *product.weight;
  const int width = kPanel >> weight.gated;
  for (int r = 0; r < rows; ++r) {
    float* out = product.out[product.out_rows ? product.out_rows[first + r] : first + r];
    const auto value = [&](int lane) INLINE_LAMBDA {
      Vec sum = load(sums[r] + lane);
      if (weight.factors) sum *= load(weight.factors + panel * kPanel + lane);
      return weight.bias ? sum + load(weight.bias + panel * kPanel + lane) : sum;
    };
    for (int lane = 0, at = panel * width; lane < width; lane += kLanes, at += kLanes) {
      const Vec v = weight.gated ? activate(value(lane), product.activation) * value(width + lane)
                                 : value(lane) * product.scale;
      store_some(out + at, weight.rows - at, v);
    }
  }
}

template <class Reader>
INLINE typename Reader::Span* tile_inputs(const Product& product, size_t row) {
  return reinterpret_cast<typename Reader::Span*>(product.packed) +
         row * product.weight->depth / kSpan;
}

template <class Reader>
void pack_tile(const Product& product, int tile) {
  const int first = tile * Unit<Reader>::kRows,
            rows = lesser(Unit<Reader>::kRows, product.rows - first);
  const int height = Unit<Reader>::height(rows);
  for (int r = 0; r < height; ++r) {
    const int row = first + lesser(r, rows - 1);
    const float* x = product.x[product.x_rows ? product.x_rows[row] : row];
    pack_row(x, *product.weight, tile_inputs<Reader>(product, first) + r, height);
  }
}

constexpr int kMostBand = 384;  // rows; a multiple of every unit's

// One task: a band of a product's rows times one panel of its weights.
template <class Reader>
class BandTimesPanel {
 public:
  INLINE BandTimesPanel(const Product& product, int band, int panel, Sums sums)
      : product_(product),
        weight_(*product.weight),
        panel_(panel),
        first_(band * product.band),
        count_(lesser(product.band, product.rows - first_)),
        sums_(sums),
        ahead_(plan_prefetch()),
        prefetch_end_(ahead_.at + weight_.panel_bytes) {}

  INLINE int rows() const { return count_; }

  // Each tile decodes the packed weights for itself.
  INLINE void multiply_packed() { each_tile(Unit<Reader>(), weight_, panel_, 0); }

  // Decodes a stretch of the panel once for all tiles. Their sums resume from stretch to stretch.
  INLINE void multiply_expanded(std::byte* scratch) {
    const int stretch = stretch_of<Reader>(weight_);
    if (kExpandsToFloats) __builtin_memset(sums_, 0, round_up(count_, kRows) * sizeof *sums_);
    Reader reader(weight_, panel_);
    Matrix plain = weight_;
    plain.data = scratch;
    for (int k = 0; k < weight_.depth; k += stretch) {
      plain.depth = lesser(stretch, weight_.depth - k);
      expand(reader, plain, scratch);
      each_tile(Unit<typename Reader::Plain>(), plain, 0, k);
    }
  }

 private:
  static constexpr int kRows = Unit<Reader>::kRows;

  // One pass over the panel is bound by memory, and fetches just ahead of itself. Several passes
  // share the fetching of the next panel among them.
  INLINE Ahead plan_prefetch() const {
    const size_t passes = ceil_div(count_, kRows) * Unit<Reader>::passes(lesser(count_, kRows));
    const size_t lines = ceil_div(weight_.panel_bytes / 64, passes * weight_.depth / kBlock);
    return {Reader(weight_, panel_).at + (passes == 1 ? 4096 : weight_.panel_bytes),
            static_cast<int>(lines)};
  }

  // Multiplies by the inputs from k on, as many as the source has.
  template <class AnyUnit>
  INLINE void each_tile(AnyUnit unit, const Matrix& source, int source_panel, int k) {
    const bool is_last_stretch = k + source.depth == weight_.depth;
    for (int row = 0; row < count_; row += kRows) {
      const int rows = lesser(kRows, count_ - row);
      const auto* x = tile_inputs<Reader>(product_, first_ + row) + k / kSpan * unit.height(rows);
      const Sums own = sums_ + (kExpandsToFloats ? row : 0);
      unit.multiply(source, source_panel, x, rows, ahead_, own);
      // Fetching more would push the band out of the cache.
      if (ahead_.at >= prefetch_end_) ahead_.lines = 0;
      if (is_last_stretch) finish_tile(product_, panel_, first_ + row, rows, own);
    }
  }

  const Product& product_;
  const Matrix& weight_;
  const int panel_, first_, count_;
  const Sums sums_;
  Ahead ahead_;
  const std::byte* const prefetch_end_;
};

template <class Reader>
void band_times_panel(const Product& product, int band, int panel, std::byte* scratch) {
  alignas(64) float sums[kExpandsToFloats ? kMostBand : Unit<Reader>::kRows][kPanel];
  BandTimesPanel<Reader> task(product, band, panel, sums);
  if constexpr (requires { Reader::kPlainRows; }) {
    if (task.rows() >= Reader::kPlainRows) return task.multiply_expanded(scratch);
  }
  task.multiply_packed();
}

// The last product whose `first` is at most the index.
INLINE const Product& product_at(const Product* products, int count, int Product::* first,
                                 int index) {
  while (count > 1) {
    const int half = count / 2;
    if (products[half].*first <= index)
      products += half, count -= half;
    else
      count = half;
  }
  return *products;
}

inline void multiply(Product* products, int count, Carver scratch, const Context& context) {
  constexpr size_t kBandBytes = 384 << 10;  // three quarters of a 512 KiB L2 cache
  int tiles = 0, tasks = 0, rows = 0;
  for (Product* p = products; p < products + count; ++p) {
    with_reader(*p->weight, [&]<class Reader>() {
      constexpr int kRows = Unit<Reader>::kRows;
      const size_t row_bytes = p->weight->depth / kSpan * sizeof(typename Reader::Span);
      const int own = ceil_div(p->rows, kRows),
                fit = static_cast<int>(kBandBytes / (kRows * row_bytes));
      const int most = lesser(greater(fit, ceil_div(48, kRows)), kMostBand / kRows);
      const int bands = ceil_div(own, most);
      p->packed = scratch.take<std::byte>((p->rows + 1) * row_bytes);
      p->band = bands ? ceil_div(own, bands) * kRows : kRows;
      p->first_tile = tiles;
      p->first_task = tasks;
      tiles += own;
      tasks += ceil_div(p->rows, p->band) * p->weight->panels;
      rows += p->rows;
    });
  }
  const int together = rows <= 16 ? greater(tiles, 1) : 1;  // too little to be worth a barrier
  context.pool->run(tiles / together, [&](int task, int) {
    for (int tile = task; tile < task + together; ++tile) {
      const Product& p = product_at(products, count, &Product::first_tile, tile);
      with_reader(*p.weight, [&]<class Reader>() { pack_tile<Reader>(p, tile - p.first_tile); });
    }
  });
  context.pool->run(tasks, [&](int task, int thread) {
    const Product& p = product_at(products, count, &Product::first_task, task);
    const int own = task - p.first_task, panels = p.weight->panels;
    with_reader(*p.weight, [&]<class Reader>() {
      band_times_panel<Reader>(p, own / panels, own % panels,
                               Carver(context, thread).take<std::byte>(0));
    });
  });
}

}  // namespace ferrule::FERRULE_ISA
