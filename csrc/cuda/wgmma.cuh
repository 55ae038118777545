// A warpgroup's 64 x N sums, and the products that it adds to them from shared memory.
//
// Operands lie in panels of 128-byte rows, swizzled: the 16-byte piece p of row r is at piece p ^ (r % 8). A K-major
// operand has K along these rows. An MN-major one has a row for each k, and a panel for each 64 of M or N.
#pragma once

#include <type_traits>
#include <utility>

#include "instructions.cuh"
#include "runtime.cuh"

// nvcc reads each source twice, and its pass for the host would spend seconds on headers that only the device needs.
#ifdef __CUDA_ARCH__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/mma_sm90_gmma.hpp>
#define SG_ON_DEVICE(...) __VA_ARGS__
#else
#define SG_ON_DEVICE(...)
#endif

namespace sg {

#ifdef __CUDA_ARCH__
using cute::SM90::GMMA::Major;
using float16 = __half;
using bfloat16 = __nv_bfloat16;
#else
enum class Major { K, MN };
enum float16 : uint16_t {};
enum bfloat16 : uint16_t {};
#endif
using float32 = float;
using Element = SG_ELEMENT;

constexpr int kSlabRows = 64;  // the rows of one wgmma
constexpr int kRowBytes = 128;
constexpr int kStepDepth = kRowBytes / sizeof(Element), kPieceDepth = 16 / sizeof(Element);
constexpr int kPanelBytes = kSlabRows * kRowBytes;
constexpr int kGroupThreads = 128;
constexpr int kMultipliers = 2;  // warpgroups, which take a tile's slabs in turn
constexpr unsigned kAllLanes = ~0u;
constexpr bool kFloat16 = std::is_same_v<Element, float16>, kSplits = std::is_same_v<Element, float32>;

template <int N, Major A, Major B>
struct Instruction;

#ifdef __CUDA_ARCH__
#define SG_INSTRUCTION(N)                                                                                          \
  template <Major A, Major B>                                                                                      \
  struct Instruction<N, A, B> : std::conditional_t<kFloat16, cute::SM90::GMMA::MMA_64x##N##x16_F32F16F16_SS<A, B>, \
                                                   cute::SM90::GMMA::MMA_64x##N##x16_F32BF16BF16_SS<A, B>> {};
SG_INSTRUCTION(32)
SG_INSTRUCTION(64)
SG_INSTRUCTION(96)
SG_INSTRUCTION(128)
SG_INSTRUCTION(192)
SG_INSTRUCTION(256)
#undef SG_INSTRUCTION
#endif

// The 16 values of k from 16 * slice on.
template <Major kMajor>
__device__ inline uint64_t descriptor_of(uint32_t panel, int slice) {
  // PTX's matrix descriptor, which counts in 16 bytes: the start, the leading and the stride offset, and the swizzle.
  constexpr uint32_t kLeading = kMajor == Major::K ? 1 : kPanelBytes >> 4, kStride = 8 * kRowBytes >> 4, kBy128 = 1;
  const uint32_t start = (panel >> 4) + slice * (kMajor == Major::K ? 16 * sizeof(bfloat16) : 16 * kRowBytes) / 16;
  return uint64_t(kBy128 << 30 | kStride) << 32 | (kLeading << 16) + start;
}

// In each 8 columns a thread holds two neighbours, in each of two rows.
template <int N>
struct Sums {
  static constexpr int kCount = N / 2;
  float values[kCount] = {};

  __device__ static int row(int half) {
    return threadIdx.x % kGroupThreads / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }
  __device__ static int column(int octet) { return 8 * octet + threadIdx.x % 4 * 2; }
  __device__ float& at(int half, int octet, int neighbour) { return values[4 * octet + 2 * half + neighbour]; }

  // Only starts the work.
  template <Major A, Major B, int kDepth>
  __device__ void add_product(uint32_t a, uint32_t b) {
#pragma unroll
    for (int slice = 0; slice < kDepth / 16; ++slice)
      issue<A, B>(descriptor_of<A>(a, slice), descriptor_of<B>(b, slice), std::make_index_sequence<kCount>());
  }

  // Keeps the compiler from moving a use of the sums across this point.
  __device__ void pin() {
#pragma unroll
    for (int at = 0; at < kCount; ++at) SG_ON_DEVICE(cute::warpgroup_fence_operand(values[at]));
  }

 private:
  template <Major A, Major B, size_t... kIndex>
  __device__ void issue(uint64_t a, uint64_t b, std::index_sequence<kIndex...>) {
    SG_ON_DEVICE(Instruction<N, A, B>::fma(a, b, values[kIndex]...));
  }
};

}  // namespace sg
