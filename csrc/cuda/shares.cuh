// Deals a layer's steps out in equal shares. A step multiplies one tile by 64 channels of one offset that it uses.
//
// Tiles go heaviest first into a table with one column for each share, to and fro. The table is read column by column,
// and that sequence is cut into equal lengths. So each share gets tiles of every weight, and all shares work on like
// tiles at a time, which keeps gathered rows in L2. A cut may fall inside a tile: the last share to touch it finishes
// it, and the others hand over their sums. That keeps every processor busy on a level with few tiles.
#pragma once

#include "pipeline.cuh"

namespace sg {

constexpr int kBlockRows = 128;
// Two threads measure each.
constexpr int kMostShares = 192;
// A shorter part of a tile is not worth handing over.
constexpr int kLeastPart = 2;

// Divides numbers below 2^31 by multiplying them. A real division would cost the planner's start a hundred cycles.
class Divisor {
 public:
  Divisor(int value = 1) : value_(value) {
    if (value < 2) return;
    shift_ = 31 - __builtin_clz(value - 1);
    reciprocal_ = ceil_div(uint64_t(1) << (32 + shift_), value);
  }

  __host__ __device__ operator int() const { return value_; }
  __device__ int divide(int number) const { return value_ != 1 ? __umulhi(number, reciprocal_) >> shift_ : number; }
  __device__ int remainder(int number) const { return number - divide(number) * value_; }
  __device__ int divide(int number, int& rest) const {
    const int quotient = divide(number);
    rest = number - quotient * value_;
    return quotient;
  }

 private:
  int value_;
  uint32_t reciprocal_ = 0, shift_ = 0;
};

// Consecutive blocks of the schedule, or -1 beyond its end, and the offsets that any of them uses.
template <int kBlocks>
struct Tile {
  int blocks[kBlocks];
  uint32_t mask;
};

template <int kBlocks>
struct Workload {
  const int2* schedule;
  int blocks, offsets, last_bundle, least_steps, finish_steps;
  Divisor bundle, chunks, shares, rounds;

  __device__ Tile<kBlocks> tile_at(int column, int round) const {
    const int first = (round * shares + (round % 2 ? shares - 1 - column : column)) * kBlocks;
    Tile<kBlocks> tile{};
#pragma unroll
    for (int own = 0; own < kBlocks; ++own) {
      // Without a branch, so that many loads are under way at once.
      const int turn = min(first + own, blocks - 1);
      const int2 entry = schedule ? schedule[turn] : int2{turn, (2 << last_bundle) - 1};
      tile.blocks[own] = first + own < blocks ? entry.x : -1, tile.mask |= entry.y;
    }
    return tile;
  }

  __device__ int steps_of(uint32_t mask) const {
    const int overhang = (mask >> last_bundle) * ((last_bundle + 1) * bundle - offsets);
    return (__popc(mask) * bundle - overhang) * chunks;
  }

  __device__ int length_at(int column, int round) const {
    const Tile<kBlocks> tile = tile_at(column, round);
    return tile.blocks[0] < 0 ? 0 : steps_of(tile.mask) + finish_steps;
  }
};

// Before a step of the tile at a position in the sequence. Cuts are `spacing` apart.
struct Cut {
  int position, step, spacing;
};

struct alignas(16) Columns {
  int lengths[kMostShares];

  // For the whole block, ahead of a __syncthreads.
  template <class Work>
  __device__ void measure(const Work& work) {
    constexpr int kAtOnce = 4;
    const int column = threadIdx.x / 2;
    int length = 0;
    if (column < work.shares) {
#pragma unroll 1
      for (int round = threadIdx.x % 2; round < work.rounds; round += 2 * kAtOnce) {
#pragma unroll
        for (int later = 0; later < kAtOnce; ++later) length += work.length_at(column, round + 2 * later);
      }
    }
    length += __shfl_xor_sync(kAllLanes, length, 1);
    if (threadIdx.x % 2 == 0 && column < kMostShares) lengths[column] = length;
  }

  // For a warp, whose lower half finds the cut before the share and whose upper half finds the one after it.
  template <class Work>
  __device__ Cut cut(const Work& work, int share) const {
    constexpr int kEach = kMostShares / 16;
    int stretch = 0;
#pragma unroll
    for (int quad = 0; quad < kEach / 4; ++quad) {
      const int4 four = reinterpret_cast<const int4*>(lengths + lane_index() % 16 * kEach)[quad];
      stretch += four.x + four.y + four.z + four.w;
    }
    const int total = __reduce_add_sync(kAllLanes, lane_index() < 16 ? stretch : 0);
    const int size = max(work.shares.divide(total + work.shares - 1), work.least_steps),
              wanted = (share + lane_index() / 16) * size;
    int point = min(wanted, total - 1), length, round = 0;
    int column = kEach * locate(point, length = stretch);
    column += locate(point, length = lane_index() % 16 < kEach ? lengths[column + lane_index() % 16] : 0);
    for (bool found = false; !__all_sync(kAllLanes, found);) {
      int rest = point, next = work.length_at(column, round + lane_index() % 16);
      const int further = locate(rest, next);
      if (!found) point = rest, length = next, round += further, found = further < 16;
    }
    // Half of the epilogue's length lies on either side, so that a cut there moves to the nearer end.
    const int step = point - work.finish_steps / 2, position = column * work.rounds + round;
    if (wanted >= total) return {work.shares * work.rounds, 0, 0};
    if (step < kLeastPart) return {position, 0, 0};
    if (step > length - work.finish_steps - kLeastPart) return {position + 1, 0, 0};
    return {position, step, size};
  }

 private:
  // For half a warp, with its lanes' lengths end to end: the lane that holds `point`, or 16 if none does. The point
  // becomes relative to where that lane starts, and the length becomes that lane's.
  __device__ static int locate(int& point, int& length) {
    int end = length;
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, distance, 16);
      if (lane_index() % 16 >= distance) end += earlier;
    }
    const int lane = __popc(__ballot_sync(kAllLanes, end <= point) >> (lane_index() & 16) & 0xFFFF);
    point -= __shfl_sync(kAllLanes, lane < 16 ? end - length : end, min(lane, 15), 16);
    length = __shfl_sync(kAllLanes, length, lane, 16);
    return lane;
  }
};

constexpr int kHandOver = -1;

// For a warp: calls `visit(tile, first_step, end_step, helpers)` for each of a share's parts of a tile. `helpers` is
// how many shares hand their sums over to this part, or else kHandOver.
//
// The part to hand over comes first, and the one that needs help last. So a block waits only for blocks that started
// before it, and seldom for long.
template <int kBlocks, class Visit>
__device__ inline void for_each_part(const Workload<kBlocks>& work, const Columns& columns, int share, Visit visit) {
  const auto of_lane = [](auto value, int lane) { return __shfl_sync(kAllLanes, value, lane); };
  const Cut cut = columns.cut(work, share);
  const Cut begin{of_lane(cut.position, 0), of_lane(cut.step, 0), of_lane(cut.spacing, 0)};
  const int end = of_lane(cut.position, 16), end_step = of_lane(cut.step, 16);
  const int hands_over = end_step > 0, turns = end - begin.position + hands_over;
  Tile<kBlocks> ahead;
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    if (turn % 32 == 0) {
      // Each lane fetches one of the next tiles. Whole tiles start at the top of a column, as in the other shares.
      const int first = begin.position + (begin.step > 0), whole = turn + lane_index() - hands_over;
      int position = min(work.rounds.divide(first + work.rounds - 1) * work.rounds, end) + whole;
      if (position >= end) position -= end - first;
      if (whole >= end - first) position = begin.position;
      if (whole < 0) position = end;
      ahead = work.tile_at(work.rounds.divide(position), work.rounds.remainder(position));
    }
    Tile<kBlocks> tile{{}, of_lane(ahead.mask, turn)};
#pragma unroll
    for (int own = 0; own < kBlocks; ++own) tile.blocks[own] = of_lane(ahead.blocks[own], turn);
    const bool partial = hands_over && !turn, last = turn + 1 == turns;
    const int first_step = last * begin.step;
    int helpers = partial ? kHandOver : 0;
    if (!partial) {
#pragma unroll 1
      for (int cut = first_step; cut >= kLeastPart; cut -= begin.spacing) ++helpers;
    }
    if (tile.blocks[0] >= 0) visit(tile, first_step, partial ? end_step : work.steps_of(tile.mask), helpers);
  }
}

}  // namespace sg
