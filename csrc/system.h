// What the native code needs from the operating system: memory, pinned threads, CPU features.
#pragma once

#include <cstddef>

namespace ferrule {

constexpr size_t kHugePage = size_t{2} << 20;

// Zeroed address space. Memory is committed when it is first touched.
class Mapping {
 public:
  enum Pages { kSmall, kHuge };

  Mapping() = default;
  Mapping(size_t bytes, Pages pages);
  Mapping(Mapping&& other) noexcept { *this = static_cast<Mapping&&>(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  // Gives the memory back, and keeps the addresses. The contents are lost.
  void discard() const;

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  void* base_ = nullptr;
  size_t reserved_ = 0;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

// Keeps the calling thread on one CPU, where the system allows that.
void pin_thread(int cpu);

// Asks that all of the process's threads may use AMX tiles. Without leave, the first use is fatal.
bool request_tiles();

// Whether this is an Arm CPU with the byte dot product.
bool has_dot_product();

}  // namespace ferrule
