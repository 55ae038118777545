// The warps that fill a fused convolution's stages: the planner, the gatherers, and the one for the weights.
#pragma once

#include "conv_block.cuh"

namespace sg {

__device__ inline void plan(Bookkeeping& shared, const Arguments& given) {
  const auto& work = given.work;
  const Place place(given);
  Ring slots(shared.slot_barriers);
  // Without `line`, a place is its own row.
  const auto post = [&](const Task& task, const Tile<kBlocks>& tile, const int32_t* line) {
    const int slot = slots.next_empty();
#pragma unroll
    for (int own = 0; own < kBlocks; ++own) {
      int32_t* rows = shared.slots[slot].rows + own * kBlockRows + 4 * lane_index();
      const int at = tile.blocks[own] * kBlockRows + 4 * lane_index();
      if (line && tile.blocks[own] >= 0)
        copy_four_indices(rows, line + at);
      else
        *reinterpret_cast<int4*>(rows) = {at, at + 1, at + 2, at + 3};
    }
    slots.fill_by_copies(slot);
    if (lane_index() == 0) shared.slots[slot].task = task;
    slots.fill_by_stores(slot);
  };

  for_each_part(work, shared.columns, place.share, [&](Tile<kBlocks> tile, int first, int end, int helpers) {
    if (lane_index() < helpers && work.rounds > 2)
      given.scratch[place.block_of(place.share - 1 - lane_index())].prefetch();
    if (kTakesShortcuts && given.shortcut.channels && helpers != kHandOver)
      post({Task::kShortcut, {0}, 0, ceil_div(int(given.shortcut.channels), kStepDepth)}, tile, given.order);
    int chunk, member;
    const int bundles_before = work.bundle.divide(work.chunks.divide(first, chunk), member);
    tile.mask &= __ballot_sync(kAllLanes, __popc(tile.mask & ((1u << lane_index()) - 1)) >= bundles_before);
#pragma unroll 1
    for (int steps = end - first; steps > 0; steps -= work.chunks - chunk, chunk = 0) {
      const int offset = (__ffs(tile.mask) - 1) * work.bundle + member;
      post({Task::kMultiply, {offset}, chunk, min(chunk + steps, int(work.chunks))}, tile,
           given.entries + int64_t(offset) * work.blocks * kBlockRows);
      if (++member == work.bundle) member = 0, tile.mask &= tile.mask - 1;
    }
    post({Task::kFinish, {helpers}, 0, given.epilogue.residual && helpers != kHandOver ? kColumnChunks : 0}, tile,
         given.order);
  });
  post({Task::kStop}, {}, nullptr);
  await_all_copies();
}

template <bool kTransposed>
__device__ inline void gather(Shared<kTransposed>& shared, const Arguments& given, int warp) {
  constexpr int kWarpRows = kRows / kGatherers;
  const Place place(given);
  Ring slots(shared.slot_barriers);
  Ring stages(shared.stage_barriers);
  for (bool waited = false;;) {
    const int slot = slots.next_full();
    const int32_t* indices = shared.slots[slot].rows + warp * kWarpRows;
    const Task task = shared.slots[slot].task;
    RowGather<kWarpRows, kStepDepth> whole(indices);
    const bool used =
        kWarpRows == kSlabRows ? whole.has_rows() : shared.slots[slot].has_rows_in(warp * kWarpRows / kSlabRows);
    if (task.kind == Task::kStop) break;

    const bool finishes = task.kind == Task::kFinish;
    const int channels = finishes ? given.out_channels : task.channels(given), first = finishes ? place.first_column : 0;
    const bool own_rows = finishes || task.is_shortcut();
    const Element* matrix = (own_rows ? given.on_own_rows : given.features) + (place.group * channels + first);
    const int live = finishes ? place.columns : channels, rows = own_rows ? given.rows : INT32_MAX;
    const auto fill = [&](auto&& gather, int chunk) {
      gather.aim(matrix + chunk * kStepDepth, given.groups * channels * sizeof(Element));
      const int stage = stages.next_empty();
      if (!waited) await_earlier_kernel();
      waited = true;
      if (used)
        gather.copy_to(shared.stages[stage].rows + warp * kWarpRows * kRowBytes, rows, live - chunk * kStepDepth);
      stages.fill_by_copies(stage);
    };
#pragma unroll 1
    for (int chunk = task.first_chunk; chunk < task.end_chunk; ++chunk) {
      if (is_whole(live, chunk))
        fill(whole, chunk);
      else
        fill(RowGather<kWarpRows, kStepDepth / 2>(indices), chunk);
    }
    slots.release(slot);
  }
  await_all_copies();
}

template <bool kTransposed>
__device__ inline void bring_weights(Shared<kTransposed>& shared, const Arguments& given, const Weights& maps) {
  const Place place(given);
  Ring stages(shared.stage_barriers);
  await_earlier_kernel();
  for (Ring slots(shared.slot_barriers);;) {
    const int slot = slots.next_full();
    const Task task = shared.slots[slot].task;
    if (task.kind == Task::kStop) break;
    slots.release(slot);
    const int offset = given.mirrored && !task.is_shortcut() ? given.work.offsets - 1 - task.offset : task.offset;
    const CUtensorMap& weights = task.is_shortcut() ? maps.shortcut : maps.own;
#pragma unroll 1
    for (int k = task.first_chunk * kStepDepth; k < task.end_chunk * kStepDepth; k += kStepDepth) {
      const int stage = stages.next_empty();
      auto& target = shared.stages[stage].weights;
      if (task.kind == Task::kFinish) {
        stages.fill_by_stores(stage);
      } else if (is_elected()) {
        uint64_t* barrier = stages.barrier(stage);
        const int rows = kTransposed ? depth_of(given.in_channels, k / kStepDepth) : given.box_rows;
        const int panels = kTransposed ? kColumnChunks : 1;
        arrive_expecting(barrier, panels * rows * kRowBytes);
        if constexpr (kTransposed) {
#pragma unroll 1
          for (int row = 0; row < rows; row += given.box_rows) {
#pragma unroll
            for (int panel = 0; panel < panels; ++panel)
              copy_box(target + panel * kPanelBytes + row * kRowBytes, weights, barrier,
                       place.first_column + panel * kStepDepth, offset, k + row, place.group);
          }
        } else {
          copy_box(target, weights, barrier, k, offset, place.first_column, place.group);
        }
      }
    }
  }
}

}  // namespace sg
