// The file's container: a header, records of 64-bit words, and data. docs/runtime.md describes the format.
#pragma once

#include <cstdlib>
#include <memory>
#include <string_view>
#include <vector>

#include "errors.h"

namespace sg::runtime {

// As in spconv_gs/exporting/file.py.
enum class Kind : int64_t {
  kTarget = 1,
  kLevel = 2,
  kInput = 3,
  kOutput = 4,
  kMemory = 5,
  // On a CPU.
  kTakeCoords = 16,
  kTakeFeatures = 17,
  kVoxelize = 18,
  kReach = 19,
  kMap = 20,
  kConvolve = 21,
  kSum = 22,
  kMaximum = 23,
  kCopyChannels = 24,
  kGiveCoords = 25,
  kGiveFeatures = 26,
  kGiveDense = 27,
  kGivePointRows = 28,
  // On a GPU.
  kBuffers = 48,
  kKernel = 49,
  kStream = 50,
  kPlaces = 51,
  kCounts = 52,
  kLaunch = 53,
  kFill = 54,
  kCopy = 55,
  kSignal = 56,
  kWait = 57,
  kCounted = 58,
};

// Aligned to a cache line, and untouched, so that pages which are never used cost nothing.
class Memory {
 public:
  explicit Memory(int64_t size = 0);
  char* data() const { return data_; }

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };
  std::unique_ptr<void, Free> block_;
  char* data_;
};

// Reads a record's fields in turn. Each read checks its bounds.
class Record {
 public:
  Record(Kind kind, const int64_t* words, int64_t count, std::string_view data)
      : kind(kind), next_(words), end_(words + count), data_(data) {}

  int64_t word();
  int64_t between(int64_t least, int64_t most);
  int64_t below(int64_t count) { return between(0, count - 1); }
  bool flag() { return between(0, 1); }
  double real();
  std::string_view bytes();
  // Null where there are no bytes.
  const float* floats(int64_t count);
  // How many items follow.
  int64_t count() { return between(0, end_ - next_); }
  void finish() const { expect(next_ == end_, "a record is too long"); }

  Kind kind;

 private:
  const int64_t *next_, *end_;
  std::string_view data_;
};

class File {
 public:
  static File read(const char* path);
  static File copy(const void* bytes, size_t size);

  // They point into the file.
  std::vector<Record> records;

 private:
  File(Memory memory, int64_t size);
  Memory memory_;
};

}  // namespace sg::runtime
