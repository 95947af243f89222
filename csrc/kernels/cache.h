// Writes keys and values into pages, and shows attention a block of them.
#pragma once

#include "bytes.h"
#include "tile.h"

namespace ferrule::FERRULE_ISA {

constexpr int kBlockPages = kKeyBlock / kPage;

// Attention reads one head of one page as a sheet of bf16: its keys, then its values.
INLINE int key_index(int slot, int dim) { return (dim / 2 * kPage + slot) * 2 + dim % 2; }
INLINE int value_index(const Cache& cache, int slot, int dim) {
  return kPage * cache.key_dim + (slot / 2 * cache.value_dim + dim) * 2 + slot % 2;
}
INLINE int sheet_size(const Cache& cache) { return kPage * (cache.key_dim + cache.value_dim); }

// A sheet as the pool holds it. A latent cache stores no values. An fp8 one has the sheet's first
// half in its odd bytes and the second half in its even bytes.
class Stored {
 public:
  INLINE Stored(const Cache& cache, int page, int head)
      : cache_(cache),
        size_(kPage * (cache.key_dim + (cache.latent ? 0 : cache.value_dim))),
        data_(cache.pool + page * cache.page_stride + cache.offset + head * bytes()) {}

  INLINE size_t bytes() const { return size_ * (cache_.fp8 ? sizeof(Fp8) : sizeof(Bf16)); }
  INLINE Bf16* sheet() const { return reinterpret_cast<Bf16*>(data_); }

  // Stores values[d] at index(d). Runs of kRun dims lie together.
  template <int kRun, class Index>
  INLINE void set(const float* values, int count, const Index& index) const {
    for (int d = 0; cache_.fp8 && d < count; ++d) code(index(d)) = to_fp8(values[d]);
    for (int d = 0; !cache_.fp8 && d < count; d += kLanes) {
      Bf16 rounded[kLanes], *to = sheet() + index(d);
      put(rounded, load_some(values + d, count - d));
      const int step = index(kRun) - index(0);
      for (int i = 0; i < lesser(kLanes, count - d); i += kRun, to += step)
        __builtin_memcpy(to, rounded + i, kRun * sizeof(Bf16));
    }
  }
  Bf16 get(int index) const { return cache_.fp8 ? to_bf16(to_float(code(index))) : sheet()[index]; }
  void copy(int index, const Stored& from, int at) const {
    if (cache_.fp8)
      code(index) = from.code(at);
    else
      sheet()[index] = from.sheet()[at];
  }

  // May write up to a vector past the sheet's end.
  void expand(Bf16* to) const {
    if (!cache_.fp8) __builtin_memcpy(to, data_, bytes());
    for (int half = 0; cache_.fp8 && half < 2; ++half) {
      for (int at = 0; at < size_; at += sizeof(Words)) {
        Words high, low;
        expand_e4m3(load<Words>(data_ + at), high, low);
        store(to + (half * size_ + at) / 2, half ? low : high);
      }
    }
    // Two dims of two slots lie together among both the keys and the values, in another order.
    for (int dim = 0; cache_.latent && dim < cache_.value_dim; dim += 2) {
      UNROLLED (pair, kPage / 2) {
        const uint64_t four = load<uint64_t>(to + key_index(2 * pair, dim));
        const uint64_t swap = (four ^ four >> 16) & 0xFFFF0000;
        store(to + value_index(cache_, 2 * pair, dim), four ^ swap ^ swap << 16);
      }
    }
  }

 private:
  INLINE Fp8& code(int index) const {
    return reinterpret_cast<Fp8*>(data_)[index < size_ / 2 ? 2 * index + 1 : 2 * index - size_];
  }

  const Cache cache_;
  const int size_;
  std::byte* const data_;
};

INLINE void rotate(float* head, int dim, const float* angles, int count, bool interleaved) {
  float* x = head + dim - 2 * count;
  const auto turn = [](auto& a, auto& b, auto cos, auto sin) INLINE_LAMBDA {
    const auto first = a;
    a = first * cos - b * sin;
    b = b * cos + first * sin;
  };
  if (interleaved) {
    for (int i = 0; i < count; ++i) turn(x[2 * i], x[2 * i + 1], angles[i], angles[count + i]);
    return;
  }
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    Vec a = load_some(x + i, left), b = load_some(x + count + i, left);
    turn(a, b, load_some(angles + i, left), load_some(angles + count + i, left));
    store_some(x + i, left, a);
    store_some(x + count + i, left, b);
  }
}

// The rows before it in a tile multiply a node's values by zero. A wrong draft token must not harm
// them.
inline void defuse(float* values, int count, uint8_t& fault) {
  Vec zeros{};
  for (int i = 0; i < count; i += kLanes) zeros += load_some(values + i, count - i) * 0;
  if (sum_of(zeros) == 0) return;
  __builtin_memset(values, 0, count * sizeof(float));
  fault = 1;
}

inline void rotate_and_store(const Attention& op, const Context& context, int row) {
  const Cache cache = op.cache;
  const Sequence& sequence = context.batch.sequences[context.batch.owners[row]];
  const int index = sequence.index(row), slot = index % kPage;
  const int dim = cache.key_dim, count = op.angles.width / 2;
  const Rows& values = cache.latent ? op.k : op.v;
  if (index > sequence.root) defuse(values[row], values.width, context.batch.faults[row]);
  for (int head = 0; head < op.heads; ++head)
    rotate(op.q[row] + head * dim, dim, op.angles[row], count, op.interleaved);
  for (int head = 0; head < cache.heads; ++head) {
    float* key = op.k[row] + head * dim;
    rotate(key, dim, op.angles[row], count, op.interleaved);
    const Stored to(cache, sequence.page_tables[cache.group][index / kPage], head);
    to.set<2>(key, dim, [&](int d) { return key_index(slot, d); });
    if (cache.latent) continue;
    const float* value = op.v[row] + head * cache.value_dim;
    to.set<1>(value, cache.value_dim, [&](int d) { return value_index(cache, slot, d); });
  }
}

inline void move(const Move& op, const Context& context) {
  const int from = op.from % kPage, to = op.to % kPage;
  context.pool->run(op.layers.size, [&](int layer, int) {
    const Cache& cache = op.layers.data[layer];
    for (int head = 0; head < cache.heads; ++head) {
      const Stored source(cache, op.from / kPage, head);
      const Stored target(cache, op.to / kPage, head);
      for (int d = 0; d < cache.key_dim; ++d)
        target.copy(key_index(to, d), source, key_index(from, d));
      for (int d = 0; !cache.latent && d < cache.value_dim; ++d)
        target.copy(value_index(cache, to, d), source, value_index(cache, from, d));
    }
  });
}

// The pages that hold the positions [begin, end) of a sequence. Those before them may belong to
// another sequence by now, so the null page stands in. Entries past the end repeat the last.
struct VisiblePages {
  const int32_t* table;
  int first, last, null_page;

  VisiblePages(const Cache& cache, const Sequence& sequence, int begin, int end)
      : table(sequence.page_tables[cache.group]),
        first(begin / kPage),
        last((end - 1) / kPage),
        null_page(cache.null_page) {}

  INLINE int operator[](int entry) const {
    return entry < first ? null_page : table[lesser(entry, last)];
  }
};

// One head's sheets for a block of positions.
struct Block {
  const Bf16* pages[kBlockPages];

  Block(const Cache& cache, const VisiblePages& visible, int head, int block) {
    for (int i = 0; i < kBlockPages; ++i)
      pages[i] = Stored(cache, visible[block * kBlockPages + i], head).sheet();
  }

  // For a pool that does not hold plain sheets. Fetches the next block's pages meanwhile.
  void expand(const Cache& cache, const VisiblePages& visible, int head, int block,
              const Block& next, Bf16* copies) {
    const int used = lesser(kBlockPages, visible.last + 1 - block * kBlockPages);
    for (int i = 0; i < kBlockPages; ++i) {
      pages[i] = copies + lesser(i, used - 1) * sheet_size(cache);
      if (i >= used) continue;
      const Stored from(cache, visible[block * kBlockPages + i], head);
      for (size_t at = 0; at < from.bytes(); at += 64) prefetch(next.pages[i] + at / sizeof(Bf16));
      from.expand(copies + i * sheet_size(cache));
    }
  }
};

// Shows a tree node its ancestors at their logical positions, in private copies of their pages.
// The node then goes through the very arithmetic of a chain.
inline void gather_path(const Cache& cache, const Batch& batch, int head, int row, int block,
                        Block& view, Bf16* copies) {
  const Sequence& sequence = batch.sequences[batch.owners[row]];
  const int first = sequence.root + 1;
  for (int position = batch.positions[row], index = sequence.index(row); index != position;
       --position, index = first + sequence.parents[index - first]) {
    if (position / kKeyBlock != block) continue;
    const int page = position % kKeyBlock / kPage, slot = position % kPage;
    Bf16* copy = copies + page * sheet_size(cache);
    if (view.pages[page] != copy) {
      __builtin_memcpy(copy, view.pages[page], sheet_size(cache) * sizeof(Bf16));
      view.pages[page] = copy;
    }
    const Stored from(cache, sequence.page_tables[cache.group][index / kPage], head);
    for (int d = 0; d < cache.key_dim; ++d)
      copy[key_index(slot, d)] = from.get(key_index(index % kPage, d));
    for (int d = 0; d < cache.value_dim; ++d) {
      const int at =
          cache.latent ? key_index(index % kPage, d) : value_index(cache, index % kPage, d);
      copy[value_index(cache, slot, d)] = from.get(at);
    }
  }
}

}  // namespace ferrule::FERRULE_ISA
