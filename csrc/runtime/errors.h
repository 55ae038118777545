// Faults travel as exceptions, which api.cpp turns into codes.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>

#include "spconv_gs.h"

namespace sg::runtime {

struct Error {
  sg_status status;
  std::string message;
};

template <class Part>
std::string text_of(const Part& part) {
  if constexpr (std::is_integral_v<Part>) {
    return std::to_string(part);
  } else {
    return part;
  }
}

template <class... Parts>
[[noreturn]] void fail(sg_status status, const Parts&... parts) {
  throw Error{status, (text_of(parts) + ...)};
}

// For what a file says, once its checksum has matched.
inline void expect(bool holds, const char* what) {
  if (!holds) fail(SG_DAMAGED_FILE, "the file is malformed: ", what);
}

// Sizes stay so far below 2^63 that a few of them can be added.
constexpr int64_t kMostBytes = int64_t{1} << 48;

inline int64_t product(int64_t first, int64_t second) {
  int64_t result;
  expect(!__builtin_mul_overflow(first, second, &result) && result <= kMostBytes, "a tensor is too large");
  return result;
}

}  // namespace sg::runtime
