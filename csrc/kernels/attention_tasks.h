// Divides a step's attention into tasks. The list is the same for every KV head, so it is short.
#pragma once

#include "cache.h"

namespace ferrule::FERRULE_ISA {

// A query's running result is its output, then its max and its sum.
struct Shape {
  int group, key_width, value_width, part;

  Shape(const Attention& op, const Cache& cache)
      : group(op.heads / cache.heads),
        key_width(round_up(cache.key_dim, kLanes)),
        value_width(round_up(cache.value_dim, 2 * kTileVecs * kLanes)),
        part(value_width + kLanes) {}
};

// Queries that share a KV head. Query i of a sequence is head i % group of its row i / group.
struct Task {
  int sequence;
  int first, count;  // queries
  int begin, end;    // the positions that any of them sees
  int first_block, blocks;
  bool stores = false;        // it has all of its sequence's rows, and stores them itself
  float* parts = nullptr;     // if its blocks go to different threads: [KV head][block][query]
  int* unfinished = nullptr;  // and how many of them each KV head still lacks
};

// What one thread does of a task: all of its blocks, or one.
struct Piece {
  int task, first_block, blocks;
};

class TaskList {
 public:
  TaskList(Carver& memory, const Attention& op, size_t rows)
      : shape_(op, op.cache),
        heads_(op.cache.heads),
        most_(rows * ceil_div(shape_.group, kTileRows)),
        parts_(memory.take<float>(kSplitParts * shape_.part)),
        counters_(memory.take<int>(kSplitParts)),
        stores(memory.take<PageRows>(rows)),
        tasks(memory.take<Task>(most_)),
        pieces(memory.take<Piece>(most_ + kSplitParts)) {}

  void fill(const Attention& op, const Batch& batch, int threads) {
    // Smaller tiles read the keys more often, so they are only for threads that would have no work.
    const int64_t queries = int64_t{batch.rows} * op.heads;
    int tile = kQueryTile;
    while (tile >= 2 * kTileRows && queries < int64_t{kTasksEach / 2} * threads * tile) tile /= 2;

    const int32_t *wanted = batch.logits_indices, *const last = wanted + batch.logit_rows;
    for (int s = 0; s < batch.sequence_count; ++s) {
      const Sequence& sequence = batch.sequences[s];
      const int before = task_count_, end = sequence.first_row + sequence.rows;
      if (!op.logit_rows_only) add_tasks(op, batch, s, 0, sequence.rows, tile);
      while (op.logit_rows_only && wanted != last && *wanted < end) {
        const int first = *wanted - sequence.first_row;
        int rows = 1;
        while (++wanted != last && *wanted < end && *wanted == wanted[-1] + 1) ++rows;
        add_tasks(op, batch, s, first, first + rows, tile);
      }
      if (!op.k.data) continue;
      if (task_count_ == before + 1 && can_store(op.cache, sequence, tasks[before]))
        tasks[before].stores = true;
      else
        add_stores(sequence);
    }
    add_pieces(threads);
    by_head_ = share_pages(op.cache, batch);
  }

  struct Place {
    int head;
    Piece piece;
  };

  // Tasks that share pages go head by head, and find them in the core's cache. Others read each
  // page's heads in a row, as they lie in memory. A prompt's tasks grow longer, so pieces come from
  // the two ends in turn: then each thread's stretch of them is about as much work.
  Place at(int index) const {
    const int head = by_head_ ? index / piece_count : index % heads_;
    const int turn = by_head_ ? index % piece_count : index / heads_;
    return {head, pieces[turn % 2 ? piece_count - 1 - turn / 2 : turn / 2]};
  }

 private:
  static constexpr int kTasksEach = 8;  // for a thread, so that the last one to end is short
  // Results of split tasks that can wait to be folded. A task that finds no room stays whole.
  static constexpr size_t kSplitParts = 16384;

  // For the rows [first_row, end_row) of a sequence.
  void add_tasks(const Attention& op, const Batch& batch, int s, int first_row, int end_row,
                 int tile) {
    const Sequence& sequence = batch.sequences[s];
    const int32_t* positions = batch.positions + sequence.first_row;
    const int group = shape_.group;
    if ((end_row - first_row) * group <= kQueryTile) tile = kQueryTile;
    for (int first = first_row * group; first < end_row * group;) {
      const int row = first / group;
      const int rows = lesser(end_row, greater(sequence.chain, row + 1));  // a branch goes alone
      const int count = lesser(tile, rows * group - first);
      const int begin = op.oldest(positions[row]);
      const int end = op.newest(batch, sequence.first_row + (first + count - 1) / group) + 1;
      const int block = begin / kKeyBlock;
      tasks[task_count_++] = {s, first, count, begin, end, block, ceil_div(end, kKeyBlock) - block};
      first += count;
    }
  }

  // A task that stores its own rows finds their page fetched, and needs no barrier. But no other
  // task may read that page: another sequence can share it from the step that fills it, and a
  // vector that passes the end of an odd-sized sheet reads the next head's.
  bool can_store(const Cache& cache, const Sequence& sequence, const Task& task) const {
    const bool has_all_rows = task.count == sequence.rows * shape_.group;
    const bool leaves_room = sequence.start % kPage + sequence.rows < kPage;
    return has_all_rows && leaves_room && sequence.chain == sequence.rows &&
           shape_.value_width == cache.value_dim;
  }

  void add_stores(const Sequence& sequence) {
    for (int done = 0; done < sequence.rows;) {
      const int count = lesser(sequence.rows - done, kPage - (sequence.start + done) % kPage);
      stores[store_count++] = {sequence.first_row + done, count};
      done += count;
    }
  }

  // Whether most tasks see the middle page of the one before.
  bool share_pages(const Cache& cache, const Batch& batch) const {
    int shared = 0;
    for (int t = 1; t < task_count_; ++t) {
      const Task &a = tasks[t - 1], &b = tasks[t];
      const int middle = (a.begin + a.end) / 2;
      const auto page = [&](const Task& task) {
        return batch.sequences[task.sequence].page_tables[cache.group][middle / kPage];
      };
      shared += middle < b.end && page(a) == page(b);
    }
    return 2 * shared >= task_count_;
  }

  // Threads would wait for a task that is a large share of the work: its blocks become pieces.
  void add_pieces(int threads) {
    // Reading a key costs about as much as a tile's arithmetic on it.
    const auto cost = [](const Task& task) {
      return int64_t{task.end - task.begin} * (task.count + kTileRows);
    };
    int64_t total = 0;
    for (int t = 0; t < task_count_; ++t) total += cost(tasks[t]) * heads_;
    size_t used = 0;
    int* counter = counters_;
    for (int t = task_count_ - 1; t >= 0; --t) {  // a prompt's longest find room first
      Task& task = tasks[t];
      const size_t size = static_cast<size_t>(heads_) * task.blocks * task.count;
      const bool large = threads > 1 && cost(task) * kTasksEach * threads > total;
      if (!large || task.blocks == 1 || used + size > kSplitParts) {
        pieces[piece_count++] = {t, task.first_block, task.blocks};
        continue;
      }
      task.parts = parts_ + used * shape_.part;
      task.unfinished = counter;
      used += size;
      for (int head = 0; head < heads_; ++head) *counter++ = task.blocks;
      for (int i = 0; i < task.blocks; ++i) pieces[piece_count++] = {t, task.first_block + i, 1};
    }
  }

  const Shape shape_;
  const int heads_;
  const size_t most_;
  float* const parts_;
  int* const counters_;
  int task_count_ = 0;
  bool by_head_ = false;

 public:
  PageRows* const stores;  // rows that are stored before any task runs
  Task* const tasks;
  Piece* const pieces;
  int store_count = 0, piece_count = 0;
};

}  // namespace ferrule::FERRULE_ISA
