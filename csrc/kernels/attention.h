// Paged attention. Each block of kKeyBlock absolute positions gives its own (max, sum, output),
// and blocks fold left to right: so neither chunks nor threads change a bit.
#pragma once

#include "cache.h"
#include "maths.h"

namespace ferrule::FERRULE_ISA {

// Queries that share a KV head. Query i of a sequence is head i % group of its row i / group.
struct Task {
  int sequence, head;
  int first, count;  // queries
  int begin, end;    // the positions that any of them sees
  int first_block, blocks;
  float* parts;  // if its blocks go to different threads, each one's results; else null
};

// A query's running result is its output, then its max and its sum.
struct Shape {
  int group, key_width, value_width, part;

  Shape(const Attention& op, const Cache& cache)
      : group(op.heads / cache.heads),
        key_width(round_up(cache.key_dim, kLanes)),
        value_width(round_up(cache.value_dim, 2 * kTileVecs * kLanes)),
        part(value_width + kLanes) {}
};

struct AttentionScratch {
  Operand *queries, *weights;
  float *scores, *parts, *totals;
  Bf16* copies;

  AttentionScratch(Carver& memory, const Shape& shape, const Cache& cache)
      : queries(memory.take<Operand>(kQueryTile * shape.key_width)),
        weights(memory.take<Operand>(kTileRows * kKeyBlock)),
        scores(memory.take<float>(kTileRows * kKeyBlock)),
        parts(memory.take<float>(kTileRows * shape.part)),
        totals(memory.take<float>(kQueryTile * shape.part)),
        copies(memory.take<Bf16>(kBlockPages * sheet_size(cache) + 2 * shape.value_width)) {}
};

// scores[r][p] = query r . key p, for p below `count`. Lanes past it hold anything.
template <int R>
[[gnu::noinline]] void score_keys(const Operand* queries, size_t dim, const Block& view,
                                  const Block& next, int count, float* scores) {
  constexpr int V = tile_vecs(R, 2 * kTileVecs);
  for (int p = 0; p < count; p += V * kLanes) {
    const Bf16 *keys[V], *ahead[V];
    UNROLLED (v, V) {
      const int at = p + v * kLanes;
      keys[v] = view.pages[at / kPage] + key_index(at % kPage, 0);
      ahead[v] = next.pages[at / kPage] + key_index(at % kPage, 0);
    }
    Vec sums[R][V] = {};
    for (size_t d = 0; d < dim;) {
      const Operand* inputs = queries + d * R;
      for (const size_t end = lesser<size_t>(dim, d + kLanes); d < end; d += 2, inputs += 2) {
        Words w[V];
        UNROLLED (v, V) {
          w[v] = load<Words>(keys[v] + d * kPage);
          if (v * kLanes % kPage == 0) prefetch(ahead[v] + d * kPage);
        }
        accumulate(sums, inputs, kLanes, w);
      }
    }
    UNROLLED (r, R)
      UNROLLED (v, V) store(scores + r * kKeyBlock + p + v * kLanes, sums[r][v]);
  }
}

// parts[r] = the sum over p below `count` of weights[r][p] times value p.
template <int R>
[[gnu::noinline]] void mix_values(const Operand* weights, const Cache& cache, const Block& view,
                                  const Block& next, int count, float* parts, int stride) {
  constexpr int V = tile_vecs(R, 2 * kTileVecs);
  const size_t dim = cache.value_dim;
  for (size_t d = 0; d < dim; d += V * kLanes) {
    Vec sums[R][V] = {};
    const size_t first = value_index(cache, 0, d);
    const auto add_pair = [&](int p, const Bf16* values, const Bf16* ahead, uint32_t keep)
                              INLINE_LAMBDA {
                                Words w[V];
                                UNROLLED (v, V) {
                                  w[v] = load<Words>(values + 2 * v * kLanes) & keep;
                                  if (v * kLanes % 16 == 0) prefetch(ahead + 2 * v * kLanes);
                                }
                                accumulate(sums, weights + p, kKeyBlock, w);
                              };
    int p = 0;
    for (; p + kPage <= count; p += kPage) {
      const Bf16 *values = view.pages[p / kPage] + first, *ahead = next.pages[p / kPage] + first;
      for (int slot = 0; slot < kPage; slot += 2)
        add_pair(p + slot, values + slot * dim, ahead + slot * dim, ~0u);
    }
    for (; p < count; p += 2) {
      const size_t at = first + p % kPage * dim;
      // The slot after the last may hold another request's NaN: leave it out, do not multiply it.
      add_pair(p, view.pages[p / kPage] + at, next.pages[p / kPage] + at,
               p + 1 < count ? ~0u : 0xFFFF);
    }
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
                              size_t stride) {
  Vec peaks[R], sums[R] = {};
  UNROLLED (r, R) peaks[r] = splat(-3e38f);
  for (int p = 0; p < count; p += kLanes)
    UNROLLED (r, R) peaks[r] = max(load(scores + p + r * kKeyBlock), peaks[r]);
  UNROLLED (r, R) peaks[r] = splat(max_of(peaks[r]));
  for (int p = 0; p < count; p += kLanes) {
    UNROLLED (r, R) {
      const Vec weight = rough_exp2(load(scores + p + r * kKeyBlock) - peaks[r]);
      sums[r] += weight;
      put(weights + p + r * kKeyBlock, weight);
    }
  }
  UNROLLED (r, R) stats[r * stride] = peaks[r][0], stats[r * stride + 1] = sum_of(sums[r]);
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
  Attender(const Attention& op, const Context& context, int thread, const Task& task)
      : op_(op),
        context_(context),
        task_(task),
        sequence_(context.batch.sequences[task.sequence]),
        shape_(op, op.cache),
        memory_(context, thread),
        scratch_(memory_, shape_, op.cache) {
    int row = sequence_.first_row + task.first / shape_.group, member = task.first % shape_.group;
    for (int query = 0; query < task.count; ++query) {
      rows_[query] = row;
      heads_[query] = task.head * shape_.group + member;
      if (++member == shape_.group) member = 0, ++row;
    }
  }

  // Scores are in units of ln 2. A tile's queries lie as [vector][row][kLanes].
  void load_queries() const {
    const int dim = op_.cache.key_dim;
    for (int first = 0; first < task_.count; first += kTileRows) {
      const int rows = lesser(kTileRows, task_.count - first), height = tile_height(rows);
      Operand* tile = scratch_.queries + first * shape_.key_width;
      for (int r = 0; r < height; ++r) {
        const int query = first + lesser(r, rows - 1);
        const float* q = op_.q[row(query)] + head(query) * dim;
        for (int d = 0; d < dim; d += kLanes)
          put(tile + d * height + r * kLanes, load_some(q + d, dim - d) * (op_.scale * kLog2E));
      }
    }
  }

  // Calls take(query, part) for each query, while the pages of `next` are fetched.
  template <class Take>
  void attend(int block, Block next, const Take& take) const {
    const Cache& cache = op_.cache;
    const VisiblePages visible(cache, sequence_, task_.begin, task_.end);
    Block view(cache, visible, task_.head, block);
    if (cache.fp8 || cache.latent) {
      view.expand(cache, visible, task_.head, block, next, scratch_.copies);
      next = view;
    }
    gather_path(cache, context_.batch, task_.head, row(0), block, view, scratch_.copies);
    const int base = block * kKeyBlock;
    for (int first = 0; first < task_.count; first += kTileRows) {
      const int rows = lesser(kTileRows, task_.count - first);
      const int count = greater(0, lesser(kKeyBlock, position(first + rows - 1) + 1 - base));
      with_height(rows, [&]<int R>() {
        const auto& [queries, weights, scores, parts, totals, copies] = scratch_;
        score_keys<R>(queries + first * shape_.key_width, cache.key_dim, view, next, count, scores);
        for (int r = 0; r < R; ++r) {
          const int end = position(first + lesser(r, rows - 1)) + 1 - base;
          const int skipped = op_.skips_first && !base && end > 1;
          const int begin = greater(skipped, op_.window ? end - op_.window : 0);
          hide(scores + r * kKeyBlock, begin, end, count);
        }
        soften<R>(scores, count, weights, parts + shape_.value_width, shape_.part);
        mix_values<R>(weights, cache, view, next, count, parts, shape_.part);
      });
      for (int r = 0; r < rows; ++r) take(first + r, scratch_.parts + r * shape_.part);
    }
  }

  void clear() const {
    for (int query = 0; query < task_.count; ++query) total(query)[shape_.value_width + 1] = 0;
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
  float* total(int query) const { return scratch_.totals + query * shape_.part; }

  const Attention& op_;
  const Context& context_;
  const Task& task_;
  const Sequence& sequence_;
  const Shape shape_;
  Carver memory_;
  const AttentionScratch scratch_;
  int rows_[kQueryTile], heads_[kQueryTile];
};

// Results of split tasks that can wait to be folded. A task that finds no room stays whole.
constexpr size_t kSplitParts = 16384;

inline size_t most_tasks(const Attention& op, const Cache& cache, size_t rows) {
  return rows * cache.heads * ceil_div(op.heads / cache.heads, kQueryTile);
}

// Head by head, so that sequences with a common prefix find it in the core's cache.
inline int list_tasks(const Attention& op, const Context& context, Task* tasks) {
  const Batch& batch = context.batch;
  const int group = op.heads / op.cache.heads;
  int count = 0;
  for (int head = 0; head < op.cache.heads; ++head) {
    for (int s = 0; s < batch.sequence_count; ++s) {
      const Sequence& sequence = batch.sequences[s];
      const int32_t* positions = batch.positions + sequence.first_row;
      for (int first = 0; first < sequence.rows * group;) {
        const int rows = greater(sequence.chain, first / group + 1);  // a branch goes alone
        const int last = lesser(first + kQueryTile, rows * group) - 1;
        const int begin = op.window ? greater(0, positions[first / group] + 1 - op.window) : 0;
        const int end = positions[last / group] + 1, block = begin / kKeyBlock;
        tasks[count++] = {s,      head, first, last + 1 - first,
                          begin,  end,  block, ceil_div(end, kKeyBlock) - block,
                          nullptr};
        first = last + 1;
      }
    }
  }
  return count;
}

struct Piece {
  int task, first_block, blocks;
};

inline void attention(const Attention& op, const Context& context) {
  const Cache& cache = op.cache;
  const Shape shape(op, cache);
  for_rows(context, context.batch.rows, [&](int row) { rotate_and_store(op, context, row); });

  Carver memory(context.shared);
  const size_t most = most_tasks(op, cache, context.batch.rows);
  Task* tasks = memory.take<Task>(most);
  Piece* pieces = memory.take<Piece>(most + kSplitParts);
  float* parts = memory.take<float>(kSplitParts * shape.part);
  const int task_count = list_tasks(op, context, tasks);

  // With few tasks, threads would wait for the longest: each block becomes a piece of its own.
  const int threads = context.pool->threads();
  const bool few = threads > 1 && task_count < 8 * threads;
  int piece_count = 0;
  size_t used = 0;
  for (int t = 0; t < task_count; ++t) {
    Task& task = tasks[t];
    const size_t size = static_cast<size_t>(task.blocks) * task.count;
    if (few && task.blocks > 1 && used + size <= kSplitParts) {
      task.parts = parts + used * shape.part;
      used += size;
      for (int i = 0; i < task.blocks; ++i) pieces[piece_count++] = {t, task.first_block + i, 1};
    } else {
      pieces[piece_count++] = {t, task.first_block, task.blocks};
    }
  }

  const auto view = [&](const Piece& piece, int block) {
    const Task& task = tasks[piece.task];
    const Sequence& sequence = context.batch.sequences[task.sequence];
    return Block(cache, {cache, sequence, task.begin, task.end}, task.head,
                 piece.first_block + block);
  };
  context.pool->run(piece_count, [&](int p, int thread) {
    const Piece& piece = pieces[p];
    const Task& task = tasks[piece.task];
    const Attender attender(op, context, thread, task);
    attender.load_queries();
    attender.clear();
    for (int i = 0; i < piece.blocks; ++i) {
      const int block = piece.first_block + i;
      const Block next = i + 1 < piece.blocks ? view(piece, i + 1)
                                              : view(pieces[lesser(p + 1, piece_count - 1)], 0);
      attender.attend(block, next, [&](int query, const float* part) {
        if (!task.parts) return attender.add(query, part);
        const size_t at = static_cast<size_t>(block - task.first_block) * task.count + query;
        __builtin_memcpy(task.parts + at * shape.part, part, shape.part * sizeof(float));
      });
    }
    if (!task.parts) attender.finish();
  });

  context.pool->run(used ? task_count : 0, [&](int t, int thread) {
    const Task& task = tasks[t];
    if (!task.parts) return;
    const Attender attender(op, context, thread, task);
    attender.clear();
    for (int i = 0; i < task.blocks * task.count; ++i)
      attender.add(i % task.count, task.parts + static_cast<size_t>(i) * shape.part);
    attender.finish();
  });
}

inline Needs attention_needs(const Attention& op, const Context&, const Limits& limits) {
  const Shape shape(op, op.cache);
  const size_t most = most_tasks(op, op.cache, limits.max_batch_tokens);
  Carver shared, own;
  shared.take<Task>(most);
  shared.take<Piece>(most + kSplitParts);
  shared.take<float>(kSplitParts * shape.part);
  AttentionScratch(own, shape, op.cache);
  return {shared.bytes(), own.bytes()};
}

}  // namespace ferrule::FERRULE_ISA
