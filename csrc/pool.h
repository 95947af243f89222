// The threads that kernels run on.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace ferrule {

// Each thread starts on its own stretch of the tasks, so that it reads memory in one stream, and
// then takes from the far end of the others'. A job ends when its tasks do: it never waits for a
// thread that holds none, such as one that the front end has pushed off its core.
class Pool {
 public:
  // One thread for each entry, pinned to that CPU unless it is negative. The first is the caller's.
  explicit Pool(const std::vector<int>& cpus);
  ~Pool();

  int threads() const;

  // Calls task(index, thread) for each index below count. Tasks do not throw.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, &task, [](const void* closure, int index, int thread) {
      (*static_cast<const Task*>(closure))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(128) Stretch {
    std::atomic<uint64_t> bounds{0};  // the next task, and above it the end
  };

  void dispatch(int count, const void* closure, Call call);
  void close();
  void drain(int thread);
  void serve(int thread);

  std::vector<Stretch> stretches_;
  std::vector<std::thread> workers_;
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> closing_{false};
  alignas(128) std::atomic<uint32_t> jobs_{0};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace ferrule
