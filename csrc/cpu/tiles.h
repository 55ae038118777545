// Products of a few rows at once, whose sums stay in registers. Rows are read through pointers, never from a copy.
#pragma once

#include <algorithm>

#include "vectors.h"

namespace sg {

// One offset's pairs within a task, and where their operands lie.
struct Products {
  const float* features;
  int64_t stride, in_channels;
  const float* weights;  // [in_channels, panel]
  float* sums;           // [rows, panel]
  int64_t first_row;
};

// `upcoming` are the sources of the tile after this one, which are fetched meanwhile, as is a share of `later_weights`.
template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Products& p, const int32_t* sources, const int32_t* targets,
                                             const int32_t* upcoming, const float* later_weights) {
  constexpr int kFloats = Vectors * kLanes, kUpcomingRows = tile_rows(Vectors);
  const float* rows[Rows];
  Vector sums[Rows][Vectors];
  SG_UNROLLED for (int r = 0; r < Rows; r++) {
    rows[r] = p.features + sources[r] * p.stride;
    const float* at = p.sums + (targets[r] - p.first_row) * kFloats;
    SG_UNROLLED for (int v = 0; v < Vectors; v++)
      sums[r][v] = load(at + v * kLanes);
  }
  const float* weights = p.weights;
  // Loops that are known to run let the compiler keep the sums in registers from start to end.
  int64_t k = 0;
  do {
    SG_UNROLLED for (int r = 0; r < kUpcomingRows; r++)
      __builtin_prefetch(p.features + upcoming[r] * p.stride + k);
    const int64_t end = std::min(k + kLineFloats, p.in_channels);
    do {
      Vector w[Vectors];
      SG_UNROLLED for (int v = 0; v < Vectors; v++)
        w[v] = load(weights + v * kLanes);
      __builtin_prefetch(later_weights + k * kLineFloats, 0, 2);
      SG_UNROLLED for (int r = 0; r < Rows; r++) {
        SG_UNROLLED for (int v = 0; v < Vectors; v++)
          sums[r][v] += rows[r][k] * w[v];
      }
      weights += kFloats;
    } while (++k < end);
  } while (k < p.in_channels);
  SG_UNROLLED for (int r = 0; r < Rows; r++) {
    float* at = p.sums + (targets[r] - p.first_row) * kFloats;
    SG_UNROLLED for (int v = 0; v < Vectors; v++)
      store(at + v * kLanes, sums[r][v]);
  }
}

}  // namespace sg
