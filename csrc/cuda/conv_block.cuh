// What the warps of a fused convolution's thread block share.
#pragma once

#include "epilogue.cuh"
#include "handover.cuh"
#include "pipeline.cuh"
#include "shares.cuh"

namespace sg {

constexpr int kRows = SG_ROWS, kColumns = SG_COLUMNS, kColumnChunks = ceil_div(kColumns, kStepDepth);
constexpr int kBlocks = kRows / kBlockRows, kSlabsEach = kRows / kSlabRows / kMultipliers;
constexpr int kGatherers = SG_GATHERERS, kPlanningWarp = kMultiplyingWarps + kGatherers,
              kWeightsWarp = kPlanningWarp + 1;
constexpr int kThreads = ceil_div(kWeightsWarp + 1, kGroupWarps) * kGroupThreads;
constexpr int kSlots = 16;
constexpr int kGathererRegisters = kRows / kGatherers == 64 ? 80 : 64, kPlannerRegisters = 32;
constexpr int kMultiplierRegisters = kRows == 256 ? 200 : 208;
using Scratch = Handover<kSlabsEach, kColumns>;

struct Arguments {
  Workload<kBlocks> work;
  const Element* features;
  Element* out;
  const int32_t *entries, *order;
  Scratch* scratch;
  uint64_t token;
  Epilogue epilogue;
  int rows, groups, in_channels, out_channels, gap;
  // TMA is slow to fill rows beyond the weight with zeros, so a box has no more rows than it needs. For that, blocks
  // take equal numbers of columns.
  int block_columns, box_rows;
  bool mirrored, settled;
  float* column_sums;
  SgShortcut shortcut;
  // The residual, or the shortcut's features.
  const Element* on_own_rows;
};

struct Weights {
  CUtensorMap own, shortcut;
};

// Blocks that gather the same rows run side by side.
struct Place {
  int group = blockIdx.y, share = blockIdx.z, first_column, columns;

  __device__ explicit Place(const Arguments& given)
      : first_column(blockIdx.x * given.block_columns),
        columns(min(given.block_columns, given.out_channels - first_column)) {}

  __device__ int block_of(int share) const { return (share * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
};

// Takes one stage for each chunk of a step's channels: to multiply at one offset or by the shortcut's weight, or, for
// a residual, to finish a part.
struct alignas(16) Task {
  enum { kMultiply, kShortcut, kFinish, kStop } kind;
  union {
    int offset, helpers;
  };
  int first_chunk, end_chunk;

  __device__ bool is_shortcut() const { return kTakesShortcuts && kind == kShortcut; }
  __device__ int channels(const Arguments& given) const {
    return is_shortcut() ? int(given.shortcut.channels) : given.in_channels;
  }
};

struct Bookkeeping {
  struct Slot {
    Task task;
    // The rows to multiply, or those to finish.
    int32_t rows[kRows];

    __device__ bool has_rows_in(int slab) const {
      const int2 two = reinterpret_cast<const int2*>(rows + slab * kSlabRows)[lane_index()];
      return __any_sync(kAllLanes, (two.x & two.y) >= 0);
    }
  } slots[kSlots];
  Barriers<kSlots> slot_barriers;
  Affine<kColumns> affine;
  Columns columns;
};

template <bool kTransposed>
struct Shared : Bookkeeping {
  struct Stage {
    char rows[kRows * kRowBytes], weights[kTransposed ? kColumnChunks * kPanelBytes : kColumns * kRowBytes];
  };
  static constexpr int kStages = stages_beside(sizeof(Bookkeeping), sizeof(Stage));

  Barriers<kStages> stage_barriers;
  alignas(kSharedAlignment) Stage stages[kStages];
};

// In half precision, a last chunk of at most 32 channels takes half a step.
__host__ __device__ inline bool is_whole(int channels, int chunk) {
  return kSplits || channels - chunk * kStepDepth > kStepDepth / 2;
}
__host__ __device__ inline int depth_of(int channels, int chunk) {
  return is_whole(channels, chunk) ? kStepDepth : kStepDepth / 2;
}

}  // namespace sg
