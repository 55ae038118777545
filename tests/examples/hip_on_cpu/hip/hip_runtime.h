// Enough of HIP to run a kernel on the CPU, one thread after another.

#pragma once

#define __global__

using hipStream_t = void*;

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

inline dim3 blockIdx, threadIdx;

inline int hipGetLastError() { return 0; }
inline const char* hipGetErrorString(int) { return ""; }

template <class Kernel, class... Arguments>
void hipLaunchKernelGGL(Kernel kernel, dim3 blocks, dim3 threads, int, hipStream_t, Arguments... arguments) {
  for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x)
      for (threadIdx.y = 0; threadIdx.y < threads.y; ++threadIdx.y)
        for (threadIdx.x = 0; threadIdx.x < threads.x; ++threadIdx.x) kernel(arguments...);
}
