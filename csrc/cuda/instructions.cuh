// Hopper's barriers and copies, one instruction each. CUTLASS has them too, but the headers that hold them bring in all
// of its number types, which would double the time of a first call.
#pragma once

#include <cuda.h>
#include <stdint.h>

namespace sg {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// True in one lane of a warp.
__device__ inline bool is_elected() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, -1; @one mov.u32 %0, 1; }" : "+r"(elected));
  return elected;
}

// Among so many threads of a block. Barrier 0 is __syncthreads's.
__device__ inline void meet(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void init_barrier(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals));
}

// Lets TMA and wgmma see what this thread has stored.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;"); }

__device__ inline void await_phase(const uint64_t* barrier, uint32_t phase) {
  constexpr uint32_t kNanosecondsForOneTry = 10'000'000;
  asm volatile(
      "{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1, %2;"
      "  @over bra OVER; bra AGAIN; OVER: }" ::"r"(shared_address(barrier)),
      "r"(phase), "r"(kNanosecondsForOneTry)
      : "memory");
}

__device__ inline void arrive_after_copies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)));
}

__device__ inline void arrive_expecting(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes));
}

__device__ inline void copy_four_indices(int32_t* shared, const int32_t* global) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global));
}
__device__ inline void end_group_of_copies() { asm volatile("cp.async.commit_group;"); }
__device__ inline void await_all_copies() { asm volatile("cp.async.wait_all;"); }

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// By TMA, from the box that starts at (x, y, z, w).
__device__ inline void copy_box(void* shared, const CUtensorMap& map, uint64_t* barrier, int x, int y, int z, int w) {
  constexpr uint64_t kEvictNormally = uint64_t(1) << 60;
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w), "l"(kEvictNormally)
      : "memory");
}

}  // namespace sg
