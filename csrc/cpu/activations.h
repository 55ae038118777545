// Activations on whole vectors, as the C library's exp and erf take one value at a time. Each keeps a NaN.
// The coefficients are minimax fits of the relative error, which stays below float32's rounding.
#pragma once

#include "vectors.h"

namespace sg {

// The constant term comes first.
template <class... Higher>
inline Vector polynomial(Vector x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return Vector{} + constant;
  } else {
    return polynomial(x, higher...) * x + constant;
  }
}

// For x <= 0. It ends in 0 before its products become subnormal, which is slow.
inline Vector exp_of_negative(Vector x) {
  constexpr float kLeast = -80, kLog2E = 1.44269504f;
  // The first part of ln 2 has so few bits that its multiples are exact.
  constexpr float kLn2High = 45426.0f / 65536, kLn2Low = 1.42860682e-6f;
  const Integers live = x > kLeast;
  x = live ? x : Vector{};
  const Integers exponent = __builtin_convertvector(x * kLog2E - 0.5f, Integers);
  const Vector whole = __builtin_convertvector(exponent, Vector), rest = x - whole * kLn2High - whole * kLn2Low;
  const Vector power = reinterpret_cast<Vector>(((exponent + 127) << 23) & live);
  return power * polynomial(rest, 1, 1.0f, 0.499999934f, 0.166665206f, 4.16683881e-2f, 8.36871713e-3f, 1.38145986e-3f);
}

inline Vector magnitude(Vector x) { return reinterpret_cast<Vector>(reinterpret_cast<Integers>(x) & INT32_MAX); }

inline Vector gelu(Vector x) {
  const Vector t = 4 / (4 + magnitude(x));
  // Of the normal distribution, beyond |x|.
  const Vector tail = exp_of_negative(-0.5f * x * x) * t *
                      polynomial(t, 9.98122351e-2f, 9.82799202e-2f, 0.105352380f, 2.69232696e-2f, 0.215330060f,
                                 -0.224802139f, 0.312290774f, -0.160449087f, 2.72625661e-2f);
  return x * (x < 0 ? tail : 1 - tail);
}

inline Vector silu(Vector x) {
  const Vector decay = exp_of_negative(-magnitude(x));
  return (x < 0 ? x * decay : x) / (1 + decay);
}

}  // namespace sg
