// The thread pool's promises, for test_pool.py. It prints the first that is broken.
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "arena.h"
#include "pool.h"

using namespace ferrule;

#define CHECK(condition) \
  if (!(condition))      \
  std::printf("line %d: %s\n", __LINE__, #condition), std::fflush(stdout), _exit(1)

// Plain counters, so that ThreadSanitizer sees any two tasks or jobs that are not ordered.
void each_task_runs_once(Pool& pool, int count, int period) {
  std::vector<int> runs(count), by_thread(pool.threads());
  pool.run_by_node(count, period,
                   [&](int index, int thread) { ++runs[index], ++by_thread[thread]; });
  CHECK(std::ranges::count(runs, 1) == count);
}

void each_thread_runs_its_own(Pool& pool) {
  std::vector<pthread_t> ids(pool.threads());
  pool.run_on_each([&](int index, int thread) {
    CHECK(index == thread);
    ids[index] = pthread_self();
  });
  std::ranges::sort(ids);
  CHECK(std::ranges::adjacent_find(ids) == ids.end());
}

// With a log, each task is told the thread whose stretch it is in.
void nodes_start_on_their_part_of_each_matrix() {
  Pool pool(std::vector<int>(8, -1), {0, 0, 0, 0, 0, 0, 1, 1});
  TaskLog log;
  pool.log = &log;
  pool.run_by_node(5 * 48, 48,
                   [&](int index, int thread) { CHECK((thread < 6) == (index % 48 < 36)); });
  CHECK(log.jobs.size() == 1 && log.jobs[0].second.size() == 5 * 48);
}

void spreading_an_array_spoils_no_other() {
  Pool pool({-1, -1, -1}, {0, 0, 1});
  Arena arena(pool);
  std::vector<std::pair<char*, size_t>> arrays;
  for (size_t bytes : {100, 5000, 17 << 20, 70001, 17 << 20, 64}) {
    char* data = arrays.emplace_back(arena.take<char>(bytes), bytes).first;
    CHECK(data[0] == 0 && data[bytes - 1] == 0);
    data[0] = data[bytes - 1] = 1;
  }
  for (auto [data, bytes] : arrays) CHECK(data[0] == 1 && data[bytes - 1] == 1);
}

std::atomic<int> stopped;
std::atomic<bool> released;

// A signal handler holds every worker, as if it had lost its core.
void jobs_end_without_the_workers(Pool& pool) {
  std::vector<pthread_t> ids(pool.threads());
  pool.run_on_each([&](int thread, int) { ids[thread] = pthread_self(); });
  stopped = 0, released = false;
  signal(SIGUSR1, [](int) {
    for (++stopped; !released;) usleep(1000);
    --stopped;
  });
  for (int thread = 1; thread < pool.threads(); ++thread) pthread_kill(ids[thread], SIGUSR1);
  while (stopped < pool.threads() - 1) usleep(1000);
  // Past the number of jobs after which the pool refreshes its stretches.
  for (int job = 0; job < 70000; ++job) each_task_runs_once(pool, job % 1000 ? 2 : 300, 1);
  released = true;
  while (stopped) usleep(1000);
}

int main() {
  std::mt19937 random(0);
  for (int threads : {1, 2, 7, 64, 75}) {
    std::vector<int> nodes(threads);
    for (int thread = 0; thread < threads; ++thread) nodes[thread] = 3 * thread / threads;
    Pool pool(std::vector<int>(threads, -1), nodes);
#ifndef __SANITIZE_THREAD__  // It holds a signal back from a thread that is asleep.
    jobs_end_without_the_workers(pool);
#endif
    for (int job = 0; job < 400; ++job) {
      const int period = 1 + random() % (job % 2 ? 5 : 60);
      each_task_runs_once(pool, random() % 9 * period, period);
      if (job % 50 == 0) each_thread_runs_its_own(pool);
    }
    each_task_runs_once(pool, 140000, 1);  // on two threads, more than one job can hold
  }
  nodes_start_on_their_part_of_each_matrix();
  spreading_an_array_spoils_no_other();
}
