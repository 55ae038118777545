// Products that leave out zeros, which are half of what a ReLU passes on.
//
// A register tile cannot, since its rows have their zeros in different places. So these take one row at a time and
// read the weights from the first cache. Terms are added in the tile's order, which gives the tile's results.
#pragma once

#include <algorithm>

#ifdef __linux__
#include <unistd.h>
#endif

#include "api.h"
#include "tiles.h"

namespace sg {

// With fewer sums in flight, each multiplication waits for the one before it.
constexpr int kLeastSkippingVectors = 6, kMostSkippingVectors = 12;
constexpr int64_t kLeastSkippingInputs = 32;
constexpr int64_t kSampledRows = 64;

// Judged on a sample of the rows that `sources` name.
inline bool skipping_pays(const sg_channels& channels, const float* features, const int32_t* sources,
                          const int32_t* sources_end) {
  if (channels.in_channels < kLeastSkippingInputs || channels.out_channels < kLeastSkippingVectors * kLanes)
    return false;
  const int64_t pairs = sources_end - sources, rows = std::min(pairs, kSampledRows);
  const int64_t stride = channels.groups * channels.in_channels;
  int64_t nonzero = 0;
  for (int64_t n = 0; n < rows; n++) {
    const float* row = features + sources[n * pairs / rows] * stride;
    nonzero += std::count_if(row, row + stride, [](float value) { return value != 0; });
  }
  return nonzero < kSkippingDensity * rows * stride;
}

// `count` is whole vectors.
inline bool all_finite(const float* values, int64_t count) {
  uint64_t found = 0;
  for (int64_t n = 0; n < count; n += kLanes) found |= nonzero_lanes(load(values + n) * 0.0f);
  return !found;
}

inline int64_t first_cache_bytes() {
  constexpr int64_t kLeast = 32768;
#ifdef _SC_LEVEL1_DCACHE_SIZE
  static const int64_t reported = sysconf(_SC_LEVEL1_DCACHE_SIZE);
  return std::max(reported, kLeast);
#else
  return kLeast;
#endif
}

// The inputs are cut into even spans, whose weights stay in the first cache and whose channels have a bit in one word.
inline int64_t span_of(int64_t in_channels, int64_t panel_floats) {
  const int64_t fitting = first_cache_bytes() * 3 / 4 / (panel_floats * sizeof(float));
  const int64_t most = std::min<int64_t>(fitting, 64) / kLanes * kLanes;
  return ceil_div(in_channels, ceil_div(in_channels, most) * kLanes) * kLanes;
}

inline uint64_t nonzero_bits(const float* values, int64_t count) {
  uint64_t bits = 0;
  int64_t n = 0;
  for (; n + kLanes <= count; n += kLanes) bits |= nonzero_lanes(load(values + n)) << n;
  for (; n < count; n++) bits |= uint64_t{values[n] != 0} << n;
  return bits;
}

// Adds `factors[n]` times line n of a panel to the sums at `at`, for each bit n.
template <int Vectors>
inline void add_chosen_lines(uint64_t bits, const float* factors, const float* lines, float* at) {
  if (!bits) return;
  Vector sums[Vectors];
  SG_UNROLLED for (int v = 0; v < Vectors; v++)
    sums[v] = load(at + v * kLanes);
  do {
    const int64_t n = __builtin_ctzll(bits);
    const float* line = lines + n * (Vectors * kLanes);
    SG_UNROLLED for (int v = 0; v < Vectors; v++)
      sums[v] += factors[n] * load(line + v * kLanes);
  } while (bits &= bits - 1);
  SG_UNROLLED for (int v = 0; v < Vectors; v++)
    store(at + v * kLanes, sums[v]);
}

// Meanwhile it fetches the rows of later pairs, the next pair's sums, and the weights of the next span.
template <int Vectors>
void multiply_skipping(const Products& p, const int32_t* sources, const int32_t* targets, int64_t pairs,
                       bool needs_zeros) {
  constexpr int64_t kFloats = Vectors * kLanes, kPairsAhead = 3, kWeightLinesPerPair = 8;
  if (!pairs) return;
  const int64_t span = span_of(p.in_channels, kFloats);
  auto sums_of = [&](int64_t pair) { return p.sums + (targets[pair] - p.first_row) * kFloats; };
  for (int64_t k = 0; k < p.in_channels; k += span) {
    const int64_t count = std::min(span, p.in_channels - k);
    const uint64_t forced = needs_zeros ? ~uint64_t{0} >> (64 - count) : 0;
    auto row_of = [&](int64_t pair) { return p.features + sources[pair] * p.stride + k; };
    const float *weights = p.weights + k * kFloats, *later = weights + count * kFloats;
    const float* later_end = later + std::min(span, p.in_channels) * kFloats;
    uint64_t bits = nonzero_bits(row_of(0), count);
    for (int64_t pair = 0; pair < pairs; pair++) {
      const int64_t next = std::min(pair + 1, pairs - 1), ahead = std::min(pair + kPairsAhead, pairs - 1);
      for (int64_t n = 0; n < count; n += kLineFloats) __builtin_prefetch(row_of(ahead) + n);
      SG_UNROLLED for (int64_t n = 0; n < kFloats; n += kLineFloats)
        __builtin_prefetch(sums_of(next) + n);
      if (later < later_end) {
        for (int n = 0; n < kWeightLinesPerPair; n++, later += kLineFloats) __builtin_prefetch(later, 0, 2);
      }
      // Found a pair early, so that the end of each loop is known before its products are done.
      const uint64_t next_bits = nonzero_bits(row_of(next), count);
      add_chosen_lines<Vectors>(bits | forced, row_of(pair), weights, sums_of(pair));
      bits = next_bits;
    }
  }
}

}  // namespace sg
