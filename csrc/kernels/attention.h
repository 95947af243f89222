// Paged attention. Each block of kKeyBlock absolute positions gives its own (max, sum, output),
// and blocks fold left to right: so neither chunks nor threads change a bit.
#pragma once

#include "attention_tasks.h"
#include "cache.h"
#include "maths.h"

namespace ferrule::FERRULE_ISA {

struct AttentionScratch {
  Operand *queries, *weights;
  float *scores, *parts, *totals, *rotated;
  Bf16* copies;

  AttentionScratch(Carver& memory, const Shape& shape, const Cache& cache)
      : queries(memory.take<Operand>(kQueryTile * shape.key_width)),
        weights(memory.take<Operand>(kTileRows * kKeyBlock)),
        scores(memory.take<float>(kTileRows * kKeyBlock)),
        parts(memory.take<float>(kTileRows * shape.part)),
        totals(memory.take<float>(kQueryTile * shape.part)),
        rotated(memory.take<float>(shape.key_width)),
        copies(memory.take<Bf16>(kBlockPages * sheet_size(cache) + 2 * shape.value_width)) {}
};

// scores[r][p] = query r . key p, for p below `count`. Lanes past it hold anything.
template <int R, class T>
[[gnu::noinline]] void score_keys(const Operand* queries, size_t dim, const Block& view,
                                  Prefetcher& ahead, int count, float* scores) {
  constexpr int V = tile_vecs(R, 2 * kTileVecs);
  for (int p = 0; p < count; p += V * kLanes) {
    const T* keys[V];
    UNROLLED (v, V) {
      const int at = p + v * kLanes;
      keys[v] = view.sheet<T>(at) + key_index(at % kPage, 0);
    }
    Vec sums[R][V] = {};
    for (size_t d = 0; d < dim;) {
      ahead.step();
      const Operand* inputs = queries + d * R;
      for (const size_t end = lesser<size_t>(dim, d + kLanes); d < end; d += 2, inputs += 2) {
        Words w[V];
        UNROLLED (v, V) w[v] = load_pairs(keys[v] + d * kPage);
        accumulate(sums, inputs, kLanes, w);
      }
    }
    UNROLLED (r, R)
      UNROLLED (v, V) store(scores + r * kKeyBlock + p + v * kLanes, sums[r][v]);
  }
}

// parts[r] = the sum over p below `count` of weights[r][p] times value p.
template <int R, class T>
[[gnu::noinline]] void mix_values(const Operand* weights, const Cache& cache, const Block& view,
                                  Prefetcher& ahead, int count, float* parts, int stride) {
  constexpr int V = tile_vecs(R, 2 * kTileVecs);
  const size_t dim = cache.value_dim;
  for (size_t d = 0; d < dim; d += V * kLanes) {
    Vec sums[R][V] = {};
    const size_t first = value_index(cache, 0, d);
    const auto add_pair = [&](int p, const T* values, uint32_t keep) INLINE_LAMBDA {
      Words w[V];
      UNROLLED (v, V) w[v] = load_pairs(values + 2 * v * kLanes) & keep;
      accumulate(sums, weights + p, kKeyBlock, w);
    };
    int p = 0;
    for (; p + kPage <= count; p += kPage) {
      ahead.step();
      const T* values = view.sheet<T>(p) + first;
      for (int slot = 0; slot < kPage; slot += 2) add_pair(p + slot, values + slot * dim, ~0u);
    }
    // The slot after the last may hold another request's NaN: leave it out, do not multiply it.
    for (; p < count; p += 2)
      add_pair(p, view.sheet<T>(p) + first + p % kPage * dim, p + 1 < count ? ~0u : 0xFFFF);
    UNROLLED (r, R)
      UNROLLED (v, V) store(parts + r * stride + d + v * kLanes, sums[r][v]);
  }
}

// Hides the scores below `count` that are outside [begin, end).
INLINE void hide(float* scores, int begin, int end, int count) {
  const auto mask = [&](int p) INLINE_LAMBDA {
    const Ints at = lane_numbers() + p;
    store(scores + p, ((at >= begin) & (at < end)) ? load(scores + p) : splat(-kInfinity));
  };
  for (int p = 0; p < lesser(begin, count); p += kLanes) mask(p);
  for (int p = greater(end, 0) / kLanes * kLanes; p < count; p += kLanes) mask(p);
}

// Turns scores into weights, and leaves each row's max and sum at stats[r * stride].
template <int R>
[[gnu::noinline]] void soften(const float* scores, int count, Operand* weights, float* stats,
                              size_t stride, Prefetcher& ahead) {
  Vec peaks[R], sums[R] = {};
  UNROLLED (r, R) peaks[r] = splat(-3e38f);
  for (int p = 0; p < count; p += kLanes)
    UNROLLED (r, R) peaks[r] = max(load(scores + p + r * kKeyBlock), peaks[r]);
  UNROLLED (r, R) peaks[r] = splat(max_of(peaks[r]));
  for (int p = 0; p < count; p += kLanes) {
    if (p % (4 * kLanes) == 0) ahead.step();
    UNROLLED (r, R) {
      const Vec weight = rough_exp2(load(scores + p + r * kKeyBlock) - peaks[r]);
      sums[r] += weight;
      put(weights + p + r * kKeyBlock, weight);
    }
  }
  UNROLLED (r, R) stats[r * stride] = peaks[r][0], stats[r * stride + 1] = sum_of(sums[r]);
}

// How often score_keys, soften and mix_values step the prefetcher for `count` positions.
INLINE int prefetch_steps(const Cache& cache, int rows, int count) {
  const int span = tile_vecs(tile_height(rows), 2 * kTileVecs) * kLanes;
  return ceil_div(count, span) * ceil_div(cache.key_dim, kLanes) + ceil_div(count, 4 * kLanes) +
         ceil_div(cache.value_dim, span) * (count / kPage);
}

// A block that the query cannot see has a sum of zero. The total starts as one of those.
INLINE void fold(float* total, const float* part, int width) {
  if (part[width + 1] == 0) return;
  if (total[width + 1] == 0) {
    for (int d = 0; d <= width; d += kLanes) store(total + d, load(part + d));
    return;
  }
  const bool rises = part[width] > total[width];
  const float *high = rises ? part : total, *low = rises ? total : part;
  const Vec shrink = exp2(splat(low[width] - high[width]));
  for (int d = 0; d < width; d += kLanes)
    store(total + d, fma(load(low + d), shrink, load(high + d)));
  total[width + 1] = low[width + 1] * shrink[0] + high[width + 1];
  total[width] = high[width];
}

class Attender {
 public:
  Attender(const Attention& op, const Context& context, int thread, const Task& task, int kv_head)
      : op_(op),
        context_(context),
        task_(task),
        kv_head_(kv_head),
        sequence_(context.batch.sequences[task.sequence]),
        shape_(op, op.cache),
        memory_(context, thread),
        scratch_(memory_, shape_, op.cache) {
    int row = sequence_.first_row + task.first / shape_.group, member = task.first % shape_.group;
    for (int query = 0; query < task.count; ++query) {
      rows_[query] = row;
      heads_[query] = kv_head * shape_.group + member;
      if (++member == shape_.group) member = 0, ++row;
    }
  }

  // Scores are in units of ln 2. A tile's queries lie as [vector][row][kLanes].
  void load_queries() const {
    const int dim = op_.cache.key_dim;
    for (int query = 0; query < task_.count; ++query)
      prefetch_all(op_.q[row(query)] + head(query) * dim, dim * sizeof(float));
    if (task_.stores) prefetch_rows(op_, {sequence_.first_row, sequence_.rows}, kv_head_);
    for (int first = 0; first < task_.count; first += kTileRows) {
      const int rows = lesser(kTileRows, task_.count - first), height = tile_height(rows);
      Operand* tile = scratch_.queries + first * shape_.key_width;
      for (int r = 0; r < height; ++r) {
        const int query = first + lesser(r, rows - 1);
        float* q = scratch_.rotated;
        rotate(op_, row(query), op_.q[row(query)] + head(query) * dim, q);
        const float scale = op_.scale * kLog2E * tuning(position(query));
        for (int d = 0; d < dim; d += kLanes)
          put(tile + d * height + r * kLanes, load_some(q + d, dim - d) * scale);
      }
    }
  }

  void store_own_rows() const {
    store_rows(op_, context_.batch, {sequence_.first_row, sequence_.rows}, kv_head_,
               scratch_.rotated);
  }

  // Calls take(query, part) for each query, while the pages of `next` are fetched.
  template <class Take>
  void attend(int block, const Block& next, const Take& take) const {
    const Cache& cache = op_.cache;
    const VisiblePages visible(cache, sequence_, task_.begin, task_.end);
    Block view(cache, visible, kv_head_, block);
    const int base = block * kKeyBlock, seen = lesser(kKeyBlock, task_.end - base);
    // One tile widens fp8 in registers. More tiles share a copy in bf16, and a branch needs one.
    const bool branches =
        row(0) - sequence_.first_row >= sequence_.chain && base + kKeyBlock > sequence_.root;
    const bool reads_fp8 = cache.fp8 && !cache.latent && !branches && task_.count <= kTileRows;
    const bool expands = (cache.fp8 || cache.latent) && !reads_fp8;
    const int steps =
        ceil_div(task_.count, kTileRows) *
            prefetch_steps(cache, lesser(kTileRows, task_.count), seen) +
        (expands ? view.end * ceil_div<int>(Stored(cache, 0, 0).bytes(), kPaceBytes) : 0);
    Prefetcher ahead(cache, next, steps);
    if (expands)
      view.expand(cache, visible, kv_head_, block, scratch_.copies,
                  [&]() INLINE_LAMBDA { ahead.step(); });
    gather_path(cache, context_.batch, kv_head_, row(0), block, view, scratch_.copies);
    for (int first = 0; first < task_.count; first += kTileRows) {
      const int rows = lesser(kTileRows, task_.count - first);
      const int count = greater(0, lesser(kKeyBlock, newest(first + rows - 1) + 1 - base));
      with_height(rows, [&]<int R>() {
        const auto& [queries, weights, scores, parts, totals, rotated, copies] = scratch_;
        const auto score = reads_fp8 ? score_keys<R, Fp8> : score_keys<R, Bf16>;
        const auto mix = reads_fp8 ? mix_values<R, Fp8> : mix_values<R, Bf16>;
        score(queries + first * shape_.key_width, cache.key_dim, view, ahead, count, scores);
        for (int r = 0; r < R; ++r) {
          const int query = first + lesser(r, rows - 1);
          const int own = position(query), end = newest(query) + 1 - base;
          const int skipped = op_.skips_first && !base && own > 0;
          const int begin = greater(skipped, op_.oldest(own) - base);
          hide(scores + r * kKeyBlock, begin, end, count);
        }
        soften<R>(scores, count, weights, parts + shape_.value_width, shape_.part, ahead);
        mix(weights, cache, view, ahead, count, parts, shape_.part);
      });
      for (int r = 0; r < rows; ++r) take(first + r, scratch_.parts + r * shape_.part);
    }
  }

  // A sink is a block with one score and a value of zeros, which folds first. This also fetches the
  // lines that `finish` writes.
  void clear() const {
    const int dim = op_.cache.value_dim;
    for (int query = 0; query < task_.count; ++query) {
      float* stats = total(query) + shape_.value_width;
      stats[1] = op_.sinks ? 1 : 0;
      if (op_.sinks) {
        __builtin_memset(total(query), 0, shape_.value_width * sizeof(float));
        stats[0] = op_.sinks[head(query)] * kLog2E;
      }
      if (!task_.parts) prefetch_all(op_.out[row(query)] + head(query) * dim, dim * sizeof(float));
    }
  }
  void add(int query, const float* part) const { fold(total(query), part, shape_.value_width); }
  void finish() const {
    const int dim = op_.cache.value_dim;
    for (int query = 0; query < task_.count; ++query) {
      float* out = op_.out[row(query)] + head(query) * dim;
      const float scale = 1 / total(query)[shape_.value_width + 1];
      for (int d = 0; d < dim; d += kLanes)
        store_some(out + d, dim - d, load(total(query) + d) * scale);
    }
  }

 private:
  int row(int query) const { return rows_[query]; }
  int head(int query) const { return heads_[query]; }
  int position(int query) const { return context_.batch.positions[row(query)]; }
  int newest(int query) const { return op_.newest(context_.batch, row(query)); }
  float tuning(int position) const {
    if (op_.tuning_scale == 0) return 1;
    return 1 + op_.tuning_scale * log(splat(1.0f + (position + 1) / op_.tuning_period))[0];
  }
  float* total(int query) const { return scratch_.totals + query * shape_.part; }

  const Attention& op_;
  const Context& context_;
  const Task& task_;
  const int kv_head_;
  const Sequence& sequence_;
  const Shape shape_;
  Carver memory_;
  const AttentionScratch scratch_;
  int rows_[kQueryTile], heads_[kQueryTile];
};

inline void attention(const Attention& op, const Context& context) {
  const Cache& cache = op.cache;
  const Shape shape(op, cache);
  Carver memory(context.shared);
  TaskList list(memory, op, context.batch.rows);
  const int threads = context.pool->threads();
  list.fill(op, context.batch, threads);

  context.pool->run(list.store_count * cache.heads, [&](int index, int thread) {
    Carver own(context, thread);
    store_rows(op, context.batch, list.stores[index / cache.heads], index % cache.heads,
               AttentionScratch(own, shape, cache).rotated);
  });

  const auto view = [&](const TaskList::Place& place, int block) {
    const auto& [head, piece] = place;
    const Task& task = list.tasks[piece.task];
    const Sequence& sequence = context.batch.sequences[task.sequence];
    return Block(cache, {cache, sequence, task.begin, task.end}, head, piece.first_block + block);
  };
  const int count = cache.heads * list.piece_count;
  context.pool->run(count, [&](int index, int thread) {
    const TaskList::Place place = list.at(index);
    const int head = place.head;
    const Piece& piece = place.piece;
    const TaskList::Place after = list.at(lesser(index + 1, count - 1));
    const Task& task = list.tasks[piece.task];
    const Attender attender(op, context, thread, task, head);
    const auto part_of = [&](int block, int query) {
      const size_t at = (head * task.blocks + block - task.first_block) * task.count + query;
      return task.parts + at * shape.part;
    };
    // With a task or two for each thread, most have no task before them to fetch their block.
    if (count <= 2 * threads) Prefetcher(cache, view(place, 0), 1).step();
    attender.load_queries();
    attender.clear();
    for (int i = 0; i < piece.blocks; ++i) {
      const int block = piece.first_block + i;
      if (task.stores && block == task.first_block + task.blocks - 1) attender.store_own_rows();
      const Block next = i + 1 < piece.blocks ? view(place, i + 1) : view(after, 0);
      attender.attend(block, next, [&](int query, const float* part) {
        if (!task.parts) return attender.add(query, part);
        __builtin_memcpy(part_of(block, query), part, shape.part * sizeof(float));
      });
    }
    if (task.parts) {
      // The thread that ends a head's last piece folds them all, so none waits at a barrier.
      if (__atomic_sub_fetch(task.unfinished + head, 1, __ATOMIC_ACQ_REL)) return;
      for (int block = task.first_block; block < task.first_block + task.blocks; ++block)
        for (int query = 0; query < task.count; ++query) attender.add(query, part_of(block, query));
    }
    attender.finish();
  });
}

inline Needs attention_needs(const Attention& op, const Context&, const Limits& limits) {
  Carver shared, own;
  TaskList(shared, op, limits.max_batch_tokens);
  AttentionScratch(own, Shape(op, op.cache), op.cache);
  return {shared.bytes(), own.bytes()};
}

}  // namespace ferrule::FERRULE_ISA
