// Writes keys and values into pages, and shows attention a block of them.
#pragma once

#include "tile.h"

namespace ferrule::FERRULE_ISA {

constexpr int kBlockPages = kKeyBlock / kPage;

INLINE int key_index(int slot, int dim) { return (dim / 2 * kPage + slot) * 2 + dim % 2; }
INLINE int value_index(const Cache& cache, int slot, int dim) {
  return kPage * cache.key_dim + (slot / 2 * cache.value_dim + dim) * 2 + slot % 2;
}
INLINE size_t head_elements(const Cache& cache) {
  return size_t{kPage} * (cache.key_dim + cache.value_dim);
}

// One head's keys and values in one page.
INLINE Bf16* head_in_page(const Cache& cache, int page, int layer, int head) {
  auto* start = reinterpret_cast<Bf16*>(cache.data + page * cache.page_stride);
  return start + (layer * cache.heads + head) * head_elements(cache);
}

inline void rotate(float* head, int dim, const float* angles, int count, bool interleaved) {
  float* x = head + dim - 2 * count;
  const auto turn = [&](float& a, float& b, int i) INLINE_LAMBDA {
    const float cos = angles[i], sin = angles[count + i], first = a, second = b;
    a = first * cos - second * sin;
    b = second * cos + first * sin;
  };
  if (interleaved) {
    for (int i = 0; i < count; ++i) turn(x[2 * i], x[2 * i + 1], i);
  } else {
    for (int i = 0; i < count; ++i) turn(x[i], x[count + i], i);
  }
}

inline void rotate_and_store(const Attention& op, const Context& context, int row) {
  const Cache& cache = context.cache;
  const Sequence& sequence = context.batch.sequences[context.batch.owners[row]];
  const int index = sequence.start + row - sequence.first_row, slot = index % kPage;
  const int dim = cache.key_dim, count = op.angles.width / 2;
  for (int head = 0; head < op.heads; ++head)
    rotate(op.q[row] + head * dim, dim, op.angles[row], count, op.interleaved);
  for (int head = 0; head < cache.heads; ++head) {
    float* key = op.k[row] + head * dim;
    const float* value = op.v[row] + head * cache.value_dim;
    rotate(key, dim, op.angles[row], count, op.interleaved);
    Bf16* to = head_in_page(cache, sequence.pages[index / kPage], op.layer, head);
    for (int d = 0; d < dim; ++d) to[key_index(slot, d)] = to_bf16(key[d]);
    for (int d = 0; d < cache.value_dim; ++d) to[value_index(cache, slot, d)] = to_bf16(value[d]);
  }
}

// One head's pages for a block of positions. Entries past the end repeat the last page.
struct Block {
  const Bf16* pages[kBlockPages];

  Block(const Cache& cache, const Sequence& sequence, int layer, int head, int block, int end) {
    const int last = (end - 1) / kPage;
    for (int i = 0; i < kBlockPages; ++i) {
      const int page = sequence.pages[lesser(block * kBlockPages + i, last)];
      pages[i] = head_in_page(cache, page, layer, head);
    }
  }
};

// Shows a tree node its ancestors at their logical positions, in private copies of their pages.
// The node then goes through the very arithmetic of a chain.
inline void gather_path(const Context& context, int layer, int head, int row, int block,
                        Block& view, Bf16* copies) {
  const Cache& cache = context.cache;
  const Batch& batch = context.batch;
  const Sequence& sequence = batch.sequences[batch.owners[row]];
  for (; row >= sequence.first_row + sequence.chain; row = batch.parents[row]) {
    const int position = batch.positions[row], index = sequence.start + row - sequence.first_row;
    if (position / kKeyBlock != block) continue;
    const int page = position % kKeyBlock / kPage, slot = position % kPage;
    Bf16* copy = copies + page * head_elements(cache);
    if (view.pages[page] != copy) {
      __builtin_memcpy(copy, view.pages[page], head_elements(cache) * sizeof(Bf16));
      view.pages[page] = copy;
    }
    const Bf16* from = head_in_page(cache, sequence.pages[index / kPage], layer, head);
    for (int d = 0; d < cache.key_dim; ++d)
      copy[key_index(slot, d)] = from[key_index(index % kPage, d)];
    for (int d = 0; d < cache.value_dim; ++d)
      copy[value_index(cache, slot, d)] = from[value_index(cache, index % kPage, d)];
  }
}

}  // namespace ferrule::FERRULE_ISA
