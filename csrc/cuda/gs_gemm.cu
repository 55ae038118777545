// The gather-B-scatter-D GEMM itself.
#include "gemm.cuh"

namespace sg {

struct AsGiven {
  template <class Params>
  __device__ bool operator()(Params&) const {
    return true;
  }
};

}  // namespace sg

const char* sg_gs_gemm(const SgGemm* gemm) {
  using namespace sg;
  using Kernel = GatherScatter<RowMajor, Element>::GemmKernel;
  const auto [a, b, d, gather, scatter, m, n, k, alpha, beta, device, stream] = *gemm;
  if (!m || !n) return nullptr;
  const OnDevice on(device);
  if (on.error) return message_of(on.error);
  const Kernel::Arguments arguments(GemmUniversalMode::kGemm, {int(m), int(n), int(k)}, 1, {float(alpha), float(beta)},
                                    a, b, d, d, 0, 0, 0, 0, k, k, m, m, nullptr, gather, scatter);
  return launch_gemm<Kernel>(device, stream, arguments.transposed_problem(), AsGiven{});
}
