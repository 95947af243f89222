// Attention to the positions that an indexer chose. They are gathered in rising order, kKeyBlock
// at a time, into the sheets that dense attention's arithmetic reads; and the blocks fold in order.
#pragma once

#include "indexer.h"
#include "transpose.h"

namespace ferrule::FERRULE_ISA {

// Partial results that can wait to be folded, when a few rows' blocks go to different threads.
constexpr size_t kSparseParts = 8192;

// Where a sequence's keys and values lie in a cache that is kept by slot.
template <class T>
class Slots {
 public:
  Slots(const Cache& cache, const Sequence& sequence, int head)
      : table_(sequence.page_tables[cache.group]),
        first_(reinterpret_cast<T*>(Stored(cache, 0, head).sheet())),
        page_stride_(cache.page_stride / sizeof(T)),
        size_(cache.slot_size()) {}

  INLINE T* operator[](int index) const {
    return first_ + table_[index / kPage] * page_stride_ + index % kPage * size_;
  }

 private:
  const int32_t* const table_;
  T* const first_;
  const size_t page_stride_, size_;
};

template <class T>
INLINE void put_some(T* to, const float* from, int count) {
  for (int d = 0; d < count; d += kLanes) {
    const Vec x = load_some(from + d, count - d);
    T rounded[kLanes];
    if constexpr (sizeof(T) == sizeof(Fp8))
      store(rounded, low_bytes(bits_as<Ints>(to_e4m3(x))));
    else
      put(rounded, x);
    __builtin_memcpy(to + d, rounded, lesser(kLanes, count - d) * sizeof(T));
  }
}

// Stores one KV head of a row. `key` is scratch for one key.
template <class T>
void store_slot(const Attention& op, const Batch& batch, int row, int head, float* key) {
  const Cache& cache = op.cache;
  const Sequence& sequence = batch.sequences[batch.owners[row]];
  T* slot = Slots<T>(cache, sequence, head)[sequence.index(row)];
  rotate(op, row, op.k[row] + head * cache.key_dim, key);
  put_some(slot, key, cache.key_dim);
  if (!cache.latent)
    put_some(slot + cache.key_dim, op.v[row] + head * cache.value_dim, cache.value_dim);
}

// A vector of bf16 pairs, from a slot that has only `left` more elements.
template <class T>
INLINE Words load_some_pairs(const T* from, int left) {
  if (left >= 2 * kLanes) return load_pairs(from);
  T rest[2 * kLanes] = {};
  __builtin_memcpy(rest, from, left * sizeof(T));
  return load_pairs(rest);
}

// Lays kPage slots out as one sheet in bf16.
template <class T>
INLINE void gather_sheet(const Cache& cache, const T* const* slots, Bf16* sheet) {
  for (int first = 0; first < kPage; first += kLanes) {
    for (int d = 0; d < cache.key_dim; d += 2 * kLanes) {
      const int left = cache.key_dim - d;
      Words pairs[kLanes];
      UNROLLED (i, kLanes) pairs[i] = load_some_pairs(slots[first + i] + d, left);
      transpose_words(pairs);
      UNROLLED (i, kLanes)
        if (2 * i < left) store(sheet + key_index(first, d + 2 * i), pairs[i]);
    }
  }
  const Ints in_turn = (lane_numbers() >> 1) + (lane_numbers() & 1) * kLanes;
  const int from = cache.latent ? 0 : cache.key_dim;
  for (int slot = 0; slot < kPage; slot += 2) {
    for (int d = 0; d < cache.value_dim; d += 2 * kLanes) {
      const int left = cache.value_dim - d;
      const Words a = load_some_pairs(slots[slot] + from + d, left);
      const Words b = load_some_pairs(slots[slot + 1] + from + d, left);
      const Words even = (a & 0xFFFF) | b << 16, odd = a >> 16 | (b & 0xFFFF0000);
      // The last store may pass the end of these two slots. What follows is written after it.
      Bf16* to = sheet + value_index(cache, slot, d);
      store(to, pick_words(even, odd, in_turn));
      store(to + 2 * kLanes, pick_words(even, odd, in_turn + kLanes / 2));
    }
  }
}

// One row's work for some query heads of one KV head.
class SparseAttender {
 public:
  struct Scratch {
    Operand *queries, *weights;
    float *scores, *parts, *totals, *rotated;
    int32_t* indexes;
    Bf16* sheets;

    Scratch(Carver& memory, const Attention& op, const Shape& shape)
        : queries(memory.take<Operand>(round_up(shape.group, kTileRows) * shape.key_width)),
          weights(memory.take<Operand>(kTileRows * kKeyBlock)),
          scores(memory.take<float>(kTileRows * kKeyBlock)),
          parts(memory.take<float>(kTileRows * shape.part)),
          totals(memory.take<float>(shape.group * shape.part)),
          rotated(memory.take<float>(shape.key_width)),
          indexes(memory.take<int32_t>(op.most_chosen())),
          sheets(memory.take<Bf16>(kBlockPages * sheet_size(op.cache) + 2 * shape.value_width)) {}
  };

  SparseAttender(const Attention& op, const Context& context, int thread, int row, int first_head,
                 int heads)
      : op_(op),
        batch_(context.batch),
        sequence_(batch_.sequences[batch_.owners[row]]),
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
    const int chosen = find_indexes();
    if (first * kKeyBlock >= chosen) return;
    load_heads(op_, row_, first_head_, heads_, op_.scale * kLog2E, scratch_.rotated,
               scratch_.queries);
    const Block view(cache, scratch_.sheets);
    Prefetcher none(cache, view, 1);
    for (int block = first; block < end && block * kKeyBlock < chosen; ++block) {
      const int count = lesser(kKeyBlock, chosen - block * kKeyBlock);
      const int32_t* indexes = scratch_.indexes + block * kKeyBlock;
      cache.fp8 ? gather<Fp8>(indexes, count) : gather<Bf16>(indexes, count);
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

  void clear() const {
    for (int head = 0; head < heads_; ++head) total(head)[shape_.value_width + 1] = 0;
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
  // Lists where the chosen positions are in the page table, and returns their number. The list
  // ends at a block that the row cannot see, so no value in the buffer leads outside its pages.
  int find_indexes() const {
    const int own = batch_.positions[row_], top_k = op_.chosen.width / op_.cache.heads;
    const float *chosen = op_.chosen[row_] + kv_head_ * top_k,
                last = static_cast<float>(own / op_.block);
    int count = 0;
    for (int i = 0; i < top_k && chosen[i] >= 0 && chosen[i] <= last; ++i) {
      const int begin = static_cast<int>(chosen[i]) * op_.block;
      for (int p = begin; p < lesser(begin + op_.block, own + 1); ++p)
        scratch_.indexes[count++] = p;
    }
    // A node's ancestors are not at their positions. They are the last of the list.
    const int first = sequence_.root + 1;
    for (int position = own, index = sequence_.index(row_), at = count - 1;
         index != position && at >= 0;
         --position, index = first + sequence_.parents[index - first]) {
      if (scratch_.indexes[at] == position) scratch_.indexes[at--] = index;
    }
    return count;
  }

  // The last slot also fills the rest of its sheet.
  template <class T>
  void gather(const int32_t* indexes, int count) const {
    const Cache cache = op_.cache;
    const Slots<T> cached(cache, sequence_, kv_head_);
    for (int first = 0; first < count; first += kPage) {
      const T* slots[kPage];
      for (int i = 0; i < kPage; ++i) {
        slots[i] = cached[indexes[lesser(first + i, count - 1)]];
        if (const int next = first + kPage + i; next < count)
          prefetch_all(cached[indexes[next]], cache.slot_size() * sizeof(T));
      }
      gather_sheet(cache, slots, scratch_.sheets + first / kPage * sheet_size(cache));
    }
  }

  float* total(int head) const { return scratch_.totals + head * shape_.part; }

  const Attention& op_;
  const Batch& batch_;
  const Sequence& sequence_;
  const Shape shape_;
  const int row_, first_head_, heads_, kv_head_;
  Carver memory_;
  const Scratch scratch_;
};

inline void sparse_attention(const Attention& op, const Context& context) {
  const Batch& batch = context.batch;
  const Cache& cache = op.cache;
  const Shape shape(op, cache);
  for_rows(context, batch.rows, [&](int row, int thread) {
    Carver memory(context, thread);
    float* key = SparseAttender::Scratch(memory, op, shape).rotated;
    for (int head = 0; head < cache.heads; ++head)
      (cache.fp8 ? store_slot<Fp8> : store_slot<Bf16>)(op, batch, row, head, key);
  });

  const int rows = op.logit_rows_only ? batch.logit_rows : batch.rows;
  const auto row_at = [&](int at) { return op.logit_rows_only ? batch.logits_indices[at] : at; };
  const int blocks = ceil_div(op.most_chosen(), kKeyBlock), groups = rows * cache.heads;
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
      SparseAttender(op, context, thread, row_at(at), first, heads)
          .attend(block, block + 1, [&](int, int head, const float* part) {
            __builtin_memcpy(part_of(at, first + head, block), part, shape.part * sizeof(float));
          });
    });
  }
  const int heads = splits ? 1 : shape.group, each = op.heads / heads;
  context.pool->run(rows * each, [&](int task, int thread) {
    const int at = task / each, first = task % each * heads;
    const SparseAttender attender(op, context, thread, row_at(at), first, heads);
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

inline Needs sparse_attention_needs(const Attention& op, const Context&, const Limits&) {
  const Shape shape(op, op.cache);
  Carver own;
  SparseAttender::Scratch(own, op, shape);
  return {kSparseParts * shape.part * sizeof(float), own.bytes()};
}

}  // namespace ferrule::FERRULE_ISA
