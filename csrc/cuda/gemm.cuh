// CUTLASS's GemmUniversal with gathered operands, for sm_80 and later. fp32 stays exact, on the CUDA cores.
#pragma once

#include <cutlass/gemm/device/gemm_universal.h>
#include <cutlass/numeric_types.h>

#include "runtime.cuh"

namespace sg {

using cutlass::gemm::GemmShape;
using cutlass::gemm::GemmUniversalMode;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using float16 = cutlass::half_t;
using bfloat16 = cutlass::bfloat16_t;
using float32 = float;
using Element = SG_ELEMENT;

constexpr bool kTensorCores = sizeof(Element) == 2;
template <class OnTensorCores, class Otherwise>
using ByUnit = std::conditional_t<kTensorCores, OnTensorCores, Otherwise>;
using BlockShape = ByUnit<GemmShape<128, 128, 32>, GemmShape<64, 64, 8>>;
constexpr int kAlignment = kTensorCores ? 8 : 1;

template <class LayoutA, class LayoutB, class Out, class LayoutD, bool kGatherA, bool kScatterD>
using Gemm = cutlass::gemm::device::GemmUniversal<
    Element, LayoutA, Element, LayoutB, Out, LayoutD, float,
    ByUnit<cutlass::arch::OpClassTensorOp, cutlass::arch::OpClassSimt>, cutlass::arch::Sm80, BlockShape,
    ByUnit<GemmShape<64, 64, 32>, GemmShape<32, 32, 8>>, ByUnit<GemmShape<16, 8, 16>, GemmShape<1, 1, 1>>,
    cutlass::epilogue::thread::LinearCombination<Out, kTensorCores ? 16 / sizeof(Out) : 1, float, float>,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<1>, 3, kAlignment, kAlignment,
    cutlass::arch::OpMultiplyAdd, cutlass::ComplexTransform::kNone, cutlass::ComplexTransform::kNone, kGatherA,
    /*GatherB=*/true, kScatterD>;

// CUTLASS computes a column-major D as its transpose, so the kernel's M counts the gathered columns.
template <class LayoutA, class Out>
using GatherScatter = Gemm<LayoutA, ColumnMajor, Out, ColumnMajor, false, true>;

// `resize` corrects the problem's size from what only the device knows, and says whether this block has work.
template <class Kernel, class Resize>
__global__ __launch_bounds__(Kernel::kThreadCount) void gather_gemm(typename Kernel::Params params, Resize resize) {
  extern __shared__ __align__(16) char storage[];
  if (resize(params)) Kernel::invoke(params, *reinterpret_cast<typename Kernel::SharedStorage*>(storage));
}

template <class Kernel, class Resize>
const char* launch_gemm(int device, void* stream, const typename Kernel::Arguments& arguments, Resize resize) {
  if (!arguments.ptr_gather_A_indices || !(arguments.ptr_scatter_D_indices || arguments.ptr_gather_B_indices))
    return "an index array is missing";
  if (Kernel::can_implement(arguments) != cutlass::Status::kSuccess) return "a channel count is no multiple of 8";
  typename Kernel::Params params(arguments, 0, 0);
  // CUTLASS 4.2 adds these to a scattered row of C too, and so reads the wrong one wherever its epilogue uses them.
  params.params_C.increment_group = params.params_C.increment_cluster = 0;
  const Launch how{params.get_grid_dims(), Kernel::kThreadCount, sizeof(typename Kernel::SharedStorage), stream};
  return launch<gather_gemm<Kernel, Resize>>(device, how, params, resize);
}

}  // namespace sg
