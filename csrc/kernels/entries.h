// The cache of compressed entries, which ferrule.program.ops.StoreEntry describes.
#pragma once

#include "slots.h"

namespace ferrule::FERRULE_ISA {

template <class T>
void store_piece(const Entries& entries, const Batch& batch, int row) {
  const Sequence& sequence = batch.sequences[batch.owners[row]];
  const int size = entries.cache.key_dim, piece = (batch.positions[row] + 1) % entries.ratio;
  put_some(Slots<T>(entries.cache, sequence, 0)[sequence.index(row)],
           entries.newest[row] + piece * size, size);
}

inline void store_entry(const StoreEntry& op, const Context& context) {
  const Entries& entries = op.entries;
  Attention turn{};
  turn.angles = op.angles, turn.interleaved = true, turn.cache.key_dim = op.x.width;
  for_rows(context, context.batch.rows, [&](int row) {
    rotate(turn, row, op.x[row], entries.newest[row]);
    (entries.cache.fp8 ? store_piece<Fp8> : store_piece<Bf16>)(entries, context.batch, row);
  });
}

// Puts an entry that the row sees together, in one of the kPage places that `room` has for entries.
template <class T>
const T* read_entry(const Entries& entries, const Batch& batch, int row, int number, Bf16* room,
                    int place) {
  const int ratio = entries.ratio, size = entries.cache.key_dim;
  T* const entry = reinterpret_cast<T*>(room) + place % kPage * entries.newest.width;
  if (number == entries.count(batch.positions[row]) - 1) {
    put_some(entry, entries.newest[row], entries.newest.width);
    return entry;
  }
  const Sequence& sequence = batch.sequences[batch.owners[row]];
  const Slots<T> slots(entries.cache, sequence, 0);
  // Pieces lie side by side up to the end of a page, or to the root of a tree.
  for (int piece = 0, run; piece < ratio; piece += run) {
    const int position = (number + 1) * ratio - 1 + piece;
    run = lesser(ratio - piece, kPage - position % kPage);
    run = greater(1, lesser(run, sequence.root + 1 - position));
    __builtin_memcpy(entry + piece * size, slots[index_of(batch, row, position)],
                     run * size * sizeof(T));
  }
  return entry;
}

}  // namespace ferrule::FERRULE_ISA
