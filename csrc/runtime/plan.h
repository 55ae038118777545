// What a file says for any target: its levels, inputs and outputs, and the checks of a cloud against them.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "file.h"

namespace sg::runtime {

constexpr int kMostAxes = 4;

// Inclusive bounds on each column of coordinates, the sample first.
struct Box {
  int64_t low[kMostAxes + 1], high[kMostAxes + 1];
};

struct Level {
  int64_t number, capacity;
  // Zero where there is no bound.
  int64_t samples, shape[kMostAxes];
};

class Interface {
 public:
  // Takes its own records from the front.
  explicit Interface(std::vector<Record>& records);
  Interface(const Interface&) = delete;

  void check_rows(const Level& level, int64_t rows) const;
  // That its sites have 64-bit keys and 32-bit coordinates.
  void check_size(const Level& level, const Box& box) const;
  // That too, and that given voxels lie within the level's bounds.
  void check_bounds(const Level& level, const Box& box) const;
  [[noreturn]] void refuse_duplicates() const;
  [[noreturn]] void refuse_points() const;

  int64_t axes, working_bytes;
  // Whether level 0 holds points, whose voxels are level 1.
  bool takes_points;
  std::vector<Level> levels;
  std::vector<sg_tensor> inputs, outputs;
  sg_description description;

 private:
  sg_tensor tensor(Record& record);

  std::deque<std::string> names_;
  std::vector<int64_t> capacities_;
};

// For so many rows, or for all of a fixed shape.
inline int64_t bytes_of(const sg_tensor& tensor, const std::vector<int64_t>& rows) {
  return tensor.level < 0 ? tensor.bytes : tensor.bytes / tensor.shape[0] * rows[tensor.level];
}

struct Call {
  const void* const* inputs;
  void* const* outputs;
  void* stream;
  // Of each level. The first is given, and a run finds the others.
  std::vector<int64_t>& rows;
};

class Context {
 public:
  virtual ~Context() = default;
  virtual void run(const Call& call) = 0;
  virtual void wait() {}
};

// A target's records, checked and ready. It must outlive its contexts.
class Program {
 public:
  virtual ~Program() = default;
  virtual std::unique_ptr<Context> context(int threads) const = 0;
};

std::unique_ptr<Program> cpu_program(const Interface& interface, File file);
std::unique_ptr<Program> gpu_program(const Interface& interface, File file, int device);

}  // namespace sg::runtime
