#include "rates.h"

#include <algorithm>
#include <chrono>

#include "require.h"
#include "system.h"

namespace ferrule {
namespace {

// The best of several rounds, since whatever else runs can only slow one down.
template <class Task>
double best_tasks_per_s(Pool& pool, int count, const Task& task) {
  using Clock = std::chrono::steady_clock;
  Clock::duration best = Clock::duration::max();
  for (int round = 0; round < 8; ++round) {
    const auto began = Clock::now();
    pool.run(count, task);
    best = std::min(best, Clock::now() - began);
  }
  return count / std::chrono::duration<double>(best).count();
}

double arithmetic_rate(double (*loop)(int), Pool& pool) {
  constexpr int kSteps = 1 << 14;
  return loop(kSteps) *
         best_tasks_per_s(pool, 64 * pool.threads(), [&](int, int) { loop(kSteps); });
}

}  // namespace

double read_rate(const Peaks& loops, Pool& pool, size_t bytes) {
  constexpr size_t kPiece = 2 << 20;
  require(0 < bytes && bytes < size_t{1} << 40, "the stream's size is out of range");
  const int pieces = static_cast<int>(ceil_div(bytes, kPiece));
  const Mapping memory(pieces * kPiece, Mapping::kHuge);
  // Distinct values: a hypervisor may back equal pages with one frame, which then sits in cache.
  pool.run(pieces, [&](int piece, int) {
    auto* words = reinterpret_cast<uint64_t*>(memory.data());
    for (size_t i = piece * kPiece / 8; i < (piece + 1) * kPiece / 8; ++i)
      words[i] = i * 0x9E3779B97F4A7C15;
  });
  return kPiece * best_tasks_per_s(pool, pieces, [&](int piece, int) {
           loops.read(memory.data() + piece * kPiece, kPiece);
         });
}

std::pair<double, double> arithmetic_rates(const Peaks& loops, Pool& pool) {
  return {arithmetic_rate(loops.multiply_floats, pool),
          arithmetic_rate(loops.multiply_integers, pool)};
}

}  // namespace ferrule
