// The per_offset dataflow: one gather-B-scatter-D GEMM for each offset, with the weight as A and a row as a column.
// An offset's targets are distinct, so it adds to the totals without atomics.
#include "gemm.cuh"

namespace sg {

// The pairs are counted on the device, so each launch has blocks for the most that there could be.
struct OverPairs {
  const int32_t* count;

  template <class Params>
  __device__ bool operator()(Params& params) const {
    params.problem_size.m() = *count;
    return blockIdx.x * BlockShape::kM < params.problem_size.m();
  }
};

template <class WeightLayout>
const char* add_offsets(const SgLayer& layer, const SgPairs& pairs, const SgOperands& operands, bool mirrored) {
  using Kernel = typename GatherScatter<WeightLayout, float>::GemmKernel;
  const auto [device, offsets, groups, in_channels, out_channels, transposed] = layer;
  const int64_t inner = transposed ? out_channels : in_channels;
  for (int64_t offset = 0; offset < offsets; ++offset) {
    const auto* weight =
        static_cast<const Element*>(operands.factor) + (mirrored ? offsets - 1 - offset : offset) * inner;
    const typename Kernel::Arguments arguments(
        GemmUniversalMode::kBatched, {int(out_channels), int(pairs.pitch), int(in_channels)}, groups, {1.f, 1.f},
        weight, operands.features, operands.out, operands.out, out_channels * offsets * in_channels, in_channels,
        out_channels, out_channels, offsets * inner, groups * in_channels, groups * out_channels, groups * out_channels,
        nullptr, pairs.sources + offset * pairs.pitch, pairs.targets + offset * pairs.pitch);
    const OverPairs resize{pairs.counts + offset};
    if (auto error = launch_gemm<Kernel>(device, operands.stream, arguments.transposed_problem(), resize)) return error;
  }
  return nullptr;
}

}  // namespace sg

const char* sg_offset_conv(const SgLayer* layer, const SgPairs* pairs, const SgOperands* operands, int32_t mirrored) {
  using namespace sg;
  if (!pairs->pitch) return nullptr;
  const OnDevice on(layer->device);
  if (on.error) return message_of(on.error);
  return (layer->transposed ? add_offsets<ColumnMajor> : add_offsets<RowMajor>)(*layer, *pairs, *operands, mirrored);
}
