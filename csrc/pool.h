// The threads that kernels run on.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <utility>
#include <vector>

namespace ferrule {

// The time of each task of each job, and the op that posted the job.
struct TaskLog {
  int op = 0;
  std::vector<std::pair<int, std::vector<double>>> jobs;
};

// Each thread starts on its own stretch of the tasks, so that it reads memory in one stream, and
// then takes from the far end of a few others'. A job ends when its tasks do: it never waits for a
// thread that holds none, such as one that the front end has pushed off its core.
//
// However many threads there are, posting a job writes one cache line, and at most eight stretches
// or groups of them report to one counter.
class Pool {
 public:
  // One thread for each entry of `cpus`, pinned to that CPU unless it is negative. The first is the
  // caller's. `nodes` has each thread's NUMA node, with a node's threads together, or is empty.
  explicit Pool(const std::vector<int>& cpus, const std::vector<int>& nodes = {});
  ~Pool();

  int threads() const;
  int nodes() const;

  // Calls task(index, thread) for each index below count. Tasks do not throw.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, &task, call<Task>);
  }

  // The same for tasks that pass over weights: each run of `period` tasks goes through one matrix
  // from end to end. A node's threads start on the part of every run that lies on their node.
  template <class Task>
  void run_by_node(int count, int period, const Task& task) {
    if (nodes() == 1 || count <= period || count % period) return run(count, task);
    run(count, [&](int index, int thread) { task(in_node_order(index, count, period), thread); });
  }

  // Calls task(thread, thread) on each thread, and so does wait for all of them.
  template <class Task>
  void run_on_each(const Task& task) {
    post(threads(), 0, &task, call<Task>, kNoStealing);
  }

  // While this is set, the caller runs every task itself and times it.
  TaskLog* log = nullptr;

 private:
  using Call = void (*)(const void*, int, int);
  enum Stealing { kStealing, kNoStealing };

  struct alignas(8) ParallelFor {
    uint32_t number;
    uint32_t count : 31, stealing : 1;
  };
  // How many of a stretch's tasks have been taken from each end, in the job of this number. The
  // first thread to take one in a later job resets it.
  struct alignas(8) Taken {
    uint32_t job;
    uint16_t front, back;
  };
  template <class T>
  struct alignas(128) Padded : std::atomic<T> {};

  template <class Task>
  static void call(const void* closure, int index, int thread) {
    (*static_cast<const Task*>(closure))(index, thread);
  }

  void dispatch(int count, const void* closure, Call call);
  void run_logged(int count, const void* closure, Call call);
  void post(int count, int first, const void* closure, Call call, Stealing stealing);
  int stretch_start(int count, int stretch) const;
  int in_node_order(int index, int count, int period) const;
  void work(ParallelFor job, int thread);
  bool drain(ParallelFor job, int stretch, int thread);
  void report(ParallelFor job, int stretch, int done);
  void serve(int thread);
  void close();

  std::vector<Padded<Taken>> stretches_;
  std::vector<Padded<int>> counters_;  // tasks done in each group of stretches, level by level
  std::vector<int> node_ends_;         // the thread after each node's last
  std::vector<std::thread> workers_;

  alignas(128) std::atomic<ParallelFor> job_{};
  std::atomic<uint32_t> posted_{0};  // the job's number again, in a word that a thread can sleep on
  std::atomic<bool> closing_{false};
  // A thread reads these only while it holds a task, so one that is late from the last job is safe.
  const void* closure_ = nullptr;
  Call call_ = nullptr;
  int first_ = 0;
  uint32_t due_ = 0;  // the tasks of all jobs so far

  alignas(128) std::atomic<uint32_t> done_{0};
};

}  // namespace ferrule
