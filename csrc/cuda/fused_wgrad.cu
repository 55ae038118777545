// The fused weight gradient on Hopper. A block sums one share of one offset's pairs, 64 pairs a step, for 128
// output channels by kColumns input channels. Both operands are gathered.
#include "pipeline.cuh"

namespace sg {

constexpr int kSlabs = kMultipliers, kRows = kSlabs * kSlabRows;
constexpr int kThreads = (kMultipliers + 1) * kGroupThreads;
constexpr int kWarpRows = kStepDepth / kGroupWarps;
// How many steps ahead a gathering warp asks for its pairs. There are no more stages than this, so waiting for pairs
// never waits for rows that are still on their way.
constexpr int kLookahead = kMostStages;

struct Arguments {
  const Element *features, *gradient;
  SgPairs pairs;
  const int32_t* plan;
  float* sums;
  int offsets, groups, in_channels, out_channels, row_blocks, column_blocks;
};

template <int kColumns>
struct Shared {
  static constexpr int kPanels = ceil_div(kColumns, kStepDepth);
  struct Stage {
    char gradient[kSlabs][kPanelBytes], features[kPanels][kPanelBytes];
  };
  // A warp's sources, and then its targets.
  using Ahead = int32_t[kGroupWarps][kLookahead][2 * kWarpRows];
  static constexpr int kStages = stages_beside(sizeof(Ahead), sizeof(Stage));

  Stage stages[kStages];
  Ahead ahead;
  Barriers<kStages> stage_barriers;
};

// Blocks that gather the same pairs run side by side.
template <int kColumns>
struct Place {
  int first_column, first_row, group, share, offset = 0, first_step = 0, stride = 1, end_step = 0;

  __device__ explicit Place(const Arguments& given) {
    first_column = blockIdx.x % given.column_blocks * kColumns;
    first_row = blockIdx.x / given.column_blocks % given.row_blocks * kRows;
    const int block = blockIdx.x / given.column_blocks / given.row_blocks;
    group = block % given.groups, share = block / given.groups;
    for (int first = 0; first < given.offsets; first += 32) {
      const int earlier = first + threadIdx.x % 32;
      offset += __popc(__ballot_sync(kAllLanes, earlier < given.offsets && given.plan[earlier + 1] <= share));
    }
    if (offset == given.offsets) return;
    first_step = share - given.plan[offset], stride = given.plan[offset + 1] - given.plan[offset];
    end_step = ceil_div(given.pairs.counts[offset], kStepDepth);
  }
};

template <int kColumns>
__device__ inline void gather(Shared<kColumns>& shared, const Arguments& given, const Place<kColumns>& place,
                              int warp) {
  constexpr int kLanes = kWarpRows / 4;
  const int lane = lane_index();
  const int32_t* line = (lane < kLanes ? given.pairs.sources : given.pairs.targets) + place.offset * given.pairs.pitch +
                        warp * kWarpRows + lane % kLanes * 4;
  const auto look_ahead = [&](int slot, int step) {
    if (step < place.end_step && lane < 2 * kLanes)
      copy_four_indices(shared.ahead[warp][slot] + 4 * lane, line + step * kStepDepth);
    end_group_of_copies();
  };
  for (int slot = 0; slot < kLookahead; ++slot) look_ahead(slot, place.first_step + slot * place.stride);

  // A panel beyond the layer's channels reaches only sums that are never stored, so it is left as it is.
  const auto copy = [&](const auto& rows, const auto& panels, int channels) {
#pragma unroll
    for (int panel = 0; panel < sizeof(panels) / kPanelBytes; ++panel)
      if (panel * kStepDepth < channels)
        rows.copy_to(panels[panel] + warp * kWarpRows * kRowBytes, INT32_MAX, channels, panel * kStepDepth);
  };
  Ring stages(shared.stage_barriers);
#pragma unroll 1
  for (int step = place.first_step, slot = 0; step < place.end_step;
       step += place.stride, slot = (slot + 1) % kLookahead) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kLookahead - 1) : "memory");
    __syncwarp();
    RowGather<kWarpRows, kStepDepth> sources(shared.ahead[warp][slot]), targets(shared.ahead[warp][slot] + kWarpRows);
    sources.aim(given.features + (place.group * given.in_channels + place.first_column),
                given.groups * given.in_channels * sizeof(Element));
    targets.aim(given.gradient + (place.group * given.out_channels + place.first_row),
                given.groups * given.out_channels * sizeof(Element));
    const int stage = stages.next_empty();
    copy(targets, shared.stages[stage].gradient, given.out_channels - place.first_row);
    copy(sources, shared.stages[stage].features, given.in_channels - place.first_column);
    stages.fill_by_copies(stage);
    __syncwarp();
    look_ahead(slot, step + kLookahead * place.stride);
  }
  await_all_copies();
}

template <int kColumns>
__device__ inline void multiply(Shared<kColumns>& shared, const Arguments& given, const Place<kColumns>& place,
                                int slab) {
  Sums<kColumns> sums;
  Steps<Shared<kColumns>::kStages> steps(shared.stage_barriers);
  sums.pin();
#pragma unroll 1
  for (int step = place.first_step; step < place.end_step; step += place.stride) {
    const int stage = steps.next_full();
    steps.run(stage, [&] {
      sums.template add_product<Major::MN, Major::MN, kStepDepth>(shared_address(shared.stages[stage].gradient[slab]),
                                                                  shared_address(shared.stages[stage].features));
    });
  }
  steps.await_products();
  sums.pin();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = place.first_row + slab * kSlabRows + sums.row(half);
    float* line =
        given.sums + (int64_t(place.share * given.groups + place.group) * given.out_channels + row) * given.in_channels;
#pragma unroll
    for (int octet = 0; octet < kColumns / 8; ++octet) {
      const int column = place.first_column + sums.column(octet);
      if (row < given.out_channels && column < given.in_channels)
        *reinterpret_cast<float2*>(line + column) = {sums.at(half, octet, 0), sums.at(half, octet, 1)};
    }
  }
}

template <int kColumns>
__global__ __launch_bounds__(kThreads, 1) void hopper_wgrad(const __grid_constant__ Arguments given) {
  auto& shared = aligned_shared<Shared<kColumns>>();
  const int warp = warp_index();
  if (warp == 0) shared.stage_barriers.init(kGroupThreads, kMultiplyingWarps);
  __syncthreads();
  await_earlier_kernel();
  const Place<kColumns> place(given);
  if (place.offset == given.offsets) return;
  if (warp < kMultiplyingWarps) {
    multiply(shared, given, place, warp / kGroupWarps);
  } else {
    gather(shared, given, place, warp - kMultiplyingWarps);
  }
}

template <int kColumns>
const char* launch_wgrad(int device, void* stream, Arguments given, int shares) {
  given.row_blocks = ceil_div(given.out_channels, kRows), given.column_blocks = ceil_div(given.in_channels, kColumns);
  const dim3 grid(shares * given.groups * given.row_blocks * given.column_blocks);
  const Launch how{grid, kThreads, sizeof(Shared<kColumns>) + kSharedAlignment, stream, true};
  return launch<hopper_wgrad<kColumns>>(device, how, given);
}

}  // namespace sg

const char* sg_fused_wgrad(const SgLayer* layer, const SgPairs* pairs, const SgOperands* operands, int32_t shares,
                           int32_t columns) {
  using namespace sg;
  const OnDevice on(layer->device);
  if (on.error) return message_of(on.error);
  Arguments given{static_cast<const Element*>(operands->features), static_cast<const Element*>(operands->factor),
                  *pairs, static_cast<const int32_t*>(operands->scratch), static_cast<float*>(operands->out)};
  given.offsets = layer->offsets, given.groups = layer->groups, given.in_channels = layer->in_channels,
  given.out_channels = layer->out_channels;
  // One library has them all, as nvcc takes ten times as long over the headers as over one of them.
  switch (columns) {
    case 96:
      return launch_wgrad<96>(layer->device, operands->stream, given, shares);
    case 128:
      return launch_wgrad<128>(layer->device, operands->stream, given, shares);
    case 192:
      return launch_wgrad<192>(layer->device, operands->stream, given, shares);
    case 256:
      return launch_wgrad<256>(layer->device, operands->stream, given, shares);
  }
  return "no tile has so many columns";
}
