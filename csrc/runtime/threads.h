// A context's own threads, behind the entry that the CPU's kernels expect of OpenMP.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

#include "../cpu/api.h"

namespace sg::runtime {

class Threads {
 public:
  explicit Threads(int count) {
    try {
      for (int left = count ? count : processors(); left > 1; left--) helpers_.emplace_back([this] { help(); });
    } catch (...) {
      stop();
      throw;
    }
  }
  ~Threads() { stop(); }

  // For kernels that the calling thread runs, until it takes another's pool.
  sg_pool pool() {
    current_ = this;
    const auto parallel = [](void (*work)(void*), void* data, unsigned, unsigned) { current_->run(work, data); };
    return {parallel, nullptr, int64_t(helpers_.size()) + 1};
  }

 private:
  static int processors() {
#ifdef __linux__
    if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    return std::thread::hardware_concurrency();
  }

  void run(void (*work)(void*), void* data) {
    work_ = work, data_ = data, working_ = helpers_.size();
    announce([&] { round_++; });
    work(data);
    await([&] { return working_ == 0; });
  }

  void help() {
    for (uint64_t done = 0;; done++) {
      await([&] { return round_ > done; });
      if (!work_) return;
      work_(data_);
      if (--working_ == 0) announce([] {});
    }
  }

  void stop() {
    work_ = nullptr;
    announce([&] { round_++; });
    for (std::thread& helper : helpers_) helper.join();
  }

  template <class Change>
  void announce(Change change) {
    const std::lock_guard<std::mutex> lock(mutex_);
    change();
    changed_.notify_all();
  }

  // Within a run the next kernel comes sooner than a sleeping thread would wake.
  template <class Condition>
  void await(Condition holds) {
    const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
    while (!holds()) {
      std::this_thread::yield();
      if (std::chrono::steady_clock::now() < until) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      changed_.wait(lock, holds);
    }
  }

  static inline thread_local Threads* current_;
  void (*work_)(void*) = nullptr;
  void* data_ = nullptr;
  std::atomic<uint64_t> round_{0}, working_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::thread> helpers_;
};

}  // namespace sg::runtime
