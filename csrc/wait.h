// Waiting for another thread or process.
#pragma once

#include <chrono>
#include <thread>

namespace ferrule {

// Spins for the few microseconds between two ops. After that, lets other threads have the core.
// Returns false when the gap is longer than one between two steps.
template <class Condition>
bool await(const Condition& met) {
  for (int spin = 0; spin < 1000; ++spin) {
    if (met()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  while (std::chrono::steady_clock::now() < deadline) {
    if (met()) return true;
    std::this_thread::yield();
  }
  return false;
}

}  // namespace ferrule
