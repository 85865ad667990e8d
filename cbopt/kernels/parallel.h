// Running numbered tasks on XLA's thread pool. Only kernels.cc includes this.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <memory>
#include <thread>

#include "call.h"
#include "xla/ffi/api/ffi.h"

// The caller takes tasks too, and then waits only for those that are already running. It never
// waits for a thread to become free, so concurrent calls on a full pool cannot deadlock.
void cbopt::RunTasks(void* erased, int64_t count, const void* task,
                     void (*run)(const void*, int64_t)) {
  if (count == 1) return run(task, 0);
  auto& pool = *static_cast<xla::ffi::ThreadPool*>(erased);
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
