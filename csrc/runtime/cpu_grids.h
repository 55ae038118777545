// A cloud's voxels and maps on a CPU, made by the kernels of csrc/cpu.
#pragma once

#include <array>

#include "../cpu/api.h"
#include "plan.h"

namespace sg::runtime {

// Of a kernel's result.
inline void check_memory(int failed) {
  if (failed) throw std::bad_alloc();
}

struct Release {
  void operator()(sg_sites* sites) const { sg_sites_free(sites); }
  void operator()(sg_found* found) const { sg_found_free(found); }
};

// For each column of coordinates, the one that it is taken from.
using Columns = std::array<int64_t, kMostAxes + 1>;

struct Voxelizer {
  int64_t columns, channels;
  // Or 0, for all of them.
  int64_t most_per_voxel;
  // Whether points outside the bounds are left out. Otherwise they are an error.
  bool crops;
  // For each axis of the voxels: the points' column, and `floor((point - origin) / size)`. With `crops` that lies from
  // 0 up to `bound`, and otherwise the point lies within `bound` of 0.
  struct Axis {
    int64_t column;
    float origin, size, bound;
  } axes[kMostAxes];
};

class Grid {
 public:
  // Each checks the level, and returns its rows.
  int64_t take(const Interface& interface, const Level& level, const int32_t* given, int64_t rows, const Columns& from);
  int64_t reach(const Interface& interface, const Level& level, const Grid& source, const sg_window& window);
  // `point_rows` gets each point's row, or -1.
  int64_t voxelize(const Interface& interface, const Voxelizer& voxelizer, const float* points,
                   std::vector<int32_t>& point_rows);

  sg_coords coords() const { return {values.data(), int64_t(values.size()) / (axes_ + 1), axes_, 1}; }

  std::vector<int64_t> values;
  std::unique_ptr<sg_sites, Release> sites;

 private:
  void measure(int64_t axes);
  sg_box extents() const;
  int64_t index(const Interface& interface, const Level& level);

  int64_t axes_ = 0;
  Box box_{};
};

// The mean of the last columns of each voxel's first points, summed in float64.
void average(const Voxelizer& voxelizer, const float* points, const std::vector<int32_t>& point_rows, int64_t rows,
             float* features);

class Map {
 public:
  void search(const sg_pool& pool, const Grid& sources, const Grid& targets, const sg_window& window, bool symmetric);
  // One offset, at which each row reads itself.
  void make_identity(int64_t rows);

  sg_pairs pairs{};

 private:
  std::unique_ptr<sg_found, Release> found_;
  std::vector<int32_t> rows_;
  std::vector<int64_t> starts_;
};

}  // namespace sg::runtime
