#include "system.h"

#include <sched.h>
#include <sys/mman.h>

#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#if defined(FERRULE_SANITIZE)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

#include <cstdint>
#include <new>
#include <utility>

#include "numbers.h"

namespace ferrule {

// Kernels' last loads may pass the end of a mapping by kOverread. A sanitizer watches what follows.
[[maybe_unused]] constexpr size_t kOverread = 256, kWatched = 64 << 10;

Mapping::Mapping(size_t bytes, Pages pages) : size_(bytes) {
  reserved_ = bytes + 2 * kHugePage;  // room to align, and to read past the end
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  base_ = mmap(nullptr, reserved_, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (base_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<uintptr_t>(base_), kHugePage));
#ifdef __linux__
  madvise(base_, reserved_, pages == kHuge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  ASAN_POISON_MEMORY_REGION(data_ + size_ + kOverread, kWatched);
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(base_, other.base_);
  std::swap(reserved_, other.reserved_);
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

void Mapping::discard() const {
#ifdef __linux__
  if (base_) madvise(base_, reserved_, MADV_DONTNEED);
#else
  if (base_) madvise(base_, reserved_, MADV_FREE);
#endif
}

Mapping::~Mapping() {
  if (!base_) return;
  ASAN_UNPOISON_MEMORY_REGION(data_ + size_ + kOverread, kWatched);
  munmap(base_, reserved_);
}

void pin_thread([[maybe_unused]] int cpu) {
#ifdef __linux__
  if (cpu < 0 || cpu >= CPU_SETSIZE) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
#endif
}

bool request_tiles() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // older headers lack the names
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_dot_product() {
#if defined(__linux__) && defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  int has = 0;
  size_t size = sizeof has;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, nullptr, 0) == 0 && has;
#else
  return false;
#endif
}

}  // namespace ferrule
