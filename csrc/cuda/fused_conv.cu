// The fused dataflow on Hopper: forward or, if SG_TRANSPOSED, input gradient, for tiles of SG_ROWS by SG_COLUMNS.
//
// A block stays for its whole share of the layer, and its pipeline never drains between offsets or tiles. The planning
// warp turns the share into tasks, each with its row indices. SG_GATHERERS warps copy those rows with cp.async,
// while one more warp has TMA bring the weights. The multiplying warpgroups take slabs of 64 rows, pass over a slab
// that has no row at an offset, and finish their rows. A residual reaches them through the pipeline too, and
// a shortcut is one more task at a tile's start.
#include <dlfcn.h>
#include <sys/random.h>

#include "conv_feeders.cuh"
#include "conv_multiplier.cuh"

namespace sg {

static_assert(!(SG_TRANSPOSED && kSplits), "in fp32 the weight is transposed when it is split");

template <bool kTransposed>
__global__ __launch_bounds__(kThreads, 1) void hopper_conv(const __grid_constant__ Weights weights,
                                                           const __grid_constant__ Arguments given) {
  auto& shared = aligned_shared<Shared<kTransposed>>();
  const int warp = warp_index();
  if (warp == kWeightsWarp) {
    prefetch_tensor_map(weights.own);
    if (kTakesShortcuts && given.shortcut.channels) prefetch_tensor_map(weights.shortcut);
    shared.stage_barriers.init(32 * kGatherers + 1, kMultiplyingWarps);
  }
  if (warp == kPlanningWarp) shared.slot_barriers.init(32 + 1, kMultiplyingWarps + kGatherers + 1);
  if (!given.settled) await_earlier_kernel();
  shared.columns.measure(given.work);
  __syncthreads();
  const auto others = [&] {
    if (warp == kPlanningWarp) plan(shared, given);
    if (warp == kWeightsWarp) bring_weights(shared, given, weights);
  };
  if (warp < kMultiplyingWarps) {
    set_registers<kThreads, kMultiplierRegisters>();
    Multiplier<kTransposed>(shared, given, warp / kGroupWarps).run();
  } else if (warp < kMultiplyingWarps + kGroupWarps) {
    set_registers<kThreads, kGathererRegisters>();
    if (warp < kPlanningWarp) gather(shared, given, warp - kMultiplyingWarps);
    if (kGatherers < 4) others();
  } else {
    set_registers<kThreads, kPlannerRegisters>();
    if (kGatherers == 4) others();
  }
}

// With an axis for the groups, so that whatever lies beyond a group's channels reads as zeros.
inline const char* describe_weights(CUtensorMap& map, const SgLayer& layer, const void* weight, int box_rows) {
  // Found at run time, so that the library loads on a machine without a driver.
  static const auto encode = [] {
    if (recorder.encode) return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(recorder.encode);
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver ? dlsym(driver, "cuTensorMapEncodeTiled")
                                                                      : driver);
  }();
  if (!encode) return "the driver has no cuTensorMapEncodeTiled";
  const int64_t in_channels = kSplits ? ceil_div(layer.in_channels, kStepDepth) * kStepDepth : layer.in_channels;
  const cuuint64_t inner = layer.transposed ? layer.out_channels : in_channels,
                   outer = in_channels * layer.out_channels / inner;
  const cuuint64_t sizes[] = {inner, cuuint64_t(layer.offsets), outer, cuuint64_t(layer.groups)};
  const bool offsets_first = layer.transposed == SG_OFFSETS_FIRST;
  const cuuint64_t line = inner * sizeof(Element);
  const cuuint64_t strides[] = {line * (offsets_first ? outer : 1), line * (offsets_first ? 1 : sizes[1]),
                                line * sizes[1] * outer};
  const cuuint32_t box[] = {kStepDepth, 1, cuuint32_t(box_rows), 1}, ones[] = {1, 1, 1, 1};
  const auto type = kSplits ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const CUresult result =
      encode(&map, type, 4, const_cast<void*>(weight), sizes, strides, box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? nullptr : "the driver refuses the weight's tensor map";
}

inline uint64_t next_token() {
  // Each library starts elsewhere. <random> would take a tenth of the time to compile.
  static std::atomic<uint64_t> token = [] {
    uint64_t start;
    return getrandom(&start, sizeof start, 0) == sizeof start ? start : reinterpret_cast<uint64_t>(&next_token) << 16;
  }();
  return token += 0x9E3779B97F4A7C15;
}

inline Workload<kBlocks> workload_of(const SgLayer& layer, const SgSharing& sharing, const SgTiles& tiles) {
  Workload<kBlocks> work;
  work.schedule = reinterpret_cast<const int2*>(tiles.schedule);
  work.blocks = tiles.pitch / kBlockRows;
  work.offsets = layer.offsets;
  work.last_bundle = (layer.offsets - 1) / tiles.bundle;
  work.least_steps = sharing.least_steps;
  work.finish_steps = sharing.finish_steps;
  work.bundle = tiles.bundle;
  work.chunks = ceil_div(layer.in_channels, kStepDepth);
  work.shares = sharing.shares;
  work.rounds = ceil_div(ceil_div(work.blocks, kBlocks), work.shares);
  return work;
}

inline Arguments arguments_of(const SgLayer& layer, const SgSharing& sharing, const SgTiles& tiles,
                              const SgOperands& operands) {
  Arguments given{workload_of(layer, sharing, tiles),
                  static_cast<const Element*>(operands.features),
                  static_cast<Element*>(operands.out),
                  tiles.entries,
                  tiles.order,
                  static_cast<Scratch*>(operands.scratch),
                  next_token()};
  given.column_sums = operands.column_sums;
  given.rows = tiles.rows, given.mirrored = tiles.mirrored, given.settled = tiles.settled;
  given.groups = layer.groups, given.in_channels = layer.in_channels, given.out_channels = layer.out_channels;
  given.block_columns = ceil_div(ceil_div(given.out_channels, ceil_div(given.out_channels, kColumns)), 8) * 8;
  given.box_rows = layer.transposed ? depth_of(given.in_channels, given.work.chunks - 1) : given.block_columns;
  return given;
}

template <bool kTransposed>
const char* launch_conv(int device, void* stream, const Weights& weights, const Arguments& given) {
  const dim3 grid(ceil_div(given.out_channels, given.block_columns), given.groups, given.work.shares);
  const Launch how{grid, kThreads, sizeof(Shared<kTransposed>) + kSharedAlignment, stream, true};
  return launch<hopper_conv<kTransposed>>(device, how, weights, given);
}

}  // namespace sg

int32_t sg_fused_scratch() { return sizeof(sg::Scratch); }

const char* sg_fused_conv(const SgLayer* layer, const SgSharing* sharing, const SgTiles* tiles,
                          const SgOperands* operands, const SgEpilogue* epilogue, const SgShortcut* shortcut) {
  using namespace sg;
  if (!tiles->rows) return nullptr;
  if (layer->transposed && epilogue && (!epilogue->residual || epilogue->activation))
    return "the input gradient's epilogue has a residual and no activation";
  if (bool(layer->transposed) != SG_TRANSPOSED) return "this library was built for the other direction";
  if ((epilogue && epilogue->activation > SG_RELU) != SG_ANY_ACTIVATION)
    return "this library was built for other activations";
  if (operands->column_sums && (layer->transposed || kSplits || SG_ANY_ACTIVATION))
    return "this library sums no columns";
  if (operands->column_sums && epilogue && epilogue->gap) return "column sums take no gap";
  if (shortcut && !(kTakesShortcuts && layer->groups == 1 && epilogue && !epilogue->residual && !operands->column_sums))
    return "this launch takes no shortcut";
  if (sharing->shares < 1 || sharing->shares > kMostShares) return "the number of shares is out of range";
  const OnDevice on(layer->device);
  if (on.error) return message_of(on.error);

  const int64_t finish_steps = sharing->finish_steps + (shortcut ? ceil_div(shortcut->channels, kStepDepth) : 0);
  if (tiles->pitch / kBlockRows * (layer->offsets * ceil_div(layer->in_channels, kStepDepth) + finish_steps) > 1 << 30)
    return "the layer has over 2^30 steps";
  Arguments given = arguments_of(*layer, {sharing->shares, sharing->least_steps, finish_steps}, *tiles, *operands);
  if (epilogue) given.epilogue = Epilogue(*epilogue), given.gap = epilogue->gap;
  given.on_own_rows = shortcut ? static_cast<const Element*>(shortcut->features) : given.epilogue.residual;
  Weights weights{};
  if (const char* error = describe_weights(weights.own, *layer, operands->factor, given.box_rows)) return error;
  if (shortcut) {
    const SgLayer linear{layer->device, 1, 1, shortcut->channels, layer->out_channels};
    if (const char* error = describe_weights(weights.shortcut, linear, shortcut->weight, given.box_rows)) return error;
    given.shortcut = *shortcut;
  }
  return launch_conv<SG_TRANSPOSED>(layer->device, operands->stream, weights, given);
}
