// What happens to a row of sums on its way out.
#pragma once

#include <cmath>

#include "api.h"

namespace sg {

// Finishes `count` sums in place and stores them. They are the channels from `channel` on, at element `at` of `out`.
inline void finish(const sg_epilogue& epilogue, float* __restrict sums, int64_t count, int64_t channel, int64_t at,
                   float* out) {
  auto each = [&](auto function) {
    for (int64_t n = 0; n < count; n++) sums[n] = function(sums[n], n);
  };
  if (epilogue.scale) each([&](float sum, int64_t n) { return sum * epilogue.scale[channel + n]; });
  if (epilogue.bias) each([&](float sum, int64_t n) { return sum + epilogue.bias[channel + n]; });
  if (epilogue.residual) each([&](float sum, int64_t n) { return sum + epilogue.residual[at + n]; });
  const float slope = static_cast<float>(epilogue.slope);
  // Each of these keeps a NaN.
  switch (epilogue.activation) {
    case SG_RELU:
      each([](float x, int64_t) { return x < 0 ? 0.0f : x; });
      break;
    case SG_LEAKY_RELU:
      each([=](float x, int64_t) { return x < 0 ? x * slope : x; });
      break;
    case SG_GELU:
      each([](float x, int64_t) { return x * (0.5f + 0.5f * std::erf(x * 0.70710678f)); });
      break;
    case SG_SILU:
      each([](float x, int64_t) { return x / (1 + std::exp(-x)); });
      break;
  }
  for (int64_t n = 0; n < count; n++) out[at + n] = sums[n];
}

}  // namespace sg
