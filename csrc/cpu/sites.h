// A set of sites, as their keys in ascending order. A site's key is its place in the box, with the last axis fastest.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "api.h"

struct sg_sites {
  // How many keys a search looks at in one go.
  static constexpr int64_t kGlance = 4;
  // Keys are numbered from 1. One below them all comes first, and kGlance above them all come last.
  static constexpr int64_t kFirst = 1;

  sg_box box;
  int64_t axes;
  std::vector<int64_t> keys = {};
  // The first row at each key.
  std::vector<int32_t> first_rows = {};
  // All rows, by key.
  std::vector<int32_t> order = {};

  // The number of the first key that is at least `key`. It is quick where that lies just after `guess`.
  int64_t seek(int64_t key, int64_t guess) const {
    const int64_t* near = keys.data() + guess;
    if (__builtin_expect(near[-1] >= key, 0)) return std::lower_bound(keys.data() + kFirst, near, key) - keys.data();
    if (__builtin_expect(near[kGlance - 1] < key, 0)) return seek_far(key, guess + kGlance);
    for (int64_t ahead = 0; ahead < kGlance - 1; ahead++) guess += near[ahead] < key;
    return guess;
  }

 private:
  int64_t seek_far(int64_t key, int64_t from) const {
    constexpr int64_t kNearby = 32;
    const int64_t end = std::min<int64_t>(from + kNearby, keys.size() - 1);
    if (keys[end] < key) return std::lower_bound(keys.begin() + end, keys.end(), key) - keys.begin();
    while (keys[from] < key) from++;
    return from;
  }
};
