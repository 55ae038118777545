// Threads, scratch memory, and the boundary that no exception may cross.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "api.h"

namespace sg {

// Touching fresh memory one small page at a time can cost as much as the arithmetic that fills it.
template <class T>
void prefer_huge_pages([[maybe_unused]] T* values, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = uintptr_t{1} << 21;
  const uintptr_t first = (reinterpret_cast<uintptr_t>(values) + kPage - 1) & -kPage;
  const uintptr_t end = reinterpret_cast<uintptr_t>(values + count) & -kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Uninitialised, and aligned to a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : values_(static_cast<T*>(operator new(count * sizeof(T), kAlignment))) {
    prefer_huge_pages(values_, count);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { operator delete(values_, kAlignment); }
  operator T*() const { return values_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* values_;
};

// Runs `make_worker()` once on each thread, and the worker on each task that the thread takes. Tasks write to places
// of their own, so a result never depends on which thread took which.
template <class MakeWorker>
void run_workers(const sg_pool& pool, int64_t tasks, MakeWorker make_worker) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  auto work = [&] {
    try {
      auto worker = make_worker();
      for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) worker(task);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  };
  // Always the whole pool, as OpenMP ends the threads that a smaller team leaves out.
  if (pool.parallel && pool.threads > 1 && tasks > 1) {
    pool.parallel([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, pool.threads, 0);
  } else {
    work();
  }
  if (failed) throw std::bad_alloc();
}

template <class Task>
void run_tasks(const sg_pool& pool, int64_t tasks, Task task) {
  run_workers(pool, tasks, [&] { return task; });
}

template <class Body>
int guarded(Body body) {
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

}  // namespace sg
