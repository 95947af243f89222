// The weights' memory.
#pragma once

#include <cstddef>
#include <vector>

#include "pool.h"
#include "system.h"

namespace ferrule {

// Hands out memory back to back, so that small matrices share huge pages. If the pool's threads are
// on several NUMA nodes, each array is cut among the nodes as a job's tasks are among the threads.
class Arena {
 public:
  explicit Arena(Pool& pool) : pool_(pool) {}

  // Zeroed, and aligned to a cache line. Not for a task to call.
  template <class T>
  T* take(size_t count) {
    return reinterpret_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  struct Chunks {
    std::vector<Mapping> mappings;
    size_t used = 0;  // of the last
  };

  std::byte* take_bytes(size_t bytes);
  void spread(std::byte* data, size_t bytes);

  Pool& pool_;
  Chunks huge_, small_;
};

}  // namespace ferrule
