// The C ABI of the CPU back end. Arrays are contiguous unless they have strides, and no function keeps a pointer to
// one. Functions that return int give 0, or 1 if memory ran out.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef _WIN32
#define SG_API __declspec(dllexport)
#else
#define SG_API __attribute__((visibility("default")))
#endif

enum { SG_MAX_AXES = 4, SG_BLOCK_ROWS = 128 };
enum { SG_NO_ACTIVATION, SG_RELU, SG_LEAKY_RELU, SG_GELU, SG_SILU };

// The host's own OpenMP threads, through GNU's GOMP_parallel or else the __kmpc_fork_call of LLVM and Intel. Both may
// be null, for one thread.
typedef struct {
  void (*parallel)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
  void (*fork_call)(const void* place, int32_t arguments, void (*work)(int32_t*, int32_t*, void*), ...);
  int64_t threads;
} sg_pool;

// [rows, 1 + axes] of int32, or of int64 if `wide`.
typedef struct {
  const void* values;
  int64_t rows, axes, wide;
} sg_coords;

// Bounds for each column of coordinates, the sample first.
typedef struct {
  int64_t low[SG_MAX_AXES + 1], extent[SG_MAX_AXES + 1];
} sg_box;

// A coarse site is tied to the fine sites `coarse * stride - padding + tap * dilation`.
typedef struct {
  int64_t size[SG_MAX_AXES], stride[SG_MAX_AXES], padding[SG_MAX_AXES], dilation[SG_MAX_AXES];
  int64_t toward_fine;
} sg_window;

// A table's pairs, by offset and then by block of targets. Those of an offset and a block begin at
// `starts[offset * blocks + block]`, and one more entry holds their total.
typedef struct {
  const int32_t *sources, *targets;
  const int64_t* starts;
  int64_t offsets, blocks, rows;
} sg_pairs;

// `activation(sums * scale + bias + residual)`. Any pointer may be null, and the residual may be the output itself.
typedef struct {
  const float *scale, *bias, *residual;
  int64_t activation;
  double slope;
} sg_epilogue;

// Channels are counted within a group.
typedef struct {
  int64_t groups, in_channels, out_channels;
} sg_channels;

// Three axes, whose strides count floats.
typedef struct {
  const float* values;
  int64_t strides[3];
} sg_weight;

typedef struct sg_sites sg_sites;
typedef struct sg_found sg_found;

SG_API int sg_lanes(void);

SG_API int sg_sites_index(const sg_coords* coords, const sg_box* box, sg_sites** sites);
// The sites within `box` that the windows of `coords` reach, in order of first appearance.
SG_API int sg_sites_reach(const sg_coords* coords, const sg_window* window, const sg_box* box, sg_sites** sites);
SG_API int64_t sg_sites_count(const sg_sites* sites);
// Only for reached sites.
SG_API int sg_sites_coords(const sg_sites* sites, int64_t* coords);
SG_API int sg_sites_free(sg_sites* sites);

// Pairs each row of `queries`, whose coordinates are `coords`, with the first row of `sites` at each tap of its window.
// `symmetric` promises that each pair also holds the other way round at the mirrored offset, which halves the search.
// The pairs' arrays belong to `found`.
SG_API int sg_sites_search(const sg_pool* pool, const sg_sites* sites, const sg_sites* queries, const sg_coords* coords,
                           const sg_window* window, int64_t symmetric, sg_pairs* pairs, sg_found** found);
SG_API int sg_found_free(sg_found* found);

// `entries[offset, target]` is a source, or -1. Lines are whole blocks long.
SG_API int sg_list_entries(const sg_pool* pool, const sg_pairs* pairs, int32_t* entries);
SG_API int sg_count_pairs(const sg_pool* pool, const int32_t* entries, int64_t offsets, int64_t blocks,
                          int64_t* starts);
SG_API int sg_list_pairs(const sg_pool* pool, const int32_t* entries, const sg_pairs* pairs);
// Adds to `counts` how many pairs each target has.
SG_API int sg_count_sources(const sg_pairs* pairs, int32_t* counts);
// In place: a source becomes its stand-in, and only the `kept` targets keep their pairs, unless those are null. At
// `own_offset` each target becomes its own source instead.
SG_API int sg_rewire_pairs(const sg_pairs* pairs, const int32_t* stand_ins, const uint8_t* kept, int64_t own_offset);

// The weight is [groups * out_channels, offsets, in_channels], or if `transposed`, [groups * in_channels, offsets,
// out_channels]. `mirrored` takes its offsets last to first. Only `count` of the pairs' offsets are summed, from
// `first` on.
SG_API int sg_conv(const sg_pool* pool, const sg_pairs* pairs, const sg_channels* channels, const float* features,
                   const sg_weight* weight, int64_t transposed, int64_t mirrored, int64_t first, int64_t count,
                   const sg_epilogue* epilogue, float* out);
// `out` is [groups * out_channels, offsets, in_channels]. The pairs' sources are rows of the features unless `swapped`.
SG_API int sg_wgrad(const sg_pool* pool, const sg_pairs* pairs, const sg_channels* channels, const float* features,
                    int64_t feature_rows, const float* gradient, int64_t gradient_rows, int64_t swapped, float* out);

// The epilogue alone, on the rows of `features`.
SG_API int sg_elementwise(const sg_pool* pool, int64_t rows, int64_t channels, const float* features,
                          const sg_epilogue* epilogue, float* out);
// Window sums, with `weight` [offsets, channels] and `row_scale` if they are not null.
SG_API int sg_weighted_sum(const sg_pool* pool, const sg_pairs* pairs, int64_t channels, const float* features,
                           const float* weight, const float* row_scale, const sg_epilogue* epilogue, float* out);
// An empty window gives 0 and the winner -1.
SG_API int sg_maximum(const sg_pool* pool, const sg_pairs* pairs, int64_t channels, const float* features, float* out,
                      int16_t* winners);
// Sums the elements whose winner is their offset or, without `winners`, whose mark equals the target's own.
SG_API int sg_matching_sum(const sg_pool* pool, const sg_pairs* pairs, int64_t channels, const float* features,
                           const int16_t* winners, const float* marks, const float* own_marks, float* out);

#ifdef __cplusplus
}
#endif
