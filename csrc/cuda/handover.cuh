// Passes the sums of a split tile from one block to another through global memory, warp by warp.
//
// A flag is raised by storing the launch's own 64-bit token, and its reader lowers it again. So the scratch memory
// needs no clearing, not even between the replays of a graph.
#pragma once

#include "wgmma.cuh"

namespace sg {

template <int kEach, int N>
struct Handover {
  float4 sums[kEach * N / 8][kMultipliers * kGroupThreads];
  uint64_t flags[32];

  __device__ void put(const Sums<N> (&own)[kEach], uint64_t token) {
#pragma unroll
    for (int quad = 0; quad < kEach * N / 8; ++quad) {
      const float* values = own[quad / (N / 8)].values + quad % (N / 8) * 4;
      __stcg(&sums[quad][threadIdx.x], make_float4(values[0], values[1], values[2], values[3]));
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(&flags[threadIdx.x / 32]), "l"(token) : "memory");
    __syncwarp();
  }

  // For one thread. In a long kernel the sums have left the cache by the time that they are wanted.
  __device__ void prefetch() const {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(this), "n"(sizeof(Handover)));
  }

  __device__ void add_to(Sums<N> (&own)[kEach], uint64_t token) {
    uint64_t* flag = &flags[threadIdx.x / 32];
    for (uint64_t seen = ~token; __any_sync(kAllLanes, seen != token);)
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
    if (threadIdx.x % 32 == 0) *flag = ~token;
#pragma unroll
    for (int quad = 0; quad < kEach * N / 8; ++quad) {
      const float4 other = __ldcg(&sums[quad][threadIdx.x]);
      float* values = own[quad / (N / 8)].values + quad % (N / 8) * 4;
      values[0] += other.x, values[1] += other.y, values[2] += other.z, values[3] += other.w;
    }
  }
};

}  // namespace sg
