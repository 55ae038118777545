// The C interface of the CUDA kernels. Every field is 8 bytes wide, so a caller can pack the structs without padding.
//
// Each source is a library of its own, for the element type in SG_ELEMENT. A function returns NULL, or what went wrong.
// Tensors are contiguous and 16-byte aligned, and their channel counts are multiples of 8. The caller owns all memory.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// Channels are counted within a group. The weight is [groups * out_channels, offsets, in_channels], or, when
// `transposed`, [groups * in_channels, offsets, out_channels].
// A fused convolution of one group also takes [offsets, in_channels, out_channels], when that is SG_OFFSETS_FIRST.
enum { SG_OFFSETS_FIRST = 2 };
typedef struct {
  int64_t device, offsets, groups, in_channels, out_channels, transposed;
} SgLayer;

// For each offset a line of `pitch` pairs, of which `counts[offset]` are real. -1 follows them up to a multiple of 128.
typedef struct {
  const int32_t *sources, *targets, *counts;
  int64_t pitch;
} SgPairs;

// `entries[offset, place]` is the source of row `order[place]`, or -1. 128 places are a block. `schedule` lists the
// blocks heaviest first, each as its number and a mask of the offsets that it uses, with one bit for `bundle` offsets.
// Without `order` and `schedule`, a place is its row and uses every offset.
typedef struct {
  const int32_t *entries, *order, *schedule;
  int64_t rows, pitch, bundle;
  // Offset k takes the weights of offset `offsets - 1 - k`.
  int64_t mirrored;
  // An earlier launch has read these arrays, so the next may read them before the kernel ahead of it ends.
  int64_t settled;
} SgTiles;

// How a layer's steps are dealt out: into `shares` of at least `least_steps`, where a tile's epilogue counts as
// `finish_steps`. Each share has a thread block for each block of output channels.
typedef struct {
  int64_t shares, least_steps, finish_steps;
} SgSharing;

enum { SG_NONE, SG_RELU, SG_LEAKY_RELU, SG_GELU, SG_SILU };

// activation(sums * scale + bias + residual). Any pointer may be NULL. A wide term is fp32.
// Each row of the output is followed by a `gap` of other channels.
typedef struct {
  const void *scale, *bias, *residual;
  int64_t wide_scale, wide_bias, activation, gap;
  double slope;
} SgEpilogue;

// A residual that the kernel works out itself: features @ weight.T * scale + bias, with `channels` inputs.
typedef struct {
  const void *features, *weight;
  const float *scale, *bias;
  int64_t channels;
} SgShortcut;

// For the weight gradient, `factor` is the output's gradient. Otherwise it is the weight.
typedef struct {
  const void *features, *factor;
  void *out, *scratch, *stream;
  // NULL, or for a fused forward pass in half precision [shares, 2, groups * out_channels]: each share's sums of the
  // products before the epilogue, and of their squares.
  float* column_sums;
} SgOperands;

// d[:, scatter[j]] = alpha * a @ b[:, gather[j]] + beta * d[:, scatter[j]] for j below n.
// `a` is [m, k] and row-major. `b` and `d` are column-major, with k and m rows.
typedef struct {
  const void *a, *b;
  void* d;
  const int32_t *gather, *scatter;
  int64_t m, n, k;
  double alpha, beta;
  int64_t device;
  void* stream;
} SgGemm;

// Gets a launch's cudaLaunchConfig_t, the kernel's address on the host, and each argument with its size.
typedef void (*SgLaunchRecorder)(const void* config, const void* kernel, const void* const* arguments,
                                 const int64_t* sizes, int64_t count);

// In every library, to export a model: from now on these stand for the launch and cuTensorMapEncodeTiled.
void sg_record(SgLaunchRecorder launch, void* encode);
// In every library: whether the driver can load its kernels on this device.
const char* sg_check(int32_t device);

const char* sg_gs_gemm(const SgGemm* gemm);

// Adds to `out`, which is fp32.
const char* sg_offset_conv(const SgLayer* layer, const SgPairs* pairs, const SgOperands* operands, int32_t mirrored);
// `out` is the weight's gradient in fp32. `scratch` holds `shares * out_channels * in_channels` floats.
const char* sg_offset_wgrad(const SgLayer* layer, const SgPairs* pairs, const SgOperands* operands, int32_t shares);

// A library takes transposed layers if SG_TRANSPOSED, activations beyond SG_RELU if SG_ANY_ACTIVATION, or else neither.
// A transposed layer's epilogue, if any, has a residual and no activation. In fp32 no layer is transposed, and the
// weight is split as split_sums.cuh says, with its inputs filled up with zeros to a multiple of 32. `scratch` may hold
// anything. With more than one share it needs this many bytes for each thread block. A forward pass of one group in
// half precision, with an epilogue but no residual, may have a `shortcut`.
int32_t sg_fused_scratch(void);
const char* sg_fused_conv(const SgLayer* layer, const SgSharing* sharing, const SgTiles* tiles,
                          const SgOperands* operands, const SgEpilogue* epilogue, const SgShortcut* shortcut);
// `scratch` is the plan: offset k has the shares from `plan[k]` up to `plan[k + 1]`, which take its steps of 64 pairs
// in turn. `out` is fp32 [shares, groups * out_channels, in_channels]. A tile has 96, 128, 192 or 256 `columns`.
const char* sg_fused_wgrad(const SgLayer* layer, const SgPairs* pairs, const SgOperands* operands, int32_t shares,
                           int32_t columns);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
