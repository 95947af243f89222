#include "mailboxes.h"

#include <algorithm>
#include <stdexcept>

#include "require.h"
#include "wait.h"

namespace ferrule {

// A line for the flag, two for each rank's counters, then the boxes by [box][rank].
size_t Mailboxes::bytes_for(int ranks, size_t box_bytes) {
  require(0 < ranks && ranks <= 4096 && box_bytes < size_t{1} << 40 && box_bytes % 64 == 0,
          "the mailboxes' sizes are out of range");
  return kLine * (1 + 2 * ranks) + box_bytes * kBoxes * ranks;
}

Mailboxes::Mailboxes(std::byte* memory, size_t bytes, int ranks, int rank, size_t box_bytes)
    : memory_(memory), ranks_(ranks), rank_(rank), box_bytes_(box_bytes) {
  require(0 <= rank && rank < ranks && bytes >= bytes_for(ranks, box_bytes) &&
              reinterpret_cast<uintptr_t>(memory) % 8 == 0,
          "the memory does not hold the mailboxes");
}

uint64_t* Mailboxes::counter(int rank, Counter which) const {
  return reinterpret_cast<uint64_t*>(memory_ + kLine * (1 + 2 * rank + which));
}

size_t Mailboxes::box(int rank, uint64_t exchange) const {
  return kLine * (1 + 2 * ranks_) + box_bytes_ * (exchange % kBoxes * ranks_ + rank);
}

void Mailboxes::await_all(int first, int count, Counter which, uint64_t least) {
  require(0 <= first && 0 < count && count <= ranks_ - first, "the ranks are outside the mesh");
  __atomic_store_n(counter(rank_, kRead), taken_, __ATOMIC_RELEASE);
  for (int rank = first; rank < first + count; ++rank) {
    const auto met = [&] {
      return __atomic_load_n(counter(rank, which), __ATOMIC_ACQUIRE) >= least;
    };
    for (bool soon = await(met); !soon; soon = met()) {
      if (__atomic_load_n(reinterpret_cast<uint8_t*>(memory_), __ATOMIC_RELAXED))
        throw std::runtime_error("another rank was lost");
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

size_t Mailboxes::claim() {
  require(posted_ - taken_ < kBoxes, "too many exchanges are open");
  await_all(0, ranks_, kRead, posted_ < kBoxes ? 0 : posted_ + 1 - kBoxes);
  return box(rank_, posted_);
}

void Mailboxes::post() { __atomic_store_n(counter(rank_, kPosted), ++posted_, __ATOMIC_RELEASE); }

size_t Mailboxes::take(int first, int count) {
  require(taken_ < posted_, "no exchange is open");
  await_all(first, count, kPosted, taken_ + 1);
  return box(first, taken_++);
}

void Mailboxes::reduce(Rows x, int rows, int first, int count, Pool& pool) {
  constexpr int kRun = 16;
  const size_t width = x.width, stride = box_bytes_ / sizeof(float);
  require(rows * width <= stride && posted_ == taken_, "the rows do not fit a box");
  const auto each_row = [&](const auto& body) {
    pool.run(ceil_div(rows, kRun), [&](int task, int) {
      for (int row = task * kRun; row < std::min(rows, (task + 1) * kRun); ++row) body(row);
    });
  };
  float* own = reinterpret_cast<float*>(memory_ + claim());
  each_row([&](int row) { std::copy_n(x[row], width, own + row * width); });
  post();
  const float* parts = reinterpret_cast<float*>(memory_ + take(first, count));
  each_row([&](int row) {
    float* sum = x[row];
    const float* part = parts + row * width;
    std::copy_n(part, width, sum);
    for (int rank = 1; rank < count; ++rank)
      for (size_t i = 0; i < width; ++i) sum[i] += part[rank * stride + i];
  });
}

}  // namespace ferrule
