// Running numbered tasks on XLA's thread pool, at the widest vectors that the CPU has.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace cbopt {

// `flatten` inlines a task into each of these, and so compiles it once for each instruction set.
template <typename Task>
__attribute__((flatten)) void RunBaseline(const Task& task, int64_t index) {
  task(index);
}

#if defined(__x86_64__)
template <typename Task>
__attribute__((flatten, target("avx2"))) void RunAvx2(const Task& task, int64_t index) {
  task(index);
}

template <typename Task>
__attribute__((flatten, target("avx512f,avx512bw,avx512vl"))) void RunAvx512(const Task& task,
                                                                             int64_t index) {
  task(index);
}
#endif

template <typename Task>
void RunWidest(const void* erased, int64_t index) {
  const Task& task = *static_cast<const Task*>(erased);
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return RunAvx512(task, index);
  }
  if (__builtin_cpu_supports("avx2")) return RunAvx2(task, index);
#endif
  RunBaseline(task, index);
}

// The caller takes tasks too, and then waits only for those that are already running. It never
// waits for a thread to become free, so concurrent calls on a full pool cannot deadlock.
inline void RunTasks(xla::ffi::ThreadPool& pool, int64_t count, const void* task,
                     void (*run)(const void*, int64_t)) {
  struct Progress {
    std::atomic<int64_t> taken{0}, finished{0};
  };
  // Shared, since a thread may start after the call has returned. It then finds no task left.
  auto progress = std::make_shared<Progress>();
  auto work = [=] {
    for (int64_t index; (index = progress->taken.fetch_add(1)) < count;) {
      run(task, index);
      progress->finished.fetch_add(1);
    }
  };
  // Whether subnormals are flushed is set per thread, and must not depend on who takes a task.
  std::fenv_t callers;
  std::fegetenv(&callers);
  for (int64_t threads = std::min(count, pool.num_threads()); threads > 1; --threads) {
    pool.Schedule([work, callers] {
      std::fenv_t own;
      std::fegetenv(&own);
      std::fesetenv(&callers);
      work();
      std::fesetenv(&own);
    });
  }
  work();
  while (progress->finished.load() < count) std::this_thread::yield();
}

// Calls task(0), ..., task(count - 1) in any order, and returns when all are done.
template <typename Task>
void ParallelFor(xla::ffi::ThreadPool& pool, int64_t count, const Task& task) {
  RunTasks(pool, count, &task, RunWidest<Task>);
}

}  // namespace cbopt
