// The indexer of sparse attention: scores every earlier position for each row, and picks the best.
// A score depends on its own query and key alone, so neither chunks nor threads change a choice.
#pragma once

#include "attention.h"
#include "entries.h"

namespace ferrule::FERRULE_ISA {

// Positions in one task. Their keys stay in the core's cache for the next rows' tasks.
constexpr int kIndexerStretch = 8 * kKeyBlock;

struct IndexerScratch {
  Operand* queries;
  float *scores, *sums, *rotated;
  Bf16 *copies, *entries;

  IndexerScratch(Carver& memory, const Attention& op)
      : queries(memory.take<Operand>(round_up(op.heads, kTileRows) *
                                     round_up(op.cache.key_dim, kLanes))),
        scores(memory.take<float>(kTileRows * kKeyBlock)),
        sums(memory.take<float>(kKeyBlock)),
        rotated(memory.take<float>(round_up(op.cache.key_dim, kLanes))),
        copies(memory.take<Bf16>(kBlockPages * sheet_size(op.cache))),
        entries(memory.take<Bf16>(kPage * op.cache.key_dim)) {}
};

// Rotates and scales `count` of a row's heads into tiles, each as [vector][head][kLanes].
inline void load_heads(const Attention& op, int row, int first_head, int count, float scale,
                       float* rotated, Operand* tiles) {
  const int dim = op.cache.key_dim;
  for (int first = 0; first < count; first += kTileRows) {
    const int rows = lesser(kTileRows, count - first), height = tile_height(rows);
    Operand* tile = tiles + first * round_up(dim, kLanes);
    for (int r = 0; r < height; ++r) {
      rotate(op, row, op.q[row] + (first_head + first + lesser(r, rows - 1)) * dim, rotated);
      for (int d = 0; d < dim; d += kLanes)
        put(tile + d * height + r * kLanes, load_some(rotated + d, dim - d) * scale);
    }
  }
}

// to[i] = the best score of block i, among `count` positions. A NaN stays.
INLINE void pool_scores(const float* scores, int count, int block, float* to) {
  if (block == 1) return void(__builtin_memcpy(to, scores, count * sizeof(float)));
  for (int first = 0; first < count; first += block) {
    const int size = lesser(block, count - first);
    Vec best = splat(-kInfinity), zeros{};
    for (int p = 0; p < size; p += kLanes) {
      best = max(load_some(scores + first + p, size - p, -kInfinity), best);
      zeros += load_some(scores + first + p, size - p) * 0;
    }
    to[first / block] = max_of(best) + sum_of(zeros);
  }
}

template <class T>
void gather_entries(const Indexer& op, const Batch& batch, int row, int first, int count,
                    const IndexerScratch& scratch) {
  gather_sheets<T>(op.scoring.cache, count, scratch.copies, [&](int i) INLINE_LAMBDA {
    return read_entry<T>(op.entries, batch, row, first + i, scratch.entries, i);
  });
}

// Scores the positions from `begin` on, up to a stretch of them. `scores` is [choice][block].
inline void score_stretch(const Indexer& indexer, const Batch& batch, int row, int begin,
                          const IndexerScratch& scratch, Rows scores) {
  const Attention& op = indexer.scoring;
  const Cache& cache = op.cache;
  const Sequence& sequence = batch.sequences[batch.owners[row]];
  const int end = lesser(indexer.last(batch.positions[row]) + 1, begin + kIndexerStretch);
  const VisiblePages visible(cache, sequence, 0, end);
  load_heads(op, row, 0, op.heads, 1, scratch.rotated, scratch.queries);
  for (int base = begin; base < end; base += kKeyBlock) {
    const int block = base / kKeyBlock, count = lesser(kKeyBlock, end - base);
    const bool paged = !indexer.entries.ratio;
    const Block gathered(cache, scratch.copies);
    Block view = paged ? Block(cache, visible, 0, block) : gathered;
    const int following = lesser(block + 1, (end - 1) / kKeyBlock);
    const Block next = paged ? Block(cache, visible, 0, following) : gathered;
    Prefetcher ahead(cache, next, ceil_div(op.heads, kTileRows) * ceil_div(cache.key_dim, kLanes));
    if (paged) {
      if (cache.fp8) view.expand(cache, visible, 0, block, scratch.copies, [] {});
      gather_path(cache, batch, 0, row, block, view, scratch.copies);
    } else {
      (cache.fp8 ? gather_entries<Fp8> : gather_entries<Bf16>)(indexer, batch, row, base, count,
                                                               scratch);
    }
    __builtin_memset(scratch.sums, 0, kKeyBlock * sizeof(float));
    for (int first = 0; first < op.heads; first += kTileRows) {
      const int heads = lesser(kTileRows, op.heads - first);
      const Operand* queries = scratch.queries + first * round_up(cache.key_dim, kLanes);
      with_height(heads, [&]<int R>() {
        score_keys<R, Bf16>(queries, cache.key_dim, view, ahead, count, scratch.scores);
      });
      for (int r = 0; r < heads; ++r) {
        const float* own = scratch.scores + r * kKeyBlock;
        if (!indexer.weights.data) {
          pool_scores(own, count, indexer.block, scores[first + r] + base / indexer.block);
          continue;
        }
        const Vec weight = splat(indexer.weights[row][first + r]);
        for (int p = 0; p < count; p += kLanes)
          store(scratch.sums + p, fma(max(Vec{}, load(own + p)), weight, load(scratch.sums + p)));
      }
    }
    if (indexer.weights.data)
      pool_scores(scratch.sums, count, indexer.block, scores[0] + base / indexer.block);
  }
}

// Turns `count` scores, in place, into integers of the same order, and pads them to whole vectors
// with the lowest. False if a score is not finite.
inline bool rank_scores(float* scores, int count) {
  Vec zeros{};
  for (int i = 0; i < count; i += kLanes) {
    const Ints live = lane_numbers() < count - i;
    const Vec score = live ? load(scores + i) + 0 : Vec{};  // the sum turns -0 into 0
    const Ints bits = bits_as<Ints>(score);
    zeros += score * 0;
    store(scores + i, live ? bits ^ (bits >> 31 & INT32_MAX) : INT32_MIN + Ints{});
  }
  return sum_of(zeros) == 0;
}

INLINE int count_above(const float* ranks, int count, int32_t bound) {
  Ints found{};
  for (int i = 0; i < count; i += kLanes) found -= load<Ints>(ranks + i) > bound;
  return sum_of(found);
}

// Writes first + i for the best `wanted` of more ranks than that, in rising order of i.
inline void choose_best(const float* ranks, int count, int wanted, int first, float* out) {
  // Bisects for the lowest bound that at most `wanted` exceed. Those equal to it fill the rest.
  int64_t low = INT32_MIN, bound = INT32_MAX;
  int above = 0;
  while (low < bound && above < wanted) {
    const int32_t middle = static_cast<int32_t>((low + bound) >> 1);
    if (const int found = count_above(ranks, count, middle); found <= wanted)
      bound = middle, above = found;
    else
      low = int64_t{middle} + 1;
  }
  for (int i = 0, ties = wanted - above; i < count; ++i) {
    const int32_t rank = load<int32_t>(ranks + i);
    if (rank > bound || (rank == bound && ties-- > 0)) *out++ = static_cast<float>(first + i);
  }
}

// The blocks [first, end) that a row may choose. It gets those from `local` on unscored.
struct Candidates {
  int first, local, end;

  Candidates(const Indexer& op, int position)
      : first(op.scoring.skips_first && position > 0),
        local(greater(first, position / op.block + 1 - op.local_blocks)),
        end(position / op.block + 1) {}

  bool exceed(int top_k) const { return end - first > top_k; }
};

inline void indexer(const Indexer& op, const Context& context) {
  const Batch& batch = context.batch;
  const auto scratch = [&](int thread) {
    Carver memory(context, thread);
    return IndexerScratch(memory, op.scoring);
  };
  // Rows of one page share its cache lines, so the first of them stores them all.
  for_rows(context, op.entries.ratio ? 0 : batch.rows, [&](int row, int thread) {
    const Sequence& sequence = batch.sequences[batch.owners[row]];
    const int slot = sequence.index(row) % kPage, end = sequence.first_row + sequence.rows;
    if (row == sequence.first_row || slot == 0)
      store_rows(op.scoring, batch, {row, lesser(kPage - slot, end - row)}, 0,
                 scratch(thread).rotated);
  });

  const int choices = op.choices(), top_k = op.out.width / choices;
  int longest = 1;
  for (int row = 0; row < batch.rows; ++row)
    longest = greater(longest, op.last(batch.positions[row]) + 1);
  const size_t stride = op.scores_for(longest);
  const int most_rows =
      static_cast<int>(lesser<size_t>(batch.rows, op.most_scores / (choices * stride)));
  // As many rows at a time as the scratch has scores for.
  for (int first_row = 0; first_row < batch.rows; first_row += most_rows) {
    const int rows = lesser(most_rows, batch.rows - first_row);
    const auto scores_of = [&](int at) {
      return Rows{reinterpret_cast<float*>(context.shared) + at * choices * stride, stride, 0};
    };
    const int stretches =
        ceil_div(longest, op.block) > top_k ? ceil_div(longest, kIndexerStretch) : 0;
    context.pool->run(rows * stretches, [&](int task, int thread) {
      const int at = task % rows, begin = task / rows * kIndexerStretch;
      const int position = op.last(batch.positions[first_row + at]);
      if (begin <= position && Candidates(op, position).exceed(top_k))
        score_stretch(op, batch, first_row + at, begin, scratch(thread), scores_of(at));
    });
    for_rows(context, rows * choices, [&](int task) {
      const int row = first_row + task / choices, choice = task % choices;
      Candidates blocks(op, op.last(batch.positions[row]));
      float *out = op.out[row] + choice * top_k, *const end = out + top_k;
      int unscored = blocks.first;
      if (blocks.exceed(top_k)) {
        float* scores = scores_of(task / choices)[choice] + blocks.first;
        const int count = blocks.local - blocks.first, wanted = top_k - (blocks.end - blocks.local);
        if (!rank_scores(scores, count)) __atomic_store_n(batch.faults + row, 1, __ATOMIC_RELAXED);
        choose_best(scores, count, wanted, blocks.first, out);
        out += wanted, unscored = blocks.local;
      }
      while (out != end) *out++ = unscored < blocks.end ? static_cast<float>(unscored++) : -1;
    });
  }
}

inline Needs indexer_needs(const Indexer& op, const Context&, const Limits&) {
  Carver own;
  IndexerScratch(own, op.scoring);
  return {op.most_scores * sizeof(float), own.bytes()};
}

}  // namespace ferrule::FERRULE_ISA
