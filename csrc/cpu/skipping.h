// Products that leave out zeros, which are half of what a ReLU passes on.
//
// A register tile cannot, since its rows have their zeros in different places. So these take one row at a time and
// read the weights from the first cache. Terms are added in the tile's order, which gives the tile's results.
#pragma once

#include <algorithm>
#include <utility>

#ifdef __linux__
#include <unistd.h>
#endif

#include "api.h"
#include "runtime.h"
#include "tiles.h"

namespace sg {

// With fewer sums in flight, each multiplication waits for the one before it.
constexpr int kLeastSkippingVectors = 6, kMostSkippingVectors = 12;
constexpr int64_t kLeastSkippingInputs = 32;
constexpr int64_t kSampledRows = 64;
// A span's channels have a bit each in one word.
constexpr int64_t kMostSpan = 64;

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

// A narrower panel leaves more of the first cache free, as long as it keeps the multipliers busy.
inline Panels skipping_panels(int64_t channels) {
  constexpr int64_t kEnoughVectors = 8;
  const int64_t vectors = ceil_div(channels, kLanes), count = std::max<int64_t>(vectors / kEnoughVectors, 1);
  return Panels(channels, std::min<int64_t>(ceil_div(vectors, count), kMostSkippingVectors));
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

// The inputs are cut into even spans, whose weights stay in the first cache.
inline int64_t span_of(int64_t in_channels, int64_t panel_floats) {
  const int64_t fitting = first_cache_bytes() * 3 / 4 / (panel_floats * sizeof(float));
  const int64_t most = std::min<int64_t>(fitting, kMostSpan) / kLanes * kLanes;
  return ceil_div(in_channels, ceil_div(in_channels, most) * kLanes) * kLanes;
}

inline uint64_t nonzero_bits(const float* values, int64_t count) {
  uint64_t bits = 0;
  int64_t n = 0;
  for (; n + kLanes <= count; n += kLanes) bits |= nonzero_lanes(load(values + n)) << n;
  for (; n < count; n++) bits |= uint64_t{values[n] != 0} << n;
  return bits;
}

inline int64_t rows_named(const int32_t* sources, const int32_t* sources_end) {
  int32_t last = -1;
  for (; sources < sources_end; sources++) last = std::max(last, *sources);
  return int64_t{last} + 1;
}

// Which features are not zero, as a word for each span of each row. Every pair and panel that reads a row shares them.
class Nonzeros {
 public:
  Nonzeros(const sg_channels& channels, int64_t panel_floats, int64_t rows)
      : span(span_of(std::max<int64_t>(channels.in_channels, 1), panel_floats)),
        rows(rows),
        channels_(channels),
        spans_(ceil_div(channels.in_channels, span)),
        words_(channels.groups * spans_ * rows) {}

  // With `every`, zeros count as well.
  void find(const sg_pool& pool, const float* features, bool every) const {
    run_tasks(pool, ceil_div(rows, SG_BLOCK_ROWS), [&](int64_t block) {
      for (int64_t row = block * SG_BLOCK_ROWS; row < std::min((block + 1) * SG_BLOCK_ROWS, rows); row++) {
        uint64_t* word = words_ + row;
        for (int64_t group = 0; group < channels_.groups; group++) {
          const float* values = features + (row * channels_.groups + group) * channels_.in_channels;
          for (int64_t k = 0; k < channels_.in_channels; k += span, word += rows) {
            const int64_t count = std::min(span, channels_.in_channels - k);
            *word = every ? ~uint64_t{0} >> (64 - count) : nonzero_bits(values + k, count);
          }
        }
      }
    });
  }

  // Each row's word for the span that starts at `channel`.
  const uint64_t* of(int64_t group, int64_t channel) const { return words_ + (group * spans_ + channel / span) * rows; }

  const int64_t span, rows;

 private:
  const sg_channels& channels_;
  const int64_t spans_;
  const Buffer<uint64_t> words_;
};

// One span of one pair.
struct Term {
  uint64_t bits;
  const float* factors;
  float* sums;
};

// The terms of one offset in a task, by their numbers of bits. The processor then foresees where each one's loop ends.
// Their rows are distinct, so their order changes no sum.
class Terms {
 public:
  static constexpr int64_t kAhead = 3;

  explicit Terms(int64_t most) : words_(most), terms_(most + kAhead) {}

  void list(const Products& p, int64_t sums_stride, const uint64_t* words, const int32_t* sources,
            const int32_t* targets, int64_t pairs) {
    int32_t places[kMostSpan + 1] = {};
    for (int64_t pair = 0; pair < pairs; pair++) places[__builtin_popcountll(words_[pair] = words[sources[pair]])]++;
    // Those without a bit go last, and are left out.
    count = pairs - places[0];
    for (int32_t bits = kMostSpan, place = 0; bits >= 0; bits--) place += std::exchange(places[bits], place);
    for (int64_t pair = 0; pair < pairs; pair++) {
      const uint64_t bits = words_[pair];
      terms_[places[__builtin_popcountll(bits)]++] = {bits, p.features + sources[pair] * p.stride,
                                                      p.sums + (targets[pair] - p.first_row) * sums_stride};
    }
    std::fill_n(terms_ + count, kAhead, terms_[0]);
  }

  // `kAhead` more follow the last, to be fetched.
  const Term* begin() const { return terms_; }
  int64_t count = 0;

 private:
  Buffer<uint64_t> words_;
  Buffer<Term> terms_;
};

// Adds `factors[n]` times line n of a panel to the sums at `at`, for each bit n.
template <int Vectors>
__attribute__((always_inline)) inline void add_chosen_lines(uint64_t bits, const float* factors, const float* lines,
                                                            int64_t pitch, float* at) {
  Vector sums[Vectors];
  SG_UNROLLED for (int v = 0; v < Vectors; v++)
    sums[v] = load(at + v * kLanes);
  do {
    const int64_t n = __builtin_ctzll(bits);
    const float* line = lines + n * pitch;
    // Keeps the address in one register. On Intel, an FMA whose address has an index takes two slots to issue.
    __asm__("" : "+r"(line));
    SG_UNROLLED for (int v = 0; v < Vectors; v++)
      sums[v] += factors[n] * load(line + v * kLanes);
  } while (bits &= bits - 1);
  SG_UNROLLED for (int v = 0; v < Vectors; v++)
    store(at + v * kLanes, sums[v]);
}

// For the first `Vectors` of a panel that is `pitch` wide. Meanwhile it fetches the factors and the sums of later
// terms, and as many weights from `later` on as it reads.
template <int Vectors>
__attribute__((noinline)) void multiply_span(const Terms& terms, const float* weights, int64_t span, int64_t pitch,
                                             int64_t column, const float* later) {
  constexpr int64_t kWeightLinesPerTerm = kLanes / 2;
  const float* later_end = later + span * pitch;
  for (const Term *term = terms.begin(), *end = term + terms.count; term < end; term++) {
    SG_UNROLLED for (int64_t n = 0; n < kMostSpan; n += kLineFloats) {
      if (n < span) __builtin_prefetch(term[Terms::kAhead].factors + n);
    }
    SG_UNROLLED for (int64_t n = 0; n < Vectors * kLanes; n += kLineFloats)
      __builtin_prefetch(term[2].sums + column + n);
    if (later < later_end) {
      SG_UNROLLED for (int n = 0; n < kWeightLinesPerTerm; n++, later += kLineFloats)
        __builtin_prefetch(later, 0, 2);
    }
    add_chosen_lines<Vectors>(term->bits, term->factors, weights, pitch, term->sums + column);
  }
}

}  // namespace sg
