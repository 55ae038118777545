// What happens to a row of sums on its way out.
#pragma once

#include "activations.h"
#include "api.h"

namespace sg {

// Finishes `count` sums and stores them. They are the channels from `channel` on, at element `at` of `out`.
inline void finish(const sg_epilogue& epilogue, const float* sums, int64_t count, int64_t channel, int64_t at,
                   float* out) {
  const float *scale = epilogue.scale, *bias = epilogue.bias, *residual = epilogue.residual;
  auto with = [&](auto activate) {
    auto lanes_from = [&](int64_t n, auto... fewer) {
      Vector x = load(sums + n, fewer...);
      if (scale) x *= load(scale + channel + n, fewer...);
      if (bias) x += load(bias + channel + n, fewer...);
      if (residual) x += load(residual + at + n, fewer...);
      store(out + at + n, activate(x), fewer...);
    };
    int64_t n = 0;
    for (; n + kLanes <= count; n += kLanes) lanes_from(n);
    if (n < count) lanes_from(n, int(count - n));
  };
  switch (epilogue.activation) {
    case SG_RELU:
      return with([](Vector x) { return x < 0 ? Vector{} : x; });
    case SG_LEAKY_RELU:
      return with([slope = static_cast<float>(epilogue.slope)](Vector x) { return x < 0 ? x * slope : x; });
    case SG_GELU:
      return with([](Vector x) { return gelu(x); });
    case SG_SILU:
      return with([](Vector x) { return silu(x); });
    default:
      return with([](Vector x) { return x; });
  }
}

}  // namespace sg
