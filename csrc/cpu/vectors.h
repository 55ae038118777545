// The one place that knows the processor: a vector's width, and how many vectors a tile may keep in registers.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace sg {

// Zeros are skipped in features with fewer than kSkippingDensity of other values, which is where that was faster.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kMostVectors = 4, kSumRegisters = 24;
constexpr double kSkippingDensity = 0.65;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kMostVectors = 2, kSumRegisters = 12;
constexpr double kSkippingDensity = 0.85;
#elif defined(__ARM_NEON) && defined(__aarch64__)
constexpr int kLanes = 4, kMostVectors = 4, kSumRegisters = 20;
constexpr double kSkippingDensity = 0;
#else
constexpr int kLanes = 4, kMostVectors = 2, kSumRegisters = 8;
constexpr double kSkippingDensity = 0;
#endif

constexpr int kLineFloats = 16;
// Each row of a tile also takes a general register for its pointer.
constexpr int kMostTileRows = 8;

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));

typedef float UnalignedVector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline Vector load(const float* at) { return *reinterpret_cast<const UnalignedVector*>(at); }

inline void store(float* at, Vector value) { *reinterpret_cast<UnalignedVector*>(at) = value; }

// The same for some first `lanes`, but not all. The others are loaded as zeros, and their memory is not touched.
#if defined(__AVX512F__)
inline Vector load(const float* at, int lanes) { return _mm512_maskz_loadu_ps((1 << lanes) - 1, at); }

inline void store(float* at, Vector value, int lanes) { _mm512_mask_storeu_ps(at, (1 << lanes) - 1, value); }
#elif defined(__AVX2__)
inline __m256i first_lanes(int lanes) { return reinterpret_cast<__m256i>(Integers{0, 1, 2, 3, 4, 5, 6, 7} < lanes); }

inline Vector load(const float* at, int lanes) { return _mm256_maskload_ps(at, first_lanes(lanes)); }

inline void store(float* at, Vector value, int lanes) { _mm256_maskstore_ps(at, first_lanes(lanes), value); }
#else
inline Vector load(const float* at, int lanes) { return Vector{at[0], lanes > 1 ? at[1] : 0, lanes > 2 ? at[2] : 0}; }

inline void store(float* at, Vector value, int lanes) {
  for (int lane = 0; lane < kLanes - 1; lane++)
    if (lane < lanes) at[lane] = value[lane];
}
#endif

// A bit for each lane. NaN is not zero.
inline uint64_t nonzero_lanes(Vector values) {
#if defined(__AVX512F__)
  uint16_t bits = _mm512_cmp_ps_mask(values, Vector{}, _CMP_NEQ_UQ);
  // GCC 12 may widen a mask by storing its 16 bits and loading 64. This makes it widen in a register.
  __asm__("" : "+r"(bits));
  return bits;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(values, Vector{}, _CMP_NEQ_UQ));
#else
  uint64_t bits = 0;
  for (int lane = 0; lane < kLanes; lane++) bits |= uint64_t{values[lane] != 0} << lane;
  return bits;
#endif
}

constexpr int tile_rows(int vectors) {
  return kSumRegisters / vectors < kMostTileRows ? kSumRegisters / vectors : kMostTileRows;
}

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Channels split into panels of equal width, each of which is one tile wide.
struct Panels {
  int64_t count, vectors, floats;

  explicit Panels(int64_t channels, int64_t most_vectors = kMostVectors)
      : count(ceil_div(channels, kLanes * most_vectors)),
        vectors(ceil_div(channels, kLanes * count)),
        floats(vectors * kLanes) {}
};

// `to[column, row] = from[row, column]`, in squares of four.
inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                      int64_t to_stride) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  const int64_t whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (int64_t row = 0; row < whole_rows; row += 4) {
    for (int64_t column = 0; column < whole_columns; column += 4) {
      auto line = [&](int n) -> Four {
        return *reinterpret_cast<const Four*>(from + (row + n) * from_stride + column);
      };
      const Four a = line(0), b = line(1), c = line(2), d = line(3);
      for (int n = 0; n < 4; n++)
        *reinterpret_cast<Four*>(to + (column + n) * to_stride + row) = Four{a[n], b[n], c[n], d[n]};
    }
  }
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; column++) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}

// Calls `body` with `value`, which lies between 1 and Most, as a compile-time constant.
template <int Most, class Body>
inline void with_constant(int64_t value, Body&& body) {
  if constexpr (Most > 1) {
    if (value < Most) return with_constant<Most - 1>(value, body);
  }
  body(std::integral_constant<int, Most>());
}

}  // namespace sg

// Tiles stay in registers only if their loops are gone.
#define SG_UNROLLED _Pragma("GCC unroll 16")
