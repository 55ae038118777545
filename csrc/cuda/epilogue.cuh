// From a warpgroup's sums to its rows of the output: activation(sums * scale + bias + residual), rounded once.
#pragma once

#include <cfloat>

#include "wgmma.cuh"

namespace sg {

constexpr bool kTakesShortcuts = !SG_TRANSPOSED && !SG_ANY_ACTIVATION && !kSplits;

struct Epilogue {
  const void *scale = nullptr, *bias = nullptr;
  const Element* residual = nullptr;
  bool given = false, wide_scale = false, wide_bias = false;
  int activation = SG_NONE;
  float slope = 0;

  Epilogue() = default;
  explicit Epilogue(const SgEpilogue& from)
      : scale(from.scale),
        bias(from.bias),
        residual(static_cast<const Element*>(from.residual)),
        given(true),
        wide_scale(from.wide_scale),
        wide_bias(from.wide_bias),
        activation(from.activation),
        slope(from.slope) {}
};

#ifdef __CUDA_ARCH__
__device__ inline uint32_t pack(float low, float high) {
  uint32_t bits;
  if constexpr (kFloat16)
    reinterpret_cast<__half2&>(bits) = __floats2half2_rn(low, high);
  else
    reinterpret_cast<__nv_bfloat162&>(bits) = __floats2bfloat162_rn(low, high);
  return bits;
}

__device__ inline float2 read_two(const Element* two) {
  if constexpr (kSplits) return *reinterpret_cast<const float2*>(two);
  if constexpr (kFloat16) return __half22float2(*reinterpret_cast<const __half2*>(two));
  return __bfloat1622float2(*reinterpret_cast<const __nv_bfloat162*>(two));
}
#else
__device__ uint32_t pack(float low, float high);
__device__ float2 read_two(const Element* two);
#endif

// Among four lanes: from two columns in each of four octets to one whole octet a lane.
__device__ inline void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + distance], distance);
      words[low] = upper ? received : words[low];
      words[low + distance] = upper ? words[low + distance] : received;
    }
  }
}

// The scale and bias of a block's channels, in shared memory.
template <int N>
struct alignas(16) Affine {
  float2 terms[N];
  // A shortcut's products start the sums, and these turn them into multiples of the scale.
  float ratios[N];

  __device__ void load(const Epilogue& epilogue, const SgShortcut& shortcut, int first_channel, int live) {
    const auto read = [&](const void* values, bool wide, float absent) {
      if (!values || threadIdx.x >= live) return absent;
      const int channel = first_channel + threadIdx.x;
      return wide ? static_cast<const float*>(values)[channel] : float(static_cast<const Element*>(values)[channel]);
    };
    if (threadIdx.x >= N) return;
    float scale = read(epilogue.scale, epilogue.wide_scale, 1), bias = read(epilogue.bias, epilogue.wide_bias, 0);
    if (kTakesShortcuts && shortcut.channels) {
      // A block's last norm often starts with a scale of zero. This one adds nothing that rounding would keep.
      const float other = read(shortcut.scale, true, 1), least = fmaxf(fabsf(other) * 0x1p-40f, FLT_MIN);
      scale = fabsf(scale) < least ? least : scale, bias += read(shortcut.bias, true, 0);
      ratios[threadIdx.x] = other / scale;
    }
    terms[threadIdx.x] = {scale, bias};
  }

  __device__ void rescale(Sums<N>& sums) const {
#pragma unroll
    for (int octet = 0; octet < N / 8; ++octet) {
      const float2 two = *reinterpret_cast<const float2*>(&ratios[sums.column(octet)]);
#pragma unroll
      for (int half = 0; half < 2; ++half) sums.at(half, octet, 0) *= two.x, sums.at(half, octet, 1) *= two.y;
    }
  }

  __device__ float4 of_two(int column) const { return *reinterpret_cast<const float4*>(&terms[column]); }
};

__device__ inline float activated(float x, int activation, float slope) {
  if (activation == SG_GELU) return x * (0.5f + 0.5f * erff(x * 0.70710678f));
  if (activation == SG_SILU) return __fdividef(x, 1 + __expf(-x));
  return x < 0 ? x * slope : x;
}

// Unlike fmaxf, it keeps a NaN.
__device__ inline float at_least(float x, float floor) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(floor));
  return x;
}

// A block's channels of the output, of which `live` exist.
struct Destination {
  Element* first;
  int channels, live;

  // For four lanes, each with two columns in each of four octets.
  __device__ void store(const float2 (&values)[4], int row, int first_octet) const {
    Element* line = first + int64_t(row) * channels;
    if constexpr (kSplits) {
#pragma unroll
      for (int word = 0; word < 4; ++word)
        if (row >= 0 && 8 * (first_octet + word) < live)
          (reinterpret_cast<float2*>(line) + threadIdx.x % 4)[4 * (first_octet + word)] = values[word];
    } else {
      uint32_t words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) words[word] = pack(values[word].x, values[word].y);
      transpose_quad(words);
      uint4* octets = reinterpret_cast<uint4*>(line) + threadIdx.x % 4;
      if (row >= 0 && 8 * (first_octet + threadIdx.x % 4) < live)
        octets[first_octet] = {words[0], words[1], words[2], words[3]};
    }
  }
};

// Each form does what those before it do. The usual ones have no branch, so that their loads and shuffles overlap.
enum Form { kPlain, kAffineAndRelu, kResidual, kAnyActivation };

// One chunk of a slab's columns. This thread has two of its rows, which are -1 for padding. The slab's residual, if
// there is one, lies in a panel.
template <Form kForm, int N>
__device__ inline void finish_chunk(Sums<N>& sums, int chunk, const int (&rows)[2], const char* residual,
                                    const Epilogue& epilogue, const Affine<N>& affine, const Destination& out) {
  constexpr int kOctets = kStepDepth / 8;
  const float floor = epilogue.activation == SG_RELU ? 0 : -INFINITY;
#pragma unroll
  for (int first_octet = kOctets * chunk; first_octet < min(kOctets * (chunk + 1), N / 8); first_octet += 4) {
    // Ahead of the stores, after which the compiler would load them again.
    float4 terms[4];
#pragma unroll
    for (int word = 0; word < 4 * (kForm >= kAffineAndRelu); ++word)
      terms[word] = affine.of_two(sums.column(first_octet + word));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float2 results[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int octet = first_octet + word, row = sums.row(half);
        float low = sums.at(half, octet, 0), high = sums.at(half, octet, 1);
        if constexpr (kForm >= kAffineAndRelu)
          low = low * terms[word].x + terms[word].y, high = high * terms[word].z + terms[word].w;
        if (kForm == kResidual || (kForm > kResidual && epilogue.residual)) {
          const int column = sums.column(octet % kOctets);
          const char* piece = residual + row * kRowBytes + 16 * (column / kPieceDepth ^ row % 8);
          const float2 two = read_two(reinterpret_cast<const Element*>(piece) + column % kPieceDepth);
          low += two.x, high += two.y;
        }
        if constexpr (kForm == kAnyActivation) {
          low = activated(low, epilogue.activation, epilogue.slope);
          high = activated(high, epilogue.activation, epilogue.slope);
        } else if constexpr (kForm >= kAffineAndRelu) {
          low = at_least(low, floor), high = at_least(high, floor);
        }
        results[word] = {low, high};
      }
      out.store(results, rows[half], first_octet);
    }
  }
}

// Calls `finish` with the least form that covers the epilogue, as an integral constant. An input gradient has
// none, or else a residual. The last form is most of a kernel's code, so it has a library of its own.
template <bool kForward, class Finish>
__device__ inline void in_least_form(const Epilogue& epilogue, Finish finish) {
  if constexpr (SG_ANY_ACTIVATION)
    finish(std::integral_constant<Form, kAnyActivation>());
  else if (!epilogue.given)
    finish(std::integral_constant<Form, kPlain>());
  else if (!kForward || epilogue.residual)
    finish(std::integral_constant<Form, kResidual>());
  else
    finish(std::integral_constant<Form, kAffineAndRelu>());
}

}  // namespace sg
