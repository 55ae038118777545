// fp32 on the tensor cores, as pairs of bfloat16. A warpgroup splits its rows in registers.
//
// The weights come split. A row of their panel holds the first parts of a step's 32 channels and then the second parts,
// in the order that lets a thread take 8 neighbouring channels: channel 8t + 4s + 2u + e is at 16s + 8u + 2t + e.
#pragma once

#include "pipeline.cuh"

namespace sg {

template <int N>
struct SplitInstruction;
#ifdef __CUDA_ARCH__
template <>
struct SplitInstruction<96> : cute::SM90::GMMA::MMA_64x96x16_F32BF16BF16_RS<Major::K, Major::K> {};
template <>
struct SplitInstruction<128> : cute::SM90::GMMA::MMA_64x128x16_F32BF16BF16_RS<Major::K, Major::K> {};
#endif

// The tensor cores truncate as they add, an error that grows with a sum's length. So these hold one step alone.
template <int N>
class SplitSums {
 public:
  // Starts a step, once it has added the one before to `total`.
  template <int kStages>
  __device__ void step(Sums<N>& total, Steps<kStages>& steps, int stage, const char* rows, uint32_t weights) {
    float4 values[2][2];
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int slice = at / 2, row = Sums<N>::row(at % 2), piece = threadIdx.x % 4 * 2 + slice;
      values[slice][at % 2] = *reinterpret_cast<const float4*>(rows + row * kRowBytes + 16 * (piece ^ row % 8));
    }
    steps.await_products();
    add_to(total);
    uint32_t first[2][4], second[2][4];
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int slice = at / 2, half = at % 2;
      const float4 four = values[slice][half];
      split(four.x, four.y, first[slice][half], second[slice][half]);
      split(four.z, four.w, first[slice][2 + half], second[slice][2 + half]);
    }
    steps.run(stage, [&] {
      constexpr auto kEach = std::make_index_sequence<Sums<N>::kCount>();
      issue(second[0], weights, 0, false, kEach);
      issue(second[1], weights, 1, true, kEach);
      issue(first[0], weights, 2, true, kEach);
      issue(first[1], weights, 3, true, kEach);
      issue(first[0], weights, 0, true, kEach);
      issue(first[1], weights, 1, true, kEach);
    });
  }

  // Once its products have ended.
  __device__ void add_to(Sums<N>& total) {
    last_.pin();
#pragma unroll
    for (int at = 0; at < Sums<N>::kCount; ++at) total.values[at] += last_.values[at];
    total.pin();
  }

  __device__ void pin() { last_.pin(); }

 private:
  // The first part is always finite. An infinity stays in the second, and so meets only the weight's first part.
  __device__ static void split(float low, float high, uint32_t& first, uint32_t& second) {
    asm volatile("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(first) : "f"(high), "f"(low));
    low -= __uint_as_float(first << 16), high -= __uint_as_float(first & 0xffff0000);
    asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(second) : "f"(high), "f"(low));
  }

  template <size_t... kIndex>
  __device__ void issue(const uint32_t (&a)[4], uint32_t weights, int slice, bool adds,
                        std::index_sequence<kIndex...>) {
    SG_ON_DEVICE(SplitInstruction<N>::fma(a[0], a[1], a[2], a[3], descriptor_of<Major::K>(weights, slice),
                                          last_.values[kIndex]..., cute::SM90::GMMA::ScaleOut(adds)));
  }

  Sums<N> last_;
};

}  // namespace sg
