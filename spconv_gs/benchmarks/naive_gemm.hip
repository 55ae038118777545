// The simplest GEMM, as a baseline for a new GPU: one thread for each output, and no shared memory.
// It builds with hipcc, and with `nvcc -x cu`.

#include <cstdint>

#ifdef __NVCC__
#define hipStream_t cudaStream_t
#define hipGetLastError cudaGetLastError
#define hipGetErrorString cudaGetErrorString
#define hipLaunchKernelGGL(kernel, blocks, threads, shared, stream, ...) \
  kernel<<<blocks, threads, shared, stream>>>(__VA_ARGS__)
#else
#include <hip/hip_runtime.h>
#endif

constexpr int kBlock = 16;

// D[:, scatter[j]] += A @ B[:, gather[j]], for j below n. Null indices stand for j itself.
// A is m by k and row-major. B and D are column-major, so that a column is one voxel's channels.
__global__ void gather_gemm_scatter(const float* a, int64_t a_pitch, const float* b, const int32_t* gather, float* d,
                                    const int32_t* scatter, int m, int n, int k) {
  int row = blockIdx.y * kBlock + threadIdx.x, j = blockIdx.x * kBlock + threadIdx.y;
  if (row >= m || j >= n) return;
  int64_t source = gather ? gather[j] : j, target = scatter ? scatter[j] : j;
  float sum = 0;
  for (int at = 0; at < k; ++at) sum += a[row * a_pitch + at] * b[source * k + at];
  d[target * m + row] += sum;
}

// One GEMM for each offset of `weight` [m, offsets, k]. Offset i has the pairs from starts[i] up to starts[i + 1], which
// lie on the host. Returns null, or the runtime's error.
extern "C" const char* naive_conv(const float* weight, const float* features, const int32_t* gather, float* out,
                                  const int32_t* scatter, const int64_t* starts, int offsets, int m, int k,
                                  hipStream_t stream) {
  for (int offset = 0; offset < offsets; ++offset) {
    int64_t first = starts[offset];
    int n = starts[offset + 1] - first;
    if (n == 0) continue;
    dim3 blocks((n + kBlock - 1) / kBlock, (m + kBlock - 1) / kBlock), threads(kBlock, kBlock);
    hipLaunchKernelGGL(gather_gemm_scatter, blocks, threads, 0, stream, weight + int64_t{offset} * k,
                       int64_t{offsets} * k, features, gather ? gather + first : nullptr, out,
                       scatter ? scatter + first : nullptr, m, n, k);
    if (auto error = hipGetLastError()) return hipGetErrorString(error);
  }
  return nullptr;
}
