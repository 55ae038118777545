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

// On Windows, GCC aligns the stack to 16 bytes and then moves wider vectors there as if they were aligned.
#if defined(_WIN32) && defined(__AVX__) && !defined(__clang__)
#define SG_ASSEMBLE_AS(aligned, unaligned) \
  __asm__(".macro " #aligned " operands:vararg\n" #unaligned " \\operands\n.endm");
SG_ASSEMBLE_AS(vmovaps, vmovups)
SG_ASSEMBLE_AS(vmovapd, vmovupd)
SG_ASSEMBLE_AS(vmovdqa, vmovdqu)
SG_ASSEMBLE_AS(vmovdqa32, vmovdqu32)
SG_ASSEMBLE_AS(vmovdqa64, vmovdqu64)
#endif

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

// Always the whole pool, as OpenMP ends the threads that a smaller team leaves out.
template <class Work>
void on_each_thread(const sg_pool& pool, Work& work) {
  // The runtime's ident_t, with the flag for a caller in C.
  static const struct {
    int32_t reserved, flags, unused[2];
    const char* source;
  } place{0, 2, {}, ";unknown;unknown;0;0;;"};
  if (pool.parallel) {
    pool.parallel([](void* data) { (*static_cast<Work*>(data))(); }, &work, pool.threads, 0);
  } else if (pool.fork_call) {
    pool.fork_call(&place, 1, [](int32_t*, int32_t*, void* data) { (*static_cast<Work*>(data))(); }, &work);
  } else {
    work();
  }
}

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
  if (pool.threads > 1 && tasks > 1) {
    on_each_thread(pool, work);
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
