// Cuts matrix products into tasks, several products at a time, and runs them on the threads.
#pragma once

#include "product.h"

namespace ferrule::FERRULE_ISA {

// Inputs are cut only at multiples of this: whole spans, and whole groups.
template <class Reader>
int input_unit(const Matrix& weight) {
  const bool has_groups = kIsScaled<Reader> && weight.group < weight.depth;
  return has_groups ? weight.group * (kSpan / period_of(weight)) : kSpan;
}

// The cuts that fix the order of the sums.
template <class Reader>
void cut_inputs(Product& product) {
  const Matrix& weight = *product.weight;
  int slice = Unit<Reader>::kSlice;
  // Short slices cost time, so a narrow product makes do with about half of the parts it wants.
  while (product.has_parts && slice > 256 && weight.panels * ceil_div(weight.depth, slice) < 120)
    slice /= 2;
  product.slice = lesser(round_up(slice, input_unit<Reader>(weight)), weight.depth);
  const int slices = ceil_div(weight.depth, product.slice);
  const int parts = product.has_parts ? ceil_div(kWantedParts, weight.panels) : 1;
  product.part = greater(slices / parts, 1) * product.slice;
}

// The cuts that give each thread work. `panels` counts those of all the products in the job.
template <class Reader>
void cut_rows(Product& product, int panels, int threads) {
  constexpr int kRows = Unit<Reader>::kRows;
  const int wanted = lesser(ceil_div(4 * threads, panels), product.rows / kLeastBand);
  const size_t row_bytes = product.slice / kSpan * sizeof(typename Reader::Span);
  const int fit = static_cast<int>(greater<size_t>(kBlockBytes / row_bytes / kRows, 1)) * kRows;
  const int bands = greater(ceil_div(product.rows, lesser(fit, kMostBand)), wanted);
  product.band = round_up(ceil_div(product.rows, bands), kRows);
  const size_t slice_bytes = lesser(product.band, tile_height(product.rows)) * row_bytes;
  const int slices = ceil_div(product.weight->depth, product.slice);
  const int blocks = ceil_div(slices, greater<size_t>(kBlockBytes / slice_bytes, 1));
  product.block = ceil_div(slices, blocks) * product.slice;
  // A task brings each block into the cache anew, or gathers it. More panels share that cost.
  const int share = panels * product.bands() / threads;
  const int most = blocks > 1        ? lesser(share / 8, kMostBlockedPanels)
                   : product.gathers ? share / 16
                                     : 1;
  product.task_panels = greater(most, 1);
}

// Lets a task's panels take turns, if the product is one pass and has panels enough.
template <class Reader>
void cut_turns(Product& product, int panels, int threads) {
  const Matrix& weight = *product.weight;
  if (product.rows > kMostTurnRows || Unit<Reader>::passes(product.rows) > 1) return;
  const int streams = lesser(panels / threads / 4, kMostStreams);
  // A row's only group is summed before it is scaled, and so cannot be resumed.
  if (streams < 2 || weight.group >= weight.depth) return;
  product.turn = input_unit<Reader>(weight);
  product.task_panels = streams;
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

// Makes each part a task of its own, if `room` holds their sums.
inline void split_parts(Product& product, Carver& scratch, size_t& room) {
  const size_t panels = product.weight->panels, counters = panels * product.bands();
  const size_t rows = panels * product.parts() * tile_height(product.rows);
  const size_t bytes = rows * sizeof(float[kPanel]) + round_up(counters * sizeof(int), 64);
  if (product.parts() == 1 || bytes > room) return;
  room -= bytes;
  product.task_panels = 1;
  product.part_sums = scratch.take<float[kPanel]>(rows);
  product.parts_done = scratch.take<int>(counters);
  __builtin_memset(product.parts_done, 0, counters * sizeof(int));
}

// Calls body(task) for each task: on this thread if there are too few values to be worth a
// barrier.
template <class Body>
void run_packing(const Context& context, int tasks, size_t values, const Body& body) {
  const int together = values <= 8192 ? greater(tasks, 1) : 1;
  context.pool->run(tasks / together, [&](int first, int) {
    for (int task = first; task < first + together; ++task) body(task);
  });
}

// Whether the inputs that are packed for one weight serve the other.
INLINE bool packs_alike(const Matrix& a, const Matrix& b) {
  return a.format == b.format && period_of(a) == period_of(b) && a.rotated == b.rotated &&
         a.power_scales == b.power_scales && a.has_bytes == b.has_bytes && a.order == b.order;
}

// Packs each row of x once, for products that gather their rows from there.
inline std::byte* pack_rows(Rows x, int rows, const Matrix& weight, Carver& scratch,
                            const Context& context) {
  std::byte* packed = nullptr;
  with_reader(weight, [&]<class Reader>() {
    const size_t spans = weight.depth / kSpan;
    auto* const to = scratch.take<typename Reader::Span>(rows * spans);
    run_packing(context, rows, rows * spans * kSpan,
                [&](int row) { pack_row(x[row], weight, 0, weight.depth, to + row * spans, 1); });
    packed = reinterpret_cast<std::byte*>(to);
  });
  return packed;
}

// Products with `gathers` come with their inputs packed.
inline void multiply(Product* products, int count, Carver scratch, const Context& context) {
  const int threads = context.pool->threads();
  int panels = 0, rows = 0, packs = 0, tasks = 0;
  size_t values = 0;
  for (Product* p = products; p < products + count; ++p)
    panels += p->weight->panels, rows += p->rows;
  if (!rows) return;
  size_t room = part_bytes(rows);
  for (Product* p = products; p < products + count; ++p) {
    const Matrix& weight = *p->weight;
    p->first_pack = packs;
    p->first_task = tasks;
    with_reader(weight, [&]<class Reader>() {
      constexpr int kRows = Unit<Reader>::kRows;
      cut_inputs<Reader>(*p);
      cut_rows<Reader>(*p, panels, threads);
      if constexpr (kTakesTurns<Reader>) cut_turns<Reader>(*p, panels, threads);
      if (p->gathers) return;
      p->packed = reinterpret_cast<std::byte*>(
          scratch.take<typename Reader::Span>((p->rows + size_t{1}) * (weight.depth / kSpan)));
      packs += ceil_div(p->rows, kRows) * ceil_div(weight.depth, pack_depth(*p, kRows));
      values += static_cast<size_t>(p->rows) * weight.depth;
    });
    if (threads > 1 && panels * p->bands() < 4 * threads) split_parts(*p, scratch, room);
    tasks += p->bands() * p->band_tasks();
  }
  run_packing(context, packs, values, [&](int task) {
    const Product& p = product_at(products, count, &Product::first_pack, task);
    with_reader(*p.weight, [&]<class Reader>() { pack_tile<Reader>(p, task - p.first_pack); });
  });
  context.pool->run_by_node(tasks, products->band_tasks(), [&](int task, int thread) {
    const Product& p = product_at(products, count, &Product::first_task, task);
    with_reader(*p.weight, [&]<class Reader>() {
      run_task<Reader>(p, task - p.first_task, Carver(context, thread));
    });
  });
}

}  // namespace ferrule::FERRULE_ISA
