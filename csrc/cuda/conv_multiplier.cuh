// The warpgroups that multiply and finish a fused convolution's tiles, each its own slabs.
#pragma once

#include "column_sums.cuh"
#include "conv_block.cuh"
#include "split_sums.cuh"

namespace sg {

template <bool kTransposed>
class Multiplier {
 public:
  __device__ Multiplier(Shared<kTransposed>& shared, const Arguments& given, int warpgroup)
      : shared_(shared),
        given_(given),
        warpgroup_(warpgroup),
        slots_(shared.slot_barriers),
        steps_(shared.stage_barriers) {}

  __device__ void run() {
    const Place place(given_);
    const int first_channel = place.group * given_.out_channels + place.first_column;
    const Destination out{given_.out + first_channel, given_.groups * given_.out_channels + given_.gap, place.columns};
    await_earlier_kernel();
    if (given_.epilogue.given) {
      shared_.affine.load(given_.epilogue, given_.shortcut, first_channel, out.live);
      sync_multipliers();
    }
    for (;;) {
      Sums<kColumns> sums[kSlabsEach];
      for (auto& slab : sums) slab.pin();
      if constexpr (kSplits) split_ = {}, split_.pin();
      Next next;
      while ((next = next_task()).task.kind < Task::kFinish) {
        multiply(sums, next);
        if (next.task.is_shortcut()) rescale(sums);
      }
      steps_.await_products();
      for (auto& slab : sums) slab.pin();
      if (next.task.kind == Task::kStop) break;
      if constexpr (kSplits) split_.add_to(sums[0]);
      finish(sums, next.slot, next.task.helpers, out);
      __syncwarp();
    }
    static_assert(ColumnSums<kColumns>::kSharedBytes <= sizeof(shared_.stages[0].rows));
    if (kSumsColumns && given_.column_sums)
      columns_.store(shared_.stages[0].rows, given_.column_sums + 2 * place.share * out.channels + first_channel,
                     out.channels, out.live);
  }

 private:
  static constexpr bool kSumsColumns = !kTransposed && !kSplits && !SG_ANY_ACTIVATION;
  using Own = Sums<kColumns>[kSlabsEach];

  __device__ int slab_of(int own) const { return own * kMultipliers + warpgroup_; }
  __device__ const char* panel_of(int own, int stage) const {
    return shared_.stages[stage].rows + slab_of(own) * kPanelBytes;
  }

  struct Next {
    Task task;
    int slot;
    bool uses_first, uses_second;
  };

  __device__ Next next_task() {
    const int place = slots_.next_full();
    const auto& slot = shared_.slots[place];
    return {slot.task, place, slot.has_rows_in(slab_of(0)), kSlabsEach > 1 && slot.has_rows_in(slab_of(1))};
  }

  __device__ void multiply(Own& sums, const Next& next) {
    const auto& [task, slot, first, second] = next;
    slots_.release(slot);
    if (first && second)
      multiply_slabs<0, kSlabsEach>(sums, task);
    else if (first)
      multiply_slabs<0, 1>(sums, task);
    else if (second)
      multiply_slabs<1, kSlabsEach>(sums, task);
    else
#pragma unroll 1
      for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) steps_.pass_over(steps_.next_full());
  }

  template <int kFirst, int kEnd>
  __device__ void multiply_slabs(Own& sums, const Task& task) {
#pragma unroll 1
    for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) {
      if (is_whole(task.channels(given_), chunk))
        step<kFirst, kEnd, kStepDepth>(sums);
      else
        step<kFirst, kEnd, kStepDepth / 2>(sums);
    }
  }

  template <int kFirst, int kEnd, int kDepth>
  __device__ void step(Own& sums) {
    constexpr Major kWeights = kTransposed ? Major::MN : Major::K;
    const int stage = steps_.next_full();
    const uint32_t weights = shared_address(shared_.stages[stage].weights);
    if constexpr (kSplits) {
      static_assert(kSlabsEach == 1 || !kSplits);
      if constexpr (kFirst == 0) split_.step(sums[0], steps_, stage, panel_of(0, stage), weights);
    } else {
      steps_.run(stage, [&] {
#pragma unroll
        for (int own = kFirst; own < kEnd; ++own)
          sums[own].template add_product<Major::K, kWeights, kDepth>(shared_address(panel_of(own, stage)), weights);
      });
    }
  }

  __device__ void rescale(Own& sums) {
    steps_.await_products();
    for (auto& slab : sums) slab.pin(), shared_.affine.rescale(slab), slab.pin();
  }

  __device__ void finish(Own& sums, int slot, int helpers, const Destination& out) {
    int rows[kSlabsEach][2];
#pragma unroll
    for (int at = 0; at < 2 * kSlabsEach; ++at) {
      const int row = shared_.slots[slot].rows[slab_of(at / 2) * kSlabRows + Sums<kColumns>::row(at % 2)];
      rows[at / 2][at % 2] = row < given_.rows ? row : -1;
    }
    slots_.release(slot);
    const Place place(given_);
    if (helpers == kHandOver) return given_.scratch[place.block_of(place.share)].put(sums, given_.token);
#pragma unroll 1
    for (int helper = helpers; helper; --helper)
      given_.scratch[place.block_of(place.share - helper)].add_to(sums, given_.token);
    if (kSumsColumns && given_.column_sums) columns_.add(sums);
    in_least_form<!kTransposed>(given_.epilogue, [&](auto form) {
      const bool residual = form == kResidual || (form > kResidual && given_.epilogue.residual);
#pragma unroll
      for (int chunk = 0; chunk < kColumnChunks; ++chunk) {
        const int stage = residual ? steps_.next_full() : 0;
#pragma unroll
        for (int own = 0; own < kSlabsEach; ++own)
          finish_chunk<form.value>(sums[own], chunk, rows[own], panel_of(own, stage), given_.epilogue, shared_.affine,
                                   out);
        if (residual) steps_.release(stage);
      }
    });
  }

  Shared<kTransposed>& shared_;
  const Arguments& given_;
  const int warpgroup_;
  Ring<kSlots> slots_;
  Steps<Shared<kTransposed>::kStages> steps_;
  SplitSums<kColumns> split_;
  ColumnSums<kColumns> columns_;
};

}  // namespace sg
