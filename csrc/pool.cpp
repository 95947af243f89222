#include "pool.h"

#include <system_error>

#include "system.h"
#include "wait.h"

namespace ferrule {

Pool::Pool(const std::vector<int>& cpus) : stretches_(cpus.size()) {
  try {
    for (int thread = 1; thread < threads(); ++thread) {
      workers_.emplace_back([this, thread, cpu = cpus[thread]] {
        pin_thread(cpu);
        serve(thread);
      });
    }
  } catch (const std::system_error& error) {
    close();  // Destroying a running thread would abort the process.
    throw std::system_error(error.code(), "cannot start so many threads");
  }
}

Pool::~Pool() { close(); }

void Pool::close() {
  closing_ = true;
  ++jobs_;
  jobs_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

int Pool::threads() const { return static_cast<int>(stretches_.size()); }

void Pool::dispatch(int count, const void* closure, Call call) {
  if (count <= 1 || workers_.empty()) {
    for (int index = 0; index < count; ++index) call(closure, index, 0);
    return;
  }
  // A thread reads these only while it holds a task, so one that is late from the last job is safe.
  closure_ = closure;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const uint64_t shares = stretches_.size();
  for (uint64_t share = 0; share < shares; ++share) {
    const uint64_t begin = count * share / shares, end = count * (share + 1) / shares;
    stretches_[share].bounds.store(end << 32 | begin, std::memory_order_release);
  }
  ++jobs_;
  jobs_.notify_all();
  drain(0);
  while (!await([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) continue;
}

void Pool::drain(int thread) {
  int done = 0;
  for (int distance = 0; distance < threads(); ++distance) {
    std::atomic<uint64_t>& bounds = stretches_[(thread + distance) % threads()].bounds;
    uint64_t seen = bounds.load(std::memory_order_relaxed);
    while (static_cast<uint32_t>(seen) < seen >> 32) {
      const uint64_t rest = distance == 0 ? seen + 1 : seen - (uint64_t{1} << 32);
      if (!bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
      call_(closure_, static_cast<int>(distance == 0 ? seen : rest >> 32), thread);
      ++done;
      seen = rest;
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  for (uint32_t seen = 0;;) {
    if (!await([&] { return jobs_.load() != seen; })) jobs_.wait(seen);
    seen = jobs_.load();
    if (closing_) return;
    drain(thread);
  }
}

}  // namespace ferrule
