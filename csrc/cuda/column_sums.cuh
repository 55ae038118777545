// Each output channel's sum and sum of squares over a block's share, which spare a batch norm one pass over the rows.
#pragma once

#include "pipeline.cuh"

namespace sg {

template <int N>
class ColumnSums {
 public:
  // For the multiplying warps. Absent rows hold zeros.
  template <int kSlabs>
  __device__ void add(Sums<N> (&slabs)[kSlabs]) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      // The sums of this thread's 8 columns, and then their squares.
      float terms[16] = {};
#pragma unroll
      for (int at = 0; at < 8; ++at) {
#pragma unroll
        for (int row = 0; row < 2 * kSlabs; ++row) {
          const float value = slabs[row / 2].at(row % 2, 4 * group + at / 2, at % 2);
          terms[at] += value, terms[8 + at] += value * value;
        }
      }
      halve<8>(terms), halve<4>(terms), halve<2>(terms);
      kept_[group].x += terms[0], kept_[group].y += terms[1];
    }
  }

  // For the same warps, once they need no stage any more. `out` has two lines, `pitch` apart.
  __device__ void store(char* stage, float* out, int pitch, int live) const {
    auto& lines = *reinterpret_cast<float (*)[kMultiplyingWarps][2][N]>(stage);
    sync_multipliers();
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      reinterpret_cast<float2*>(lines[threadIdx.x / 32][lane_index() / 16])[16 * group + lane_index() % 16] =
          kept_[group];
    sync_multipliers();
    if (threadIdx.x >= live) return;
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kMultiplyingWarps; ++warp) total += lines[warp][line][threadIdx.x];
      out[line * pitch + threadIdx.x] = total;
    }
  }

  static constexpr int kSharedBytes = kMultiplyingWarps * 2 * N * sizeof(float);

 private:
  static constexpr int kGroups = N / 32;

  // Two lanes with the same columns each add up one half of their terms.
  template <int kHalf>
  __device__ static void halve(float (&terms)[16]) {
    const bool upper = threadIdx.x & 2 * kHalf;
#pragma unroll
    for (int at = 0; at < kHalf; ++at) {
      const float low = terms[at], high = terms[at + kHalf];
      terms[at] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, 2 * kHalf);
    }
  }

  // In each 32 columns, a lane has two: their sums in the lower half of a warp, and their squares in the upper.
  float2 kept_[kGroups] = {};
};

}  // namespace sg
