// A matrix product, and its two kinds of task: packing inputs, and multiplying a band of them.
#pragma once

#include "activations.h"
#include "lora.h"
#include "panel.h"
#include "plane_product.h"

#if defined(FERRULE_TILES)
#include "amx.h"
#endif

namespace ferrule::FERRULE_ISA {

// A product is cut four ways. Its weight's shape alone fixes the first two, and with them the order
// of every sum. The others follow the batch and the threads, and change no bit.
//   slice  Inputs that a tile sums in registers. A part adds up its slices' sums in order.
//   part   Slices that one task can take by itself. An output adds up its parts' sums in order.
//   band   Rows that share one reading of the weights.
//   block  Slices of a band that stay in the second-level cache while a task's panels pass by.
constexpr int kMostBand = 192, kLeastBand = 48;                   // rows
constexpr size_t kBlockBytes = (kLanes == 16 ? 384 : 256) << 10;  // about half of a usual L2 cache
constexpr int kMostBlockedPanels = 4;  // in a task that keeps their sums from block to block
constexpr int kMostStreams = 4;        // panels that take turns in a task
constexpr int kWantedParts = 256;      // over all panels: four for each of 64 threads

// out[out_rows[i]] = weight times x[x_rows[i]] for i below `rows`. Null lists are 0, 1, 2, ...
struct Product {
  const Matrix* weight;
  Rows out, x;
  int rows;
  Activation activation{};
  float scale = 1;
  const int32_t *out_rows = nullptr, *x_rows = nullptr;
  bool has_parts = true;  // experts and heads make tasks enough without
  const LoraTerms* lora = nullptr;

  // Set by multiply. The first four count inputs; `turn` is 0 unless panels take turns.
  int slice = 0, part = 0, block = 0, turn = 0;
  int band = 0, task_panels = 0, first_pack = 0, first_task = 0;
  std::byte* packed = nullptr;  // [band][slice][tile][span][row]; or all of x, as [row][span]
  bool gathers = false;         // the latter
  // If each part is a task: their sums as [panel][part][row], and how many of them are done.
  Sums part_sums = nullptr;
  int* parts_done = nullptr;

  INLINE int parts() const { return ceil_div(weight->depth, part); }
  INLINE int bands() const { return ceil_div(rows, band); }
  INLINE int band_tasks() const {
    return ceil_div(weight->panels, task_panels) * (part_sums ? parts() : 1);
  }
};

// Room for part_sums and parts_done. A product that needs more has enough tasks without them.
constexpr size_t part_bytes(size_t rows) {
  return 2 * kWantedParts * (lesser<size_t>(rows + 1, 64) * sizeof(float[kPanel]) + 64);
}

// A thread's scratch: sums, an expanded slice with a scale for every 16 inputs, gathered inputs.
struct TaskScratch {
  Sums sums;
  std::byte *expanded, *gathered;

  INLINE TaskScratch(Carver& memory, size_t depth)
      : sums(memory.take<float[kPanel]>(2 * kMostBlockedPanels * kMostBand)),
        expanded(memory.take<std::byte>(depth * kPanel * sizeof(Operand) +
                                        depth / kBlock * kPanel * sizeof(float))),
        gathered(memory.take<std::byte>(0)) {}
};

// Scratch for so many rows in all, after `taken`. A tile may have a padding row, and the matrix
// unit reads past it.
inline Needs product_needs(const Carver& taken, size_t rows, size_t products, int columns) {
  const size_t depth = round_up(columns, kSpan);
  Carver own;
  TaskScratch(own, depth);
  own.take<std::byte>(greater(kBlockBytes, 64 * depth) + 4096);  // a block, or one tile
  return {taken.bytes() + (rows + products) * depth * sizeof(float) + 64 * products + 4096 +
              part_bytes(rows),
          own.bytes()};
}

INLINE float* output_row(const Product& product, int row) {
  return product.out[product.out_rows ? product.out_rows[row] : row];
}

// Outputs lie a row apart, where the CPU does not fetch ahead by itself.
INLINE void prefetch_outputs(const Product& product, int panel, int first, int rows) {
  const int width = kPanel >> product.weight->gated;
  for (int r = 0; r < rows; ++r) {
    const float* out = output_row(product, first + r) + panel * width;
    prefetch(out), prefetch(out + width - 1);
  }
}

// Applies the factors, adapters, bias, scale and activation, and writes a tile's outputs.
inline void finish_tile(const Product& product, int panel, int first, int rows, Sums sums) {
  const Matrix& weight = *product.weight;
  const float* const factors = product.lora ? nullptr : weight.factors;
  if (product.lora) expand_into(sums, *product.lora, weight, panel, first, rows);
  const auto finish = [&](bool gated, Activation activation) INLINE_LAMBDA {
    const int width = kPanel >> gated;
    for (int r = 0; r < rows; ++r) {
      float* out = output_row(product, first + r);
      const auto value = [&](int lane) INLINE_LAMBDA {
        Vec sum = load(sums[r] + lane);
        if (factors) sum *= load(factors + panel * kPanel + lane);
        return weight.bias ? sum + load(weight.bias + panel * kPanel + lane) : sum;
      };
      for (int lane = 0, at = panel * width; lane < width; lane += kLanes, at += kLanes) {
        const Vec v = gated ? gate(value(lane), value(width + lane), activation)
                            : activate(value(lane) * product.scale, activation);
        store_some(out + at, weight.rows - at, v);
      }
    }
  };
  // The two usual cases get loops of their own, which choose no function for each vector.
  using enum Activation::Function;
  const auto function = product.activation.function;
  if (!weight.gated && function == kIdentity) return finish(false, {kIdentity});
  if (weight.gated && function == kSilu) return finish(true, {kSilu});
  finish(weight.gated, product.activation);
}

// Rows of a product, and where their packed inputs lie.
template <class Reader>
struct Band {
  using Span = typename Reader::Span;
  static constexpr int kRows = Unit<Reader>::kRows;
  int first, rows, height;  // the height counts a padding row
  Span* spans;
  int begin = 0;  // the first input that `spans` holds

  INLINE Band(const Product& product, int band)
      : first(band * product.band),
        rows(lesser(product.band, product.rows - first)),
        height(rows / kRows * kRows + tile_height(rows % kRows)),
        spans(reinterpret_cast<Span*>(product.packed) +
              static_cast<size_t>(first) * (product.weight->depth / kSpan)) {}

  // The tile from `row` on, in the slice of `depth` inputs from k on.
  INLINE Span* tile(int row, int k, int depth) const {
    return spans + static_cast<size_t>(k - begin) / kSpan * height + row * (depth / kSpan);
  }

  // Calls fill(row of x, k, end, to, height) for each row of a tile, in each slice of [from, end).
  template <class Fill>
  INLINE void fill_tile(const Product& product, int row, int from, int end,
                        const Fill& fill) const {
    const int own_height = lesser(kRows, height - row);
    for (int r = 0; r < own_height; ++r) {
      const int at = first + lesser(row + r, rows - 1);
      const int x_row = product.x_rows ? product.x_rows[at] : at;
      for (int k = from; k < end; k += product.slice) {
        const int depth = lesser(product.slice, end - k);
        fill(x_row, k, k + depth, tile(row, k, depth) + r, own_height);
      }
    }
  }
};

// Inputs of one tile that are worth a task: whole slices, and more of them where tiles are many.
INLINE int pack_depth(const Product& product, int tile_rows) {
  const int values = 4096 + 256 * lesser(product.rows, 256);
  return round_up(ceil_div(values, lesser(product.rows, tile_rows)), product.slice);
}

template <class Reader>
void pack_tile(const Product& product, int task) {
  constexpr int kRows = Unit<Reader>::kRows;
  const Matrix& weight = *product.weight;
  const int depth = pack_depth(product, kRows), pieces = ceil_div(weight.depth, depth);
  const int row = task / pieces * kRows, k = task % pieces * depth;
  const Band<Reader> band(product, row / product.band);
  band.fill_tile(product, row - band.first, k, lesser(k + depth, weight.depth),
                 [&](int x_row, int begin, int end, auto* to, int height) {
                   pack_row(product.x[x_row], weight, begin, end, to, height);
                 });
}

// One task: a band of a product's rows times a few panels, over all inputs or over one part.
template <class Reader>
class BandTimesPanels {
 public:
  INLINE BandTimesPanels(const Product& product, int band, const TaskScratch& scratch)
      : product_(product), weight_(*product.weight), band_(product, band), scratch_(scratch) {
    size_t passes = ceil_div(band_.rows, kRows) * unit_.passes(lesser(band_.rows, kRows));
    // Expanding planes is one more pass. For one row, each half of a panel is half of one.
    if constexpr (kIsPlanar<Reader>) passes = band_.rows > 1 ? passes + 1 : 1;
    one_pass_ = passes == 1 && !kIsPlanar<Reader>;
    slice_bytes_ = weight_.panel_bytes * product.slice / weight_.depth;
    lines_ = static_cast<int>(ceil_div(slice_bytes_, 64 * passes * (product.slice / kBlock)));
  }

  INLINE void multiply(int first_panel, int end_panel, int begin, int end) {
    const bool is_blocked = end - begin > product_.block;
    for (int k = begin; k < end; k += product_.block) {
      const int stop = lesser(end, k + product_.block);
      if (product_.gathers) gather(k, stop);
      if constexpr (kTakesTurns<Reader>) {
        if (product_.turn) {
          multiply_in_turns(first_panel, end_panel - first_panel, k, stop);
          continue;
        }
      }
      for (int panel = first_panel; panel < end_panel; ++panel) {
        // The next task is most likely the one that follows in memory.
        int next_panel = panel + 1, next_k = k;
        if (next_panel == end_panel && stop == weight_.depth)
          next_k = 0;
        else if (next_panel == end_panel)
          next_panel = first_panel, next_k = stop;
        const std::byte* const next =
            one_pass_ ? nullptr
                      : reader_at<Reader>(weight_, next_panel % weight_.panels, next_k).at;
        const int slot = is_blocked ? panel - first_panel : 0;
        multiply_block(panel, k, stop, scratch_.sums + 2 * slot * band_.height, next);
      }
    }
    if (product_.part_sums) finish_part(first_panel);
  }

 private:
  using Span = typename Reader::Span;
  static constexpr int kRows = Unit<Reader>::kRows;

  // Copies a block of the band's rows into tiles. One row already is a tile.
  INLINE void gather(int begin, int end) {
    const auto row_at = [&](int x_row) {
      return reinterpret_cast<Span*>(product_.packed) +
             static_cast<size_t>(x_row) * (weight_.depth / kSpan);
    };
    if (band_.rows == 1) {
      band_.spans = row_at(product_.x_rows[band_.first]);
      return;
    }
    band_.spans = reinterpret_cast<Span*>(scratch_.gathered);
    band_.begin = begin;
    for (int row = 0; row < band_.rows; row += kRows) {
      band_.fill_tile(product_, row, begin, end,
                      [&](int x_row, int k, int stop, Span* to, int height) {
                        const Span* from = row_at(x_row);
                        for (int i = k / kSpan; i < stop / kSpan; ++i, to += height) *to = from[i];
                      });
    }
  }

  INLINE Sums part_sums(int panel, int part) const {
    const size_t at = static_cast<size_t>(panel) * product_.parts() + part;
    return product_.part_sums + at * tile_height(product_.rows) + band_.first;
  }

  // `total` is followed by room for the sums of a later part.
  INLINE void multiply_block(int panel, int begin, int end, Sums total, const std::byte* next) {
    Reader reader = reader_at<Reader>(weight_, panel, begin);
    int part = begin / product_.part;
    for (int k = begin; k < end; k += product_.slice) {
      const int stop = lesser(end, k + product_.slice), part_begin = part * product_.part;
      const Slice slice{stop - k, weight_.group, period_of(weight_), k > part_begin,
                        scaling_of(weight_)};
      const bool ends_part = stop == lesser(weight_.depth, part_begin + product_.part);
      const bool is_alone = product_.part_sums;
      const Sums sums = is_alone ? part_sums(panel, part) : part ? total + band_.height : total;
      if constexpr (kIsScaled<Reader>) {
        if (k > begin && weight_.group < weight_.depth) reader.group();
      }
      // One pass over the weights is bound by memory, and fetches just ahead of itself. Several
      // passes share the fetching of the next slice among them.
      Ahead ahead{one_pass_    ? reader.at + 4096
                  : stop < end ? reader.at + slice_bytes_
                               : next,
                  lines_, product_.block < weight_.depth};
      const std::byte* const ahead_end = ahead.at + slice_bytes_;
      const auto each_tile = [&](const auto& source) INLINE_LAMBDA {
        const std::byte* source_end = nullptr;
        for (int row = 0; row < band_.rows; row += kRows) {
          const int rows = lesser(kRows, band_.rows - row);
          if (stop == weight_.depth) prefetch_outputs(product_, panel, band_.first + row, rows);
          const Span* const x = band_.tile(row, k, slice.depth);
          if constexpr (kIsPlanar<std::decay_t<decltype(source)>>)
            row_times_planes(source, slice, x, ahead, sums[row]);
          else
            source_end = unit_.multiply(source, slice, x, rows, ahead, sums + row);
          if (ahead.at >= ahead_end) ahead.lines = 0;
          if (is_alone || !ends_part) continue;
          if (part) add_sums(total + row, sums + row, rows);
          if (stop == weight_.depth)
            finish_tile(product_, panel, band_.first + row, rows, total + row);
        }
        return source_end;
      };
      if constexpr (kIsPlanar<Reader>) {
        if (band_.rows > 1) {
          expand_planes<Span::kWeightOffset>(reader, slice, ahead, scratch_.expanded);
          each_tile(expanded());
        } else {
          each_tile(reader);
        }
        reader.skip_blocks(slice.depth / kBlock);
      } else {
        move_on(reader, slice, multiply_slice(reader, slice, each_tile));
      }
      part += ends_part;
    }
  }

  // One pass over the weights is bound by memory, and a core reads four streams faster than one:
  // by a quarter on a Zen 3. So the panels take turns, a group of inputs each. A slice's sums wait
  // in `running` meanwhile, and so are added in the order of multiply_block.
  INLINE void multiply_in_turns(int first_panel, int count, int begin, int end) {
    const auto start = [&](int stream) INLINE_LAMBDA {
      return reader_at<Reader>(weight_, first_panel + lesser(stream, count - 1), begin);
    };
    Reader readers[kMostStreams] = {start(0), start(1), start(2), start(3)};
    float running[kMostStreams][kMostTurnRows][kPanel];
    const int rows = band_.rows;
    for (int k = begin; k < end; k += product_.slice) {
      const int stop = lesser(end, k + product_.slice), part = k / product_.part;
      const Span* const x = band_.tile(0, k, stop - k);
      Slice slice{0, weight_.group, period_of(weight_), false, scaling_of(weight_)};
      for (int at = k; at < stop; at += slice.depth) {
        slice.depth = lesser(product_.turn, stop - at);
        const bool is_last = at + slice.depth == stop;
        slice.adds = is_last && k > part * product_.part;
        for (int stream = 0; stream < count; ++stream) {
          Reader& reader = readers[stream];
          const Sums total = scratch_.sums + 2 * stream * rows, own = part ? total + rows : total;
          const Sums out = is_last ? own : running[stream];
          slice.resumed = at > k ? running[stream] : nullptr;
          if (at > begin) reader.group();
          Ahead ahead{reader.at + product_.turn * kPanel, lines_};
          const Span* const inputs = x + (at - k) / kSpan * rows;
          move_on(reader, slice, unit_.multiply(reader, slice, inputs, rows, ahead, out));
          if (!is_last || stop < lesser(weight_.depth, (part + 1) * product_.part)) continue;
          if (part) add_sums(total, own, rows);
          if (stop == weight_.depth) finish_tile(product_, first_panel + stream, 0, rows, total);
        }
      }
    }
  }

  INLINE auto expanded() const {
    typename Reader::Plain plain(scratch_.expanded);
    if constexpr (kIsScaled<decltype(plain)>) plain.group();
    return plain;
  }

  // Returns where the slice's weights end.
  template <class EachTile>
  INLINE const std::byte* multiply_slice(const Reader& reader, const Slice& slice,
                                         const EachTile& each_tile) const {
    if constexpr (requires { Reader::kPlainRows; }) {
      if (band_.rows >= Reader::kPlainRows) {
        const std::byte* const end = expand(reader, slice, scratch_.expanded);
        each_tile(expanded());
        return end;
      }
    }
    return each_tile(reader);
  }

  static INLINE void move_on(Reader& reader, const Slice& slice, const std::byte* end) {
    reader.at = end;
    if constexpr (requires { reader.raw; }) reader.raw += slice.depth / kBlock;
  }

  // Whichever task ends a panel's last part adds them all up, so no barrier is needed.
  INLINE void finish_part(int panel) const {
    int* const done = product_.parts_done + band_.first / product_.band * weight_.panels + panel;
    if (__atomic_add_fetch(done, 1, __ATOMIC_ACQ_REL) < product_.parts()) return;
    const Sums total = part_sums(panel, 0);
    for (int part = 1; part < product_.parts(); ++part)
      add_sums(total, part_sums(panel, part), band_.rows);
    finish_tile(product_, panel, band_.first, band_.rows, total);
  }

  const Product& product_;
  const Matrix& weight_;
  Band<Reader> band_;
  const TaskScratch& scratch_;
  Unit<Reader> unit_;
  bool one_pass_;
  size_t slice_bytes_;
  int lines_;
};

template <class Reader>
[[gnu::noinline]] void run_task(const Product& product, int task, Carver memory) {
  const Matrix& weight = *product.weight;
  const int parts = product.part_sums ? product.parts() : 1;
  const int depth = product.part_sums ? product.part : weight.depth;
  const int runs = ceil_div(weight.panels, product.task_panels);
  const int k = task % parts * depth, panel = task / parts % runs * product.task_panels;
  const TaskScratch scratch(memory, product.slice);
  BandTimesPanels<Reader>(product, task / parts / runs, scratch)
      .multiply(panel, lesser(weight.panels, panel + product.task_panels), k,
                lesser(weight.depth, k + depth));
}

}  // namespace ferrule::FERRULE_ISA
