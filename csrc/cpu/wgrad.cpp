// The weight gradient: partial sums over shares of each offset's pairs, then added in order. The shares depend on
// the pairs alone, so the number of threads cannot change a result.

#include <vector>

#include "runtime.h"
#include "vectors.h"

namespace sg {
namespace {

constexpr int64_t kSpareShares = 32;
constexpr int64_t kLeastSharePairs = 1024;
// A panel of so many rows stays in the first cache while the tiles pass over it.
constexpr int64_t kRunPairs = 24;
// No more terms than this are added in sequence in fp32, in which a million drift by 1%.
constexpr int64_t kStretchPairs = 64 * kRunPairs;

struct Share {
  int64_t first, end;
};

// The features or the gradient.
struct Side {
  const float* values;
  const int32_t* row_of_pair;
  int64_t rows, channels, stride;
  // What one channel adds to an element's place in a group's [out_channels, offsets, in_channels].
  int64_t step;
};

// `upcoming` holds a cache line to fetch for each pair.
template <int Rows, int Vectors>
__attribute__((noinline)) void add_outer_products(const float* const* scalars, const float* const* vectors,
                                                  int64_t count, int64_t channel, float* at,
                                                  const float* const* upcoming, int64_t upcoming_channel) {
  Vector sums[Rows][Vectors];
  SG_UNROLLED for (int r = 0; r < Rows; r++) {
    SG_UNROLLED for (int v = 0; v < Vectors; v++)
      sums[r][v] = load(at + (r * Vectors + v) * kLanes);
  }
  int64_t pair = 0;
  do {
    Vector row[Vectors];
    SG_UNROLLED for (int v = 0; v < Vectors; v++)
      row[v] = load(vectors[pair] + v * kLanes);
    __builtin_prefetch(upcoming[pair] + upcoming_channel, 0, 2);
    const float* factors = scalars[pair] + channel;
    SG_UNROLLED for (int r = 0; r < Rows; r++) {
      SG_UNROLLED for (int v = 0; v < Vectors; v++)
        sums[r][v] += factors[r] * row[v];
    }
  } while (++pair < count);
  SG_UNROLLED for (int r = 0; r < Rows; r++) {
    SG_UNROLLED for (int v = 0; v < Vectors; v++)
      store(at + (r * Vectors + v) * kLanes, sums[r][v]);
  }
}

// A tile multiplies single channels of one side by a panel of the other.
class OuterProducts {
 public:
  OuterProducts(const Side& scalar, const Side& vector)
      : scalar_(scalar),
        vector_(vector),
        panels_(vector.channels),
        safe_rows_(std::max<int64_t>(vector.rows - ceil_div(panels_.count * panels_.floats, vector.stride), 0)),
        tail_((vector.rows - safe_rows_) * vector.stride + panels_.count * panels_.floats) {
    std::copy(vector.values + safe_rows_ * vector.stride, vector.values + vector.rows * vector.stride, tail_.begin());
  }

  // [panel, scalar channel, vector channel]
  int64_t floats() const { return panels_.count * scalar_.channels * panels_.floats; }

  void add(const Share& share, int64_t group, float* sums) const {
    std::fill_n(sums, floats(), 0.0f);
    with_constant<kMostVectors>(panels_.vectors, [&](auto Vectors) { add_runs<Vectors>(share, group, sums); });
  }

  void unpack(const float* sums, float* out) const {
    for (int64_t first = 0; first < vector_.channels; first += panels_.floats) {
      const int64_t live = std::min(vector_.channels - first, panels_.floats);
      for (int64_t s = 0; s < scalar_.channels; s++, sums += panels_.floats) {
        for (int64_t v = 0; v < live; v++) out[s * scalar_.step + (first + v) * vector_.step] = sums[v];
      }
    }
  }

 private:
  struct Run {
    const float *scalars[kRunPairs], *vectors[kRunPairs];
  };

  void locate(const Share& share, int64_t first, int64_t group, Run& run) const {
    for (int64_t n = 0; n < kRunPairs; n++) {
      const int64_t pair = std::min(first + n, share.end - 1), row = vector_.row_of_pair[pair];
      run.scalars[n] = scalar_.values + scalar_.row_of_pair[pair] * scalar_.stride + group * scalar_.channels;
      const float* start =
          row < safe_rows_ ? vector_.values + row * vector_.stride : tail_.data() + (row - safe_rows_) * vector_.stride;
      run.vectors[n] = start + group * vector_.channels;
    }
  }

  template <int Vectors>
  void add_runs(const Share& share, int64_t group, float* sums) const {
    constexpr int kRows = tile_rows(Vectors);
    const int64_t scalar_lines = ceil_div(scalar_.channels, kLineFloats);
    const int64_t lines = scalar_lines + ceil_div(vector_.channels, kLineFloats);
    Run runs[2];
    Run *run = runs, *next = runs + 1;
    locate(share, share.first, group, *run);
    for (int64_t first = share.first; first < share.end; first += kRunPairs, std::swap(run, next)) {
      const int64_t count = std::min(kRunPairs, share.end - first);
      locate(share, first + kRunPairs, group, *next);
      int64_t line = 0;
      for (int64_t panel = 0; panel < panels_.count; panel++) {
        if (panel) {
          for (const float*& row : run->vectors) row += Vectors * kLanes;
        }
        for (int64_t channel = 0; channel < scalar_.channels; channel += kRows, line = std::min(line + 1, lines - 1)) {
          float* at = sums + (panel * scalar_.channels + channel) * Vectors * kLanes;
          const bool scalars_next = line < scalar_lines;
          with_constant<kRows>(scalar_.channels - channel, [&](auto Rows) {
            add_outer_products<Rows, Vectors>(run->scalars, run->vectors, count, channel, at,
                                              scalars_next ? next->scalars : next->vectors,
                                              (scalars_next ? line : line - scalar_lines) * kLineFloats);
          });
        }
      }
    }
  }

  Side scalar_, vector_;
  Panels panels_;
  // A panel may reach past its row, into lanes that are thrown away. The last rows are read from a longer copy.
  int64_t safe_rows_;
  std::vector<float> tail_;
};

// The depthwise case: every channel is a group of its own.
struct Elementwise {
  Side features, gradient;
  int64_t offsets;

  int64_t floats() const { return features.stride; }

  void add(const Share& share, int64_t, float* __restrict sums) const {
    const int64_t channels = floats();
    std::fill_n(sums, channels, 0.0f);
    for (int64_t pair = share.first; pair < share.end; pair++) {
      const float* x = features.values + features.row_of_pair[pair] * channels;
      const float* g = gradient.values + gradient.row_of_pair[pair] * channels;
      for (int64_t n = 0; n < channels; n++) sums[n] += x[n] * g[n];
    }
  }

  void unpack(const float* sums, float* out) const {
    for (int64_t n = 0; n < floats(); n++) out[n * offsets] = sums[n];
  }
};

template <class Products>
void sum_shares(const sg_pool& pool, const sg_pairs& pairs, const Products& products, int64_t groups,
                const sg_channels& channels, float* out) {
  const int64_t most = std::max(ceil_div(pairs.starts[pairs.offsets * pairs.blocks], kSpareShares), kLeastSharePairs);
  std::vector<Share> shares;
  std::vector<int64_t> first_share{0};
  for (int64_t offset = 0; offset < pairs.offsets; offset++) {
    const int64_t first = pairs.starts[offset * pairs.blocks],
                  count = pairs.starts[(offset + 1) * pairs.blocks] - first;
    for (int64_t part = 0, parts = ceil_div(count, most); part < parts; part++) {
      shares.push_back({first + count * part / parts, first + count * (part + 1) / parts});
    }
    first_share.push_back(shares.size());
  }
  const int64_t floats = products.floats(), tasks = shares.size() * groups;
  const Buffer<float> partials(tasks * floats);
  run_workers(pool, tasks, [&] {
    return [&, totals = std::vector<double>()](int64_t task) mutable {
      const auto [first, end] = shares[task / groups];
      float* __restrict sums = partials + task * floats;
      if (end - first <= kStretchPairs) return products.add({first, end}, task % groups, sums);
      totals.assign(floats, 0.0);
      for (int64_t pair = first; pair < end; pair += kStretchPairs) {
        products.add({pair, std::min(pair + kStretchPairs, end)}, task % groups, sums);
        for (int64_t n = 0; n < floats; n++) totals[n] += sums[n];
      }
      std::copy(totals.begin(), totals.end(), sums);
    };
  });
  run_workers(pool, pairs.offsets * groups, [&] {
    return [&, total = Buffer<float>(floats)](int64_t task) {
      const int64_t offset = task / groups, group = task % groups;
      float* __restrict sums = total;
      std::fill_n(sums, floats, 0.0f);
      for (int64_t share = first_share[offset]; share < first_share[offset + 1]; share++) {
        const float* partial = partials + (share * groups + group) * floats;
        for (int64_t n = 0; n < floats; n++) sums[n] += partial[n];
      }
      products.unpack(sums, out + (group * channels.out_channels * pairs.offsets + offset) * channels.in_channels);
    };
  });
}

int64_t padded(int64_t channels) {
  const Panels panels(channels);
  return panels.count * panels.floats;
}

}  // namespace
}  // namespace sg

int sg_wgrad(const sg_pool* pool, const sg_pairs* pairs, const sg_channels* channels, const float* features,
             int64_t feature_rows, const float* gradient, int64_t gradient_rows, int64_t swapped, float* out) {
  using namespace sg;
  return guarded([&] {
    const auto [groups, in_channels, out_channels] = *channels;
    const Side x{features, swapped ? pairs->targets : pairs->sources, feature_rows, in_channels, groups * in_channels,
                 1};
    const Side g{gradient,
                 swapped ? pairs->sources : pairs->targets,
                 gradient_rows,
                 out_channels,
                 groups * out_channels,
                 pairs->offsets * in_channels};
    if (in_channels == 1 && out_channels == 1)
      return sum_shares(*pool, *pairs, Elementwise{x, g, pairs->offsets}, 1, *channels, out);
    // The side that wastes fewer lanes goes into the vectors.
    const bool vectors_of_x = padded(in_channels) * out_channels <= padded(out_channels) * in_channels;
    sum_shares(*pool, *pairs, vectors_of_x ? OuterProducts(g, x) : OuterProducts(x, g), groups, *channels, out);
  });
}
