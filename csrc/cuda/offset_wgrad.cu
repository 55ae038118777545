// The per_offset weight gradient: a GEMM along an offset's pairs that gathers both operands. The pairs are split into
// shares, whose sums are then added in order.
#include "gemm.cuh"

namespace sg {

struct AlongPairs {
  const int32_t* count;
  int most_shares;

  __device__ int share_size() const {
    constexpr int kLeastSize = 256;
    return max(ceil_div(ceil_div(*count, most_shares), BlockShape::kK) * BlockShape::kK, kLeastSize);
  }
  __device__ int shares() const { return ceil_div(*count, share_size()); }

  template <class Params>
  __device__ bool operator()(Params& params) const {
    params.problem_size.k() = *count;
    params.gemm_k_size = share_size();
    params.grid_tiled_shape.k() = shares();
    return blockIdx.z < params.grid_tiled_shape.k();
  }
};

__global__ void add_shares(const float* sums, AlongPairs split, float* out, int elements, int in_channels,
                           int offsets) {
  const int element = blockIdx.x * blockDim.x + threadIdx.x, shares = split.shares();
  if (element >= elements) return;
  float total = 0;
#pragma unroll 8
  for (int share = 0; share < shares; ++share) total += sums[int64_t(share) * elements + element];
  out[int64_t(element / in_channels) * offsets * in_channels + element % in_channels] = total;
}

}  // namespace sg

const char* sg_offset_wgrad(const SgLayer* layer, const SgPairs* pairs, const SgOperands* operands, int32_t shares) {
  using namespace sg;
  using Kernel = Gemm<ColumnMajor, RowMajor, float, RowMajor, true, false>::GemmKernel;
  constexpr int kAdders = 128;
  const auto [device, offsets, groups, in_channels, out_channels, transposed] = *layer;
  const auto [features, gradient, out, scratch, stream, no_sums] = *operands;
  const int elements = out_channels * in_channels;
  const OnDevice on(device);
  if (on.error) return message_of(on.error);
  for (int64_t offset = 0; offset < offsets; ++offset) {
    const AlongPairs split{pairs->counts + offset, shares};
    for (int64_t group = 0; group < groups; ++group) {
      // This size gives a block to every share.
      const cutlass::gemm::GemmCoord size(out_channels, in_channels, shares * BlockShape::kK);
      const Kernel::Arguments arguments(GemmUniversalMode::kGemmSplitKParallel, size, shares, {1.f, 0.f},
                                        static_cast<const Element*>(gradient) + group * out_channels,
                                        static_cast<const Element*>(features) + group * in_channels, scratch, scratch,
                                        0, 0, 0, elements, groups * out_channels, groups * in_channels, in_channels,
                                        in_channels, pairs->targets + offset * pairs->pitch,
                                        pairs->sources + offset * pairs->pitch);
      const char* error = pairs->pitch ? launch_gemm<Kernel>(device, stream, arguments, split) : nullptr;
      float* block = static_cast<float*>(out) + (group * out_channels * offsets + offset) * in_channels;
      const Launch how{dim3(ceil_div(elements, kAdders)), kAdders, 0, stream};
      if (!error)
        error =
            launch<add_shares>(device, how, static_cast<float*>(scratch), split, block, elements, in_channels, offsets);
      if (error) return error;
    }
  }
  return nullptr;
}
