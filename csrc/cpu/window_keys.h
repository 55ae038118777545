// The keys that windows reach.
#pragma once

#include <algorithm>
#include <vector>

#include "api.h"

namespace sg {

constexpr int kRows = SG_BLOCK_ROWS;
constexpr int64_t kOutside = -1;

// The sum of two parts of a key, unless either is outside. Without a branch, so that loops over it vectorise.
inline int64_t key_of(int64_t first, int64_t second) { return (first + second) | (first | second) >> 63; }

inline int64_t coordinate(const sg_coords& coords, int64_t row, int64_t column) {
  const int64_t at = row * (coords.axes + 1) + column;
  return coords.wide ? static_cast<const int64_t*>(coords.values)[at] : static_cast<const int32_t*>(coords.values)[at];
}

// The keys in the windows of one block of rows, taken in `order` if that is not null. A line is the taps along the last
// axis.
class Windows {
 public:
  Windows(const sg_coords& coords, const int32_t* order, const sg_window& window, const sg_box& box)
      : coords_(coords), order_(order), window_(window), box_(box) {
    for (int64_t axis = 0; axis < coords.axes; axis++) first_tap_[axis + 1] = first_tap_[axis] + window.size[axis];
    terms_.resize(first_tap_[coords.axes] * kRows);
  }

  int64_t line_taps() const { return window_.size[coords_.axes - 1]; }

  // Whether later taps of a line reach greater keys.
  bool ascends() const { return window_.toward_fine; }

  int64_t lines() const {
    int64_t count = 1;
    for (int64_t axis = 0; axis < coords_.axes - 1; axis++) count *= window_.size[axis];
    return count;
  }

  void move_to(int64_t block) {
    const int64_t rows = std::min<int64_t>(kRows, coords_.rows - block * kRows);
    int64_t taken[kRows];
    for (int64_t row = 0; row < kRows; row++) {
      const int64_t turn = block * kRows + std::min(row, rows - 1);
      taken[row] = order_ ? order_[turn] : turn;
    }
    const Column samples = column(0);
    for (int64_t row = 0; row < kRows; row++) {
      samples_[row] = row < rows ? samples.term(coordinate(coords_, taken[row], 0)) : kOutside;
    }
    for (int64_t axis = 0; axis < coords_.axes; axis++) {
      int64_t positions[kRows];
      for (int64_t row = 0; row < kRows; row++) positions[row] = coordinate(coords_, taken[row], axis + 1);
      for (int64_t tap = 0; tap < window_.size[axis]; tap++) place(axis, tap, positions);
    }
    std::fill_n(least_, kRows, kOutside);
    std::fill_n(greatest_, kRows, kOutside);
    for (int64_t tap = 0; tap < line_taps(); tap++) {
      const int64_t* __restrict places = last_places() + tap * kRows;
      for (int row = 0; row < kRows; row++) {
        least_[row] = std::min<uint64_t>(least_[row], places[row]);
        greatest_[row] = std::max(greatest_[row], places[row]);
      }
    }
  }

  // The key of each row's site at place 0 on the last axis, or kOutside.
  void line_starts(int64_t line, int64_t* __restrict starts) const {
    std::copy_n(samples_, kRows, starts);
    for (int64_t axis = coords_.axes - 2; axis >= 0; line /= window_.size[axis--]) {
      const int64_t* __restrict terms = &terms_[(first_tap_[axis] + line % window_.size[axis]) * kRows];
      for (int row = 0; row < kRows; row++) starts[row] = key_of(starts[row], terms[row]);
    }
  }

  // For each tap of a line and each row.
  const int64_t* last_places() const { return &terms_[first_tap_[coords_.axes - 1] * kRows]; }
  const int64_t* least_places() const { return least_; }
  const int64_t* greatest_places() const { return greatest_; }

 private:
  // What a place in the box adds to a key, or kOutside.
  struct Column {
    uint64_t low, extent, pitch;

    // Unsigned, as a site far outside the box may overflow.
    int64_t term(uint64_t position) const { return (position - low) * pitch | -uint64_t{position - low >= extent}; }
  };

  Column column(int64_t index) const {
    Column made{static_cast<uint64_t>(box_.low[index]), static_cast<uint64_t>(box_.extent[index]), 1};
    while (++index <= coords_.axes) made.pitch *= box_.extent[index];
    return made;
  }

  void place(int64_t axis, int64_t tap, const int64_t* positions) {
    int64_t* __restrict places = &terms_[(first_tap_[axis] + tap) * kRows];
    const int64_t stride = window_.stride[axis], shift = tap * window_.dilation[axis] - window_.padding[axis];
    const Column bounds = column(axis + 1);
    auto coarsen = [&](auto divide) {
      for (int row = 0; row < kRows; row++) {
        const int64_t fine = positions[row] - shift, coarse = divide(fine);
        places[row] = bounds.term(coarse) | -int64_t{coarse * stride != fine};
      }
    };
    if (window_.toward_fine) {
      for (int row = 0; row < kRows; row++)
        places[row] = bounds.term(static_cast<uint64_t>(positions[row]) * stride + shift);
    } else if (stride & (stride - 1)) {
      coarsen([=](int64_t fine) { return fine / stride; });
    } else {
      coarsen([bits = __builtin_ctzll(stride)](int64_t fine) { return fine >> bits; });
    }
  }

  const sg_coords& coords_;
  const int32_t* order_;
  const sg_window& window_;
  const sg_box& box_;
  int64_t first_tap_[SG_MAX_AXES + 1] = {};
  int64_t samples_[kRows], least_[kRows], greatest_[kRows];
  // For each tap of each axis and each row: what it adds to the key, or kOutside.
  std::vector<int64_t> terms_;
};

}  // namespace sg
