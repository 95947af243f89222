// How the ranks of one host pass values: each writes to its own boxes, which all can read.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops.h"

namespace ferrule {

// All ranks make the same exchanges in the same order. Each is a claim, a post, and later a take.
// What a take gives stays valid until this rank's next claim or take.
class Mailboxes {
 public:
  static constexpr int kBoxes = 3;  // as ferrule.planning.ranks.BOXES
  static constexpr size_t kLine = 128;

  // The memory is zeroed and shared. Its first byte is set when a rank is lost.
  Mailboxes(std::byte* memory, size_t bytes, int ranks, int rank, size_t box_bytes);
  static size_t bytes_for(int ranks, size_t box_bytes);

  // Waits until no rank reads this rank's next box, and gives its offset in the memory.
  size_t claim();
  void post();
  // Waits for these ranks' posts to the oldest open exchange, and gives the first one's box.
  size_t take(int first, int count);

  // Replaces each row by its sum over these ranks, taken in rank order.
  void reduce(Rows x, int rows, int first, int count, Pool& pool);

 private:
  enum Counter { kPosted, kRead };
  uint64_t* counter(int rank, Counter which) const;
  size_t box(int rank, uint64_t exchange) const;
  void await_all(int first, int count, Counter which, uint64_t least);

  std::byte* const memory_;
  const int ranks_, rank_;
  const size_t box_bytes_;
  uint64_t posted_ = 0, taken_ = 0;
};

}  // namespace ferrule
