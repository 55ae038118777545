// Kernels that keep channels apart: elementwise, depthwise and pooling. A task owns one block of output rows.

#include "epilogue.h"
#include "runtime.h"

namespace {

struct Block {
  const sg_pairs& pairs;
  int64_t channels, index;
  int64_t first_row = index * SG_BLOCK_ROWS;
  int64_t rows = std::min<int64_t>(SG_BLOCK_ROWS, pairs.rows - first_row);

  template <class T>
  void fill(T* out, T value) const {
    std::fill_n(out + first_row * channels, rows * channels, value);
  }

  // Calls `visit(offset, source, target)` by ascending offset, with the first elements of the two rows.
  template <class Visit>
  void for_pairs(Visit visit) const {
    for (int64_t offset = 0; offset < pairs.offsets; offset++) {
      const int64_t* start = pairs.starts + offset * pairs.blocks + index;
      for (int64_t pair = start[0]; pair < start[1]; pair++) {
        visit(offset, pairs.sources[pair] * channels, pairs.targets[pair] * channels);
      }
    }
  }
};

}  // namespace

int sg_elementwise(const sg_pool* pool, int64_t rows, int64_t channels, const float* features,
                   const sg_epilogue* epilogue, float* out) {
  return sg::guarded([&] {
    sg::prefer_huge_pages(out, rows * channels);
    sg::run_tasks(*pool, sg::ceil_div(rows, SG_BLOCK_ROWS), [=](int64_t index) {
      const int64_t end = std::min((index + 1) * SG_BLOCK_ROWS, rows) * channels;
      for (int64_t at = index * SG_BLOCK_ROWS * channels; at < end; at += channels)
        sg::finish(*epilogue, features + at, channels, 0, at, out);
    });
  });
}

int sg_weighted_sum(const sg_pool* pool, const sg_pairs* pairs, int64_t channels, const float* features,
                    const float* weight, const float* row_scale, const sg_epilogue* epilogue, float* out) {
  return sg::guarded([&] {
    sg::prefer_huge_pages(out, pairs->rows * channels);
    sg::run_workers(*pool, pairs->blocks, [&] {
      return [=, sums = sg::Buffer<float>(SG_BLOCK_ROWS * channels)](int64_t index) {
        const Block block{*pairs, channels, index};
        std::fill_n(sums + 0, block.rows * channels, 0.0f);
        block.for_pairs([&](int64_t offset, int64_t source, int64_t target) {
          float* __restrict to = sums + (target - block.first_row * channels);
          if (weight) {
            for (int64_t n = 0; n < channels; n++) to[n] += features[source + n] * weight[offset * channels + n];
          } else {
            for (int64_t n = 0; n < channels; n++) to[n] += features[source + n];
          }
        });
        for (int64_t row = 0; row < block.rows; row++) {
          float* __restrict to = sums + row * channels;
          for (int64_t n = 0; row_scale && n < channels; n++) to[n] *= row_scale[block.first_row + row];
          sg::finish(*epilogue, to, channels, 0, (block.first_row + row) * channels, out);
        }
      };
    });
  });
}

int sg_maximum(const sg_pool* pool, const sg_pairs* pairs, int64_t channels, const float* features, float* out,
               int16_t* winners) {
  return sg::guarded([&] {
    sg::run_tasks(*pool, pairs->blocks, [=](int64_t index) {
      const Block block{*pairs, channels, index};
      block.fill(out, 0.0f);
      block.fill<int16_t>(winners, -1);
      block.for_pairs([=](int64_t offset, int64_t source, int64_t target) {
        float* __restrict peak = out + target;
        int16_t* __restrict winner = winners + target;
        for (int64_t n = 0; n < channels; n++) {
          const float x = features[source + n];
          const bool wins = (winner[n] < 0) | (x > peak[n]) | (x != x);
          peak[n] = wins ? x : peak[n];
          winner[n] = wins ? static_cast<int16_t>(offset) : winner[n];
        }
      });
    });
  });
}

int sg_matching_sum(const sg_pool* pool, const sg_pairs* pairs, int64_t channels, const float* features,
                    const int16_t* winners, const float* marks, const float* own_marks, float* out) {
  return sg::guarded([&] {
    sg::run_tasks(*pool, pairs->blocks, [=](int64_t index) {
      const Block block{*pairs, channels, index};
      block.fill(out, 0.0f);
      block.for_pairs([=](int64_t offset, int64_t source, int64_t target) {
        float* __restrict to = out + target;
        for (int64_t n = 0; n < channels; n++) {
          const float x = features[source + n];
          to[n] += (winners ? winners[source + n] == offset : marks[source + n] == own_marks[target + n]) ? x : 0.0f;
        }
      });
    });
  });
}
