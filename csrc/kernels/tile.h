// What kernels share: tile sizes, scratch memory, and loops over rows.
#pragma once

#include "ops.h"
#include "vec.h"

namespace ferrule::FERRULE_ISA {

// Tiles are compiled for 1, 2, 3 and every even number of rows. A padding row's result is dropped.
constexpr int tile_height(int rows) { return rows <= 3 ? rows : round_up(rows, 2); }

// A short tile has registers to spare, and takes up to `most` vectors in one pass.
constexpr int tile_vecs(int height, int most) {
  while (most > kTileVecs && most * (height + 1) > kTileRows * kTileVecs) most /= 2;
  return most;
}

// Calls body.operator()<R>() with the height R that holds `rows`.
template <int kMost = kTileRows, int R = 1, class Body>
INLINE void with_height(int rows, const Body& body) {
  if constexpr (R < kMost) {
    if (rows > R) return with_height<kMost, tile_height(R + 1)>(rows, body);
  }
  body.template operator()<R>();
}

// Cuts arrays out of scratch memory. From null, it measures how much they take.
class Carver {
 public:
  explicit Carver(std::byte* memory = nullptr) : base_(reinterpret_cast<uintptr_t>(memory)) {}
  Carver(const Context& context, int thread) : Carver(context.own + thread * context.own_bytes) {}

  template <class T>
  T* take(size_t count) {
    const size_t at = bytes_;
    bytes_ += round_up(count * sizeof(T), 64);
    return reinterpret_cast<T*>(base_ + at);
  }
  size_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  size_t bytes_ = 0;
};

// Calls body(row), or body(row, thread), for each row. A few rows are not worth a barrier.
template <class Body>
void for_rows(const Context& context, int rows, const Body& body) {
  const int each = rows <= 4 ? rows : 1;
  context.pool->run(each ? rows / each : 0, [&](int task, int thread) {
    for (int row = task * each; row < (task + 1) * each; ++row) {
      if constexpr (requires { body(row); })
        body(row);
      else
        body(row, thread);
    }
  });
}

}  // namespace ferrule::FERRULE_ISA
