#include "arena.h"

#include <algorithm>
#include <utility>

#include "numbers.h"

namespace ferrule {

constexpr size_t kSmallPage = 4096;

std::byte* Arena::take_bytes(size_t bytes) {
  bytes = round_up(bytes, 64);
  // A page lies on one node, so a node's part of an array has to be several pages long.
  const bool is_small = pool_.nodes() > 1 && bytes < 4 * kHugePage * pool_.nodes();
  auto& [mappings, used] = is_small ? small_ : huge_;
  if (mappings.empty() || used + bytes > mappings.back().size()) {
    mappings.emplace_back(std::max(bytes, 256 * kHugePage),
                          is_small ? Mapping::kSmall : Mapping::kHuge);
    used = 0;
  }
  std::byte* data = mappings.back().data() + std::exchange(used, used + bytes);
  if (pool_.nodes() > 1 && bytes > kSmallPage) spread(data, bytes);
  return data;
}

// A page goes to the node of the thread that first writes it. Unlike mbind, that needs no privilege
// in a container, splits no mapping, and yields to a policy that the user set with numactl.
void Arena::spread(std::byte* data, size_t bytes) {
  const size_t pages = ceil_div(bytes, kSmallPage), threads = pool_.threads();
  pool_.run_on_each([&](int thread, int) {
    for (size_t page = pages * thread / threads; page < pages * (thread + 1) / threads; ++page)
      data[page * kSmallPage] = std::byte{0};
  });
}

}  // namespace ferrule
