// Attention to the positions that an indexer chose. They are gathered in rising order, kKeyBlock
// at a time, into the sheets that dense attention's arithmetic reads; and the blocks fold in order.
#pragma once

#include "indexer.h"
#include "slots.h"

namespace ferrule::FERRULE_ISA {

// Partial results that can wait to be folded, when a few rows' blocks go to different threads.
constexpr size_t kSparseParts = 8192;

// The keys that one row sees with one KV head: here, those that an indexer chose.
class ChosenKeys {
 public:
  using Op = Attention;

  ChosenKeys(Carver& memory, const Attention& op)
      : op_(op), indexes_(memory.take<int32_t>(op.most_chosen())) {}

  static int most(const Attention& op, const Batch&) { return op.most_chosen(); }

  // Lists where they are in the page table, and returns their number. The list ends at a block
  // that the row cannot see, so no value in the buffer leads outside its pages.
  int find(const Batch& batch, int row, int kv_head) const {
    const int own = batch.positions[row], top_k = op_.chosen.width / op_.cache.heads;
    const float *chosen = op_.chosen[row] + kv_head * top_k,
                last = static_cast<float>(own / op_.block);
    int count = 0;
    for (int i = 0; i < top_k && chosen[i] >= 0 && chosen[i] <= last; ++i) {
      const int begin = static_cast<int>(chosen[i]) * op_.block;
      for (int p = begin; p < lesser(begin + op_.block, own + 1); ++p)
        indexes_[count++] = index_of(batch, row, p);
    }
    return count;
  }

  // Lays `count` of them out as sheets, from number `first` on.
  template <class T>
  void gather(const Batch& batch, int row, int kv_head, int first, int count, Bf16* sheets) const {
    const Cache cache = op_.cache;
    const Slots<T> cached(cache, batch.sequences[batch.owners[row]], kv_head);
    gather_sheets<T>(cache, count, sheets, [&](int i) INLINE_LAMBDA {
      if (i + kPage < count)
        prefetch_all(cached[indexes_[first + i + kPage]], cache.slot_size() * sizeof(T));
      return cached[indexes_[first + i]];
    });
  }

 private:
  const Attention& op_;
  int32_t* const indexes_;
};

// One row's work for some query heads of one KV head.
template <class Keys>
class SparseAttender {
 public:
  using Op = typename Keys::Op;

  struct Scratch {
    Operand *queries, *weights;
    float *scores, *parts, *totals, *rotated;
    Keys keys;
    Bf16* sheets;

    Scratch(Carver& memory, const Op& op, const Shape& shape)
        : queries(memory.take<Operand>(round_up(shape.group, kTileRows) * shape.key_width)),
          weights(memory.take<Operand>(kTileRows * kKeyBlock)),
          scores(memory.take<float>(kTileRows * kKeyBlock)),
          parts(memory.take<float>(kTileRows * shape.part)),
          totals(memory.take<float>(shape.group * shape.part)),
          rotated(memory.take<float>(shape.key_width)),
          keys(memory, op),
          sheets(memory.take<Bf16>(kBlockPages * sheet_size(op.cache) + 2 * shape.value_width)) {}
  };

  SparseAttender(const Op& op, const Context& context, int thread, int row, int first_head,
                 int heads)
      : op_(op),
        batch_(context.batch),
        shape_(op, op.cache),
        row_(row),
        first_head_(first_head),
        heads_(heads),
        kv_head_(first_head / shape_.group),
        memory_(context, thread),
        scratch_(memory_, op, shape_) {}

  // Calls take(block, head, part) for the blocks [first, end) of the chosen positions.
  template <class Take>
  void attend(int first, int end, const Take& take) const {
    const Cache& cache = op_.cache;
    const int chosen = scratch_.keys.find(batch_, row_, kv_head_);
    if (first * kKeyBlock >= chosen) return;
    load_heads(op_, row_, first_head_, heads_, op_.scale * kLog2E, scratch_.rotated,
               scratch_.queries);
    const Block view(cache, scratch_.sheets);
    Prefetcher none(cache, view, 1);
    for (int block = first; block < end && block * kKeyBlock < chosen; ++block) {
      const int count = lesser(kKeyBlock, chosen - block * kKeyBlock);
      cache.fp8 ? gather<Fp8>(block, count) : gather<Bf16>(block, count);
      for (int head = 0; head < heads_; head += kTileRows) {
        const int rows = lesser(kTileRows, heads_ - head);
        with_height(rows, [&]<int R>() {
          float *scores = scratch_.scores, *parts = scratch_.parts;
          score_keys<R, Bf16>(scratch_.queries + head * shape_.key_width, cache.key_dim, view, none,
                              count, scores);
          for (int r = 0; r < R; ++r) hide(scores + r * kKeyBlock, 0, count, count);
          soften<R>(scores, count, scratch_.weights, parts + shape_.value_width, shape_.part, none);
          mix_values<R, Bf16>(scratch_.weights, cache, view, none, count, parts, shape_.part);
        });
        for (int r = 0; r < rows; ++r) take(block, head + r, scratch_.parts + r * shape_.part);
      }
    }
  }

  // A sink begins the total, as a score whose value is zeros.
  void clear() const {
    for (int head = 0; head < heads_; ++head) {
      __builtin_memset(total(head), 0, shape_.part * sizeof(float));
      if (!op_.sinks) continue;
      total(head)[shape_.value_width] = op_.sinks[first_head_ + head] * kLog2E;
      total(head)[shape_.value_width + 1] = 1;
    }
  }
  void add(int head, const float* part) const { fold(total(head), part, shape_.value_width); }
  void finish() const {
    const int dim = op_.cache.value_dim;
    for (int head = 0; head < heads_; ++head) {
      float* out = op_.out[row_] + (first_head_ + head) * dim;
      const float scale = 1 / total(head)[shape_.value_width + 1];
      for (int d = 0; d < dim; d += kLanes)
        store_some(out + d, dim - d, load(total(head) + d) * scale);
    }
  }

 private:
  template <class T>
  void gather(int block, int count) const {
    scratch_.keys.template gather<T>(batch_, row_, kv_head_, block * kKeyBlock, count,
                                     scratch_.sheets);
  }

  float* total(int head) const { return scratch_.totals + head * shape_.part; }

  const Attention& op_;
  const Batch& batch_;
  const Shape shape_;
  const int row_, first_head_, heads_, kv_head_;
  Carver memory_;
  const Scratch scratch_;
};

template <class Keys>
void sparse_attention(const typename Keys::Op& op, const Context& context) {
  using Worker = SparseAttender<Keys>;
  const Batch& batch = context.batch;
  const Cache& cache = op.cache;
  const Shape shape(op, cache);
  for_rows(context, batch.rows, [&](int row, int thread) {
    Carver memory(context, thread);
    float* key = typename Worker::Scratch(memory, op, shape).rotated;
    for (int head = 0; head < cache.heads; ++head)
      (cache.fp8 ? store_slot<Fp8> : store_slot<Bf16>)(op, batch, row, head, key);
  });

  const int rows = op.logit_rows_only ? batch.logit_rows : batch.rows;
  const auto row_at = [&](int at) { return op.logit_rows_only ? batch.logits_indices[at] : at; };
  const int blocks = ceil_div(Keys::most(op, batch), kKeyBlock), groups = rows * cache.heads;
  const size_t part_count = static_cast<size_t>(rows) * op.heads * blocks;
  // A whole group of query heads shares one gather, unless that would leave threads with no work.
  const int threads = context.pool->threads();
  const bool splits = threads > 1 && groups < 4 * threads && part_count <= kSparseParts;
  const auto part_of = [&](int at, int head, int block) {
    return reinterpret_cast<float*>(context.shared) +
           ((at * op.heads + head) * blocks + block) * shape.part;
  };
  if (splits) {
    const int tile = groups * blocks < 2 * threads ? kQueryTile : shape.group;
    const int tiles = ceil_div(shape.group, tile);
    context.pool->run(groups * tiles * blocks, [&](int task, int thread) {
      const int block = task % blocks, member = task / blocks % tiles * tile;
      const int group = task / blocks / tiles, at = group / cache.heads;
      const int first = group % cache.heads * shape.group + member,
                heads = lesser(tile, shape.group - member);
      for (int head = 0; head < heads; ++head)
        part_of(at, first + head, block)[shape.value_width + 1] = 0;
      Worker(op, context, thread, row_at(at), first, heads)
          .attend(block, block + 1, [&](int, int head, const float* part) {
            __builtin_memcpy(part_of(at, first + head, block), part, shape.part * sizeof(float));
          });
    });
  }
  const int heads = splits ? 1 : shape.group, each = op.heads / heads;
  context.pool->run(rows * each, [&](int task, int thread) {
    const int at = task / each, first = task % each * heads;
    const Worker attender(op, context, thread, row_at(at), first, heads);
    attender.clear();
    if (splits) {
      for (int block = 0; block < blocks; ++block) attender.add(0, part_of(at, first, block));
    } else {
      attender.attend(0, blocks,
                      [&](int, int head, const float* part) { attender.add(head, part); });
    }
    attender.finish();
  });
}

template <class Keys>
Needs sparse_attention_needs(const typename Keys::Op& op, const Context&, const Limits&) {
  const Shape shape(op, op.cache);
  Carver own;
  typename SparseAttender<Keys>::Scratch(own, op, shape);
  return {kSparseParts * shape.part * sizeof(float), own.bytes()};
}

}  // namespace ferrule::FERRULE_ISA
