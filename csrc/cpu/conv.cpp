// The forward pass and the input gradient. A task owns some output rows by a few panels of channels, and adds each
// offset's products to them in turn.
//
// Every output is summed by offset and then by channel, however rows fall into tasks and tiles, and whether or not
// zeros are skipped.

#include "epilogue.h"
#include "runtime.h"
#include "skipping.h"
#include "tiles.h"

namespace sg {
namespace {

// More rows reuse each offset's weights more often, until their sums no longer fit in the second cache.
constexpr int64_t kMostBlocks = 8;
// Panels that skip zeros share the work of listing a task's terms.
constexpr int64_t kMostTogether = 6;
constexpr int64_t kLeastTasksPerThread = 8;

struct Convolution {
  const sg_pairs& pairs;
  const sg_channels& channels;
  const float* features;
  const sg_weight& weight;
  bool transposed, mirrored;
  int64_t first_offset, offsets;
  const sg_epilogue& epilogue;
  float* out;

  const int32_t* sources = pairs.sources + pairs.starts[first_offset * pairs.blocks];
  const int32_t* sources_end = pairs.sources + pairs.starts[(first_offset + offsets) * pairs.blocks];
  bool skips_zeros = skipping_pays(channels, features, sources, sources_end);
  Panels panels = skips_zeros ? skipping_panels(channels.out_channels) : Panels(channels.out_channels);
  int64_t columns = channels.groups * panels.count;
  int64_t matrix_floats = channels.in_channels * panels.floats;
  // [column, offset, in_channels, panel], and one matrix more, so that what is fetched ahead always exists.
  Buffer<float> packed{(columns * offsets + 1) * matrix_floats + channels.in_channels * kLineFloats};
  Nonzeros nonzeros{channels, panels.floats, skips_zeros ? rows_named(sources, sources_end) : 0};

  void pack(int64_t matrix) const {
    const auto [groups, in_channels, out_channels] = channels;
    const int64_t column = matrix / offsets, group = column / panels.count,
                  first = column % panels.count * panels.floats;
    const int64_t offset = first_offset + matrix % offsets, tap = mirrored ? pairs.offsets - 1 - offset : offset;
    const int64_t live = std::min(out_channels - first, panels.floats);
    float* to = packed + matrix * matrix_floats;
    if (live < panels.floats) std::fill_n(to, matrix_floats, 0.0f);
    const int64_t in_stride = weight.strides[transposed ? 0 : 2], out_stride = weight.strides[transposed ? 2 : 0];
    const float* from = weight.values + group * (transposed ? in_channels : out_channels) * weight.strides[0] +
                        tap * weight.strides[1] + first * out_stride;
    if (out_stride == 1) {
      for (int64_t k = 0; k < in_channels; k++) std::copy_n(from + k * in_stride, live, to + k * panels.floats);
    } else if (in_stride == 1) {
      transpose(from, out_stride, live, in_channels, to, panels.floats);
    } else {
      for (int64_t k = 0; k < in_channels; k++) {
        for (int64_t n = 0; n < live; n++) to[k * panels.floats + n] = from[k * in_stride + n * out_stride];
      }
    }
  }

  int64_t live_in(int64_t column) const {
    return std::min(channels.out_channels - column % panels.count * panels.floats, panels.floats);
  }

  // The panels share each list of terms.
  void add_skipping(Products products, int64_t column, int64_t together, int64_t first_block, int64_t end_block,
                    int64_t sums_stride, Terms& terms) const {
    const int64_t column_floats = offsets * matrix_floats, end_channel = channels.in_channels;
    for (int64_t offset = first_offset; offset < first_offset + offsets; offset++, products.weights += matrix_floats) {
      const int64_t* starts = pairs.starts + offset * pairs.blocks;
      const int64_t first = starts[first_block], count = starts[end_block] - first;
      for (int64_t k = 0; count && k < end_channel; k += nonzeros.span) {
        Products span = products;
        span.features += k;
        terms.list(span, sums_stride, nonzeros.of(column / panels.count, k), pairs.sources + first,
                   pairs.targets + first, count);
        const float* weights = products.weights + k * panels.floats;
        const int64_t length = std::min(nonzeros.span, end_channel - k);
        for (int64_t panel = 0; panel < together; panel++) {
          const float* own = weights + panel * column_floats;
          const float* later = panel + 1 < together ? own + column_floats : weights + length * panels.floats;
          with_constant<kMostSkippingVectors>(ceil_div(live_in(column + panel), kLanes), [&](auto Vectors) {
            multiply_span<Vectors>(terms, own, length, panels.floats, panel * panels.floats, later);
          });
        }
      }
    }
  }

  template <int Vectors>
  void add_tiles(Products products, int64_t first_block, int64_t end_block) const {
    constexpr int kRows = tile_rows(Vectors);
    const int64_t last_tile = pairs.starts[pairs.offsets * pairs.blocks] - kRows;
    const int32_t nothing[kRows] = {};
    for (int64_t offset = first_offset; offset < first_offset + offsets; offset++, products.weights += matrix_floats) {
      const int64_t* starts = pairs.starts + offset * pairs.blocks;
      const int64_t end = starts[end_block];
      const int64_t following = offset + 1 < pairs.offsets ? starts[pairs.blocks + first_block] : 0;
      int64_t fetched = 0;
      for (int64_t pair = starts[first_block], rows; pair < end; pair += rows) {
        // A tile of few rows is slow, so the last two share what is left.
        rows = end - pair >= 2 * kRows ? kRows : end - pair > kRows ? (end - pair + 1) / 2 : end - pair;
        const int64_t next = std::min(pair + rows < end ? pair + rows : following, last_tile);
        const float* later_weights = products.weights + (fetched < matrix_floats ? matrix_floats + fetched : 0);
        fetched += channels.in_channels * kLineFloats;
        with_constant<kRows>(rows, [&](auto Rows) {
          multiply_tile<Rows, Vectors>(products, pairs.sources + pair, pairs.targets + pair,
                                       next < 0 ? nothing : pairs.sources + next, later_weights);
        });
      }
    }
  }

  // For so many panels of one group, from `column` on.
  void compute(int64_t column, int64_t together, int64_t first_block, int64_t end_block, float* sums,
               Terms& terms) const {
    const int64_t first_row = first_block * SG_BLOCK_ROWS, group = column / panels.count;
    const int64_t rows = std::min(end_block * SG_BLOCK_ROWS, pairs.rows) - first_row;
    const int64_t first = column % panels.count * panels.floats, channel = group * channels.out_channels + first;
    const int64_t live = std::min(channels.out_channels - first, together * panels.floats);
    const int64_t out_stride = channels.groups * channels.out_channels, start = first_row * out_stride + channel;
    const int64_t stride = together * panels.floats;
    std::fill_n(sums, rows * stride, 0.0f);
    const Products products{features + group * channels.in_channels,
                            channels.groups * channels.in_channels,
                            channels.in_channels,
                            packed + column * offsets * matrix_floats,
                            sums,
                            first_row};
    if (skips_zeros) {
      add_skipping(products, column, together, first_block, end_block, stride, terms);
    } else {
      with_constant<kMostVectors>(panels.vectors,
                                  [&](auto Vectors) { add_tiles<Vectors>(products, first_block, end_block); });
    }
    for (int64_t row = 0; row < rows; row++)
      finish(epilogue, sums + row * stride, live, channel, start + row * out_stride, out);
  }

  // As long as enough tasks are left with enough rows.
  int64_t panels_together(int64_t wanted_tasks) const {
    int64_t together = skips_zeros ? kMostTogether : 1;
    const int64_t most = pairs.blocks * columns / (wanted_tasks * kMostBlocks / 2);
    while (together > 1 && (panels.count % together || together > most)) together--;
    return together;
  }

  void run(const sg_pool& pool) {
    prefer_huge_pages(out, pairs.rows * channels.groups * channels.out_channels);
    // Zero times a weight that is not finite is NaN, which must reach the output.
    std::atomic<bool> needs_zeros{false};
    run_tasks(pool, columns * offsets, [&](int64_t matrix) {
      pack(matrix);
      if (skips_zeros && !all_finite(packed + matrix * matrix_floats, matrix_floats)) needs_zeros = true;
    });
    nonzeros.find(pool, features, needs_zeros);
    const int64_t wanted_tasks = pool.threads > 1 ? pool.threads * kLeastTasksPerThread : 1;
    const int64_t together = panels_together(wanted_tasks), across = columns / together;
    const int64_t blocks = std::clamp<int64_t>(pairs.blocks * across / wanted_tasks, 1, kMostBlocks);
    const int64_t rows = blocks * SG_BLOCK_ROWS;
    run_workers(pool, ceil_div(pairs.blocks, blocks) * across, [&] {
      return [&, sums = Buffer<float>(together * rows * panels.floats),
              terms = Terms(skips_zeros * rows)](int64_t task) mutable {
        const int64_t first_block = task / across * blocks, end_block = std::min(first_block + blocks, pairs.blocks);
        compute(task % across * together, together, first_block, end_block, sums, terms);
      };
    });
  }
};

}  // namespace
}  // namespace sg

int sg_lanes(void) { return sg::kLanes; }

int sg_conv(const sg_pool* pool, const sg_pairs* pairs, const sg_channels* channels, const float* features,
            const sg_weight* weight, int64_t transposed, int64_t mirrored, int64_t first, int64_t count,
            const sg_epilogue* epilogue, float* out) {
  return sg::guarded([&] {
    sg::Convolution{*pairs, *channels, features, *weight, transposed != 0, mirrored != 0, first, count, *epilogue, out}
        .run(*pool);
  });
}
