#include "pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>

#include "require.h"
#include "system.h"
#include "wait.h"

namespace ferrule {
namespace {

constexpr int kGroup = 8;               // what reports to one counter
constexpr int kMostInStretch = 0xFFFF;  // what a Taken can count
constexpr uint32_t kRefresh = 1 << 16;  // jobs; far fewer than it takes their numbers to wrap

}  // namespace

Pool::Pool(const std::vector<int>& cpus, const std::vector<int>& nodes)
    : stretches_(cpus.size()), counters_(cpus.size()) {
  require(nodes.empty() || nodes.size() == cpus.size(), "each thread needs a node");
  for (int thread = 1; thread < std::ssize(nodes); ++thread)
    if (nodes[thread] != nodes[thread - 1]) node_ends_.push_back(thread);
  node_ends_.push_back(threads());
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
  ++posted_;
  posted_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

int Pool::threads() const { return static_cast<int>(stretches_.size()); }

int Pool::nodes() const { return static_cast<int>(node_ends_.size()); }

// Rounded up, so that the caller's stretch is never empty.
int Pool::stretch_start(int count, int stretch) const {
  return static_cast<int>((int64_t{count} * stretch + threads() - 1) / threads());
}

// Orders the tasks by node, then by run, then by their place in the run.
int Pool::in_node_order(int index, int count, int period) const {
  const int runs = count / period;
  for (int node = 0, begin = 0;; ++node) {
    const int end = stretch_start(period, node_ends_[node]), own = index - runs * begin;
    if (index < runs * end) return own / (end - begin) * period + begin + own % (end - begin);
    begin = end;
  }
}

void Pool::dispatch(int count, const void* closure, Call call) {
  if (log) return run_logged(count, closure, call);
  if (count <= 1 || workers_.empty()) {
    for (int index = 0; index < count; ++index) call(closure, index, 0);
    return;
  }
  for (int first = 0, part; first < count; first += part) {
    part = std::min(count - first, kMostInStretch * threads());
    post(part, first, closure, call, kStealing);
  }
}

void Pool::run_logged(int count, const void* closure, Call call) {
  using Clock = std::chrono::steady_clock;
  std::vector<double>& seconds = log->jobs.emplace_back(log->op, count).second;
  auto began = Clock::now();
  for (int index = 0; index < count; ++index) {
    call(closure, index, static_cast<int>(int64_t{index} * threads() / count));
    const auto ended = Clock::now();
    seconds[index] = std::chrono::duration<double>(ended - began).count();
    began = ended;
  }
}

void Pool::post(int count, int first, const void* closure, Call call, Stealing stealing) {
  const ParallelFor job{posted_.load(std::memory_order_relaxed) + 1, static_cast<uint32_t>(count),
                        stealing == kStealing};
  closure_ = closure;
  call_ = call;
  first_ = first;
  due_ += count;
  job_.store(job, std::memory_order_release);
  posted_ = job.number;
  posted_.notify_all();
  work(job, 0);
  // The caller alone looks at every stretch, in case all who would take from one are off their
  // cores. It does so only while it has to wait anyway.
  const auto ended = [&] { return done_.load(std::memory_order_acquire) == due_; };
  for (int stretch = 1; job.stealing && stretch < threads() && !ended(); ++stretch)
    drain(job, stretch, 0);
  while (!await(ended)) continue;
  // A stretch that stayed empty until the numbers wrapped would seem to be of a later job.
  if (job.number % kRefresh == 0)
    post(threads(), 0, nullptr, [](const void*, int, int) {}, kStealing);
}

// A thread helps the others of its group, then the one in its own place in each other group. So
// slow cores get help whether they lie together or apart, and few threads contend for a stretch.
void Pool::work(ParallelFor job, int thread) {
  if (stretch_start(job.count, thread) == stretch_start(job.count, thread + 1)) return;
  if (!drain(job, thread, thread) || !job.stealing) return;
  const auto help = [&](int distance) {
    return (thread ^ distance) >= threads() || drain(job, thread ^ distance, thread);
  };
  for (int distance = 1; distance < kGroup; ++distance)
    if (!help(distance)) return;
  for (int distance = kGroup; distance < 2 * threads(); distance += kGroup)
    if (!help(distance)) return;
}

// Runs what is left of a stretch. Returns false if the job turns out to have ended.
bool Pool::drain(ParallelFor job, int stretch, int thread) {
  if (job_.load(std::memory_order_relaxed).number != job.number) return false;
  const int begin = stretch_start(job.count, stretch), end = stretch_start(job.count, stretch + 1);
  if (begin == end) return true;
  int done = 0;
  for (Taken seen = stretches_[stretch].load(std::memory_order_relaxed);;) {
    if (static_cast<int32_t>(seen.job - job.number) > 0) return false;
    Taken next = seen.job == job.number ? seen : Taken{job.number, 0, 0};
    if (next.front + next.back == end - begin) break;
    const int index = stretch == thread ? begin + next.front++ : end - ++next.back;
    if (!stretches_[stretch].compare_exchange_weak(seen, next, std::memory_order_relaxed)) continue;
    call_(closure_, first_ + index, thread);
    ++done;
    seen = next;
  }
  if (done) report(job, stretch, done);
  return true;
}

// A combining tree: whoever completes a group clears its counter and reports for all of it.
void Pool::report(ParallelFor job, int stretch, int done) {
  for (int width = kGroup, level = 0; width < threads(); width *= kGroup) {
    const int group = stretch / width, end = std::min(threads(), (group + 1) * width);
    const int all = stretch_start(job.count, end) - stretch_start(job.count, group * width);
    std::atomic<int>& counter = counters_[level + group];
    if (counter.fetch_add(done, std::memory_order_acq_rel) + done < all) return;
    counter.store(0, std::memory_order_relaxed);
    done = all;
    level += (threads() + width - 1) / width;
  }
  done_.fetch_add(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  for (uint32_t seen = 0;;) {
    if (!await([&] { return posted_.load() != seen; })) posted_.wait(seen);
    seen = posted_.load();
    if (closing_) return;
    work(job_.load(std::memory_order_acquire), thread);
  }
}

}  // namespace ferrule
