// Attention to a window of tokens and to compressed entries, with sparse attention's arithmetic.
#pragma once

#include "entries.h"
#include "sparse_attention.h"

namespace ferrule::FERRULE_ISA {

// A row's window, and then the entries that it sees, in rising order.
class WindowAndEntries {
 public:
  using Op = CompressedAttention;

  WindowAndEntries(Carver& memory, const Op& op)
      : op_(op), room_(memory.take<Bf16>(kPage * op.cache.key_dim)) {}

  static int most(const Op& op, const Batch& batch) {
    int most = 1;
    for (int row = 0; row < batch.rows; ++row) {
      const int position = batch.positions[row], entries = op.entries.count(position);
      const int seen = op.chosen.data ? lesser(entries, op.chosen.width) : entries;
      most = greater(most, position + 1 - op.oldest(position) + seen);
    }
    return most;
  }

  // A choice ends at an entry that the row cannot see, so no value leads outside its pages.
  int find(const Batch& batch, int row, int) const {
    const int position = batch.positions[row], entries = op_.entries.count(position);
    int seen = entries;
    if (op_.chosen.data) {
      const float* chosen = op_.chosen[row];
      const int most = lesser(entries, op_.chosen.width);
      for (seen = 0; seen < most && chosen[seen] >= 0 && chosen[seen] < entries;) ++seen;
    }
    return position + 1 - op_.oldest(position) + seen;
  }

  template <class T>
  void gather(const Batch& batch, int row, int, int first, int count, Bf16* sheets) const {
    const Slots<T> window(op_.cache, batch.sequences[batch.owners[row]], 0);
    const int own = batch.positions[row], oldest = op_.oldest(own);
    gather_sheets<T>(op_.cache, count, sheets, [&](int i) -> const T* {
      const int position = oldest + first + i, at = position - own - 1;
      if (position <= own) return window[index_of(batch, row, position)];
      const int number = op_.chosen.data ? static_cast<int>(op_.chosen[row][at]) : at;
      return read_entry<T>(op_.entries, batch, row, number, room_, i);
    });
  }

 private:
  const Op& op_;
  Bf16* const room_;
};

inline void compressed_attention(const CompressedAttention& op, const Context& context) {
  sparse_attention<WindowAndEntries>(op, context);
  const Batch& batch = context.batch;
  const int dim = op.cache.key_dim;
  Attention back = op;
  back.angles = op.back_angles;
  for_rows(context, op.logit_rows_only ? batch.logit_rows : batch.rows, [&](int at) {
    const int row = op.logit_rows_only ? batch.logits_indices[at] : at;
    for (float* head = op.out[row]; head < op.out[row] + op.out.width; head += dim)
      rotate(back, row, head, head);
  });
}

}  // namespace ferrule::FERRULE_ISA
