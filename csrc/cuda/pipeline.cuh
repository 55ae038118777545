// A thread block as a pipeline. Some warps copy rows into a ring of stages, as far ahead as they reach, and the first
// two warpgroups multiply them.
//
// wgmma's reads keep shared memory busy, so other accesses to it are slow, and a warp issues its own in batches.
#pragma once

#include "wgmma.cuh"

namespace sg {

constexpr int kGroupWarps = kGroupThreads / 32;
constexpr int kMultiplyingWarps = kMultipliers * kGroupWarps;

// Through a shuffle, so that the compiler knows that all lanes branch alike.
__device__ inline int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }
__device__ inline int lane_index() { return threadIdx.x % 32; }

__device__ inline void sync_multipliers() { meet(8, kMultipliers * kGroupThreads); }

// For a whole warpgroup: trades registers with the others of its block.
template <int kThreads, int kWanted>
__device__ inline void set_registers() {
  constexpr int kEven = 65536 / kThreads / 8 * 8;
  if constexpr (kWanted < kEven) SG_ON_DEVICE(cutlass::arch::warpgroup_reg_dealloc<kWanted>());
  if constexpr (kWanted > kEven) SG_ON_DEVICE(cutlass::arch::warpgroup_reg_alloc<kWanted>());
}

constexpr int kSharedAlignment = 1024;
constexpr int kMostStages = 8;

constexpr int stages_beside(int other_bytes, int stage_bytes) {
  constexpr int kBarrierBytes = 256;
  const int fitting = (227 * 1024 - kSharedAlignment - kBarrierBytes - other_bytes) / stage_bytes;
  return fitting < kMostStages ? fitting : kMostStages;
}

// Through a shuffle, or ptxas would work the address out again in every step, from a slow special register.
template <class Shared>
__device__ inline Shared& aligned_shared() {
  extern __shared__ char dynamic_shared[];
  const uint32_t start = (shared_address(dynamic_shared) + kSharedAlignment - 1) & -kSharedAlignment;
  return *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, start, 0)));
}

template <int kSize>
struct Barriers {
  uint64_t full[kSize], empty[kSize];

  // For one warp, ahead of a __syncthreads.
  __device__ void init(int arrivals_to_fill, int reading_warps) {
    if (lane_index() < kSize) {
      init_barrier(&full[lane_index()], arrivals_to_fill);
      init_barrier(&empty[lane_index()], reading_warps);
    }
    fence_async_proxy();
  }
};

// One warp's place in a ring.
template <int kSize>
class Ring {
 public:
  __device__ explicit Ring(Barriers<kSize>& barriers) : barriers_(barriers) {}

  // Each waits for the next place, and returns it.
  __device__ int next_empty() { return next(barriers_.empty, phase_ ^ 1); }
  __device__ int next_full() { return next(barriers_.full, phase_); }

  __device__ uint64_t* barrier(int place) const { return &barriers_.full[place]; }
  // One arrival for each lane, once its copies have landed.
  __device__ void fill_by_copies(int place) const { arrive_after_copies(barrier(place)); }
  // One arrival for the warp, which publishes its stores.
  __device__ void fill_by_stores(int place) const { arrive(barrier(place)); }
  __device__ void release(int place) const { arrive(&barriers_.empty[place]); }

 private:
  __device__ static void arrive(uint64_t* barrier) {
    __syncwarp();
    // Without a branch, after which the compiler would no longer know that the lanes are together.
    asm volatile("{ .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     shared_address(barrier))
                 : "memory");
  }

  __device__ int next(const uint64_t* barriers, uint32_t phase) {
    const int place = place_;
    await_phase(barriers + place, phase);
    if (++place_ == kSize) place_ = 0, phase_ ^= 1;
    return place;
  }

  Barriers<kSize>& barriers_;
  int place_ = 0;
  uint32_t phase_ = 0;
};

// A multiplying warp's place in the ring of stages. One step's products run while it prepares the next.
//
// As in CUTLASS's own cp.async main loop for sm_90, the barrier alone orders the copies before wgmma's reads.
template <int kSize>
class Steps : public Ring<kSize> {
 public:
  using Ring<kSize>::Ring;

  // `multiply` must not branch, or the compiler has each product wait for those before it.
  template <class Multiply>
  __device__ void run(int stage, Multiply multiply) {
    SG_ON_DEVICE(cute::warpgroup_arrive());
    multiply();
    SG_ON_DEVICE(cute::warpgroup_commit_batch());
    SG_ON_DEVICE(cute::warpgroup_wait<1>());
    hold(stage);
  }

  __device__ void pass_over(int stage) {
    this->release(stage);
    await_products();
  }

  __device__ void await_products() {
    SG_ON_DEVICE(cute::warpgroup_wait<0>());
    hold(-1);
  }

 private:
  __device__ void hold(int stage) {
    if (held_ >= 0) this->release(held_);
    held_ = stage;
  }

  int held_ = -1;
};

// One warp's copies of `kChannels` channels of `kRows` rows into panels, 16 bytes a lane.
template <int kRows, int kChannels>
class RowGather {
 public:
  __device__ explicit RowGather(const int32_t* indices) {
#pragma unroll
    for (int pass = 0; pass < kCopies / 4; ++pass) {
      const int4 four = *reinterpret_cast<const int4*>(indices + pass * kRowsInPass + first_row());
      rows_[4 * pass] = four.x, rows_[4 * pass + 1] = four.y, rows_[4 * pass + 2] = four.z,
                rows_[4 * pass + 3] = four.w;
    }
  }

  __device__ bool has_rows() const {
    int all = -1;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) all &= rows_[copy];
    return __any_sync(kAllLanes, all >= 0);
  }

  // Each address keeps a register of its own. A copy holds on to it for long, and would stall one that reused it.
  __device__ void aim(const Element* first_channel, int row_bytes) {
    const Element* piece = first_channel + kPieceDepth * (lane_index() % kLanes);
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy)
      // Of this ptxas makes one instruction, and of mad.wide three.
      asm volatile(
          "{ .reg .b32 low, high; mov.b64 {low, high}, %3; mad.lo.cc.s32 low, %1, %2, low;"
          "  madc.hi.s32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
          : "=l"(sources_[copy])
          : "r"(rows_[copy]), "r"(row_bytes), "l"(piece));
  }

  // From `skipped` channels beyond the aim. Only so many rows and channels exist. The rest, and row -1, become zeros.
  __device__ void copy_to(const char* panel_rows, int rows, int channels, int skipped = 0) const {
    const int piece = lane_index() % kLanes;
    const uint32_t limit = kPieceDepth * piece + skipped < channels ? rows : 0;
    const uint32_t target = shared_address(panel_rows) + first_row() * kRowBytes + 16 * (piece ^ first_row() % 8);
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy)
      asm volatile(
          "{ .reg .pred zeros; setp.ge.u32 zeros, %0, %1; cp.async.cg.shared.global [%2], [%3], 16, zeros; }" ::"r"(
              rows_[copy]),
          "r"(limit), "r"((target ^ copy % 4 * 16) + (copy / 4 * kRowsInPass + copy % 4) * kRowBytes),
          "l"(sources_[copy] + skipped));
  }

 private:
  // A group of lanes takes four rows in a pass, so that one load brings their indices.
  static constexpr int kLanes = kChannels / kPieceDepth, kRowsInPass = 32 / kLanes * 4,
                       kCopies = kRows / kRowsInPass * 4;
  static_assert(kRows % kRowsInPass == 0);
  __device__ static int first_row() { return lane_index() / kLanes * 4; }

  int rows_[kCopies];
  const Element* sources_[kCopies];
};

// Before this, the kernel ahead in the stream may still be running. After it, the next may start.
__device__ inline void await_earlier_kernel() {
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
}

}  // namespace sg
