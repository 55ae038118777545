// Neighbour search. A site's key is its place in the bounding box, with the last axis fastest.

#include <functional>
#include <memory>
#include <numeric>
#include <vector>

#include "runtime.h"
#include "segments.h"

namespace {

constexpr int kRows = SG_BLOCK_ROWS;
constexpr int64_t kOutside = -1;
constexpr int64_t kLookAhead = 16;

int64_t blocks_of(int64_t rows) { return (rows + kRows - 1) / kRows; }

// The sum of two parts of a key, unless either is outside. Without a branch, so that loops over it vectorise.
int64_t key_of(int64_t first, int64_t second) { return (first + second) | (first | second) >> 63; }

int64_t coordinate(const sg_coords& coords, int64_t row, int64_t column) {
  const int64_t at = row * (coords.axes + 1) + column;
  return coords.wide ? static_cast<const int64_t*>(coords.values)[at] : static_cast<const int32_t*>(coords.values)[at];
}

// The keys in the windows of one block of rows. A line is the taps along the last axis.
class Windows {
 public:
  Windows(const sg_coords& coords, const sg_window& window, const sg_box& box)
      : coords_(coords), window_(window), box_(box) {
    for (int64_t axis = 0; axis < coords.axes; axis++) first_tap_[axis + 1] = first_tap_[axis] + window.size[axis];
    terms_.resize(first_tap_[coords.axes] * kRows);
  }

  int64_t line_taps() const { return window_.size[coords_.axes - 1]; }

  int64_t lines() const {
    int64_t count = 1;
    for (int64_t axis = 0; axis < coords_.axes - 1; axis++) count *= window_.size[axis];
    return count;
  }

  void move_to(int64_t block) {
    const int64_t rows = std::min<int64_t>(kRows, coords_.rows - block * kRows);
    const Column samples = column(0);
    for (int64_t row = 0; row < kRows; row++) {
      samples_[row] = row < rows ? samples.term(coordinate(coords_, block * kRows + row, 0)) : kOutside;
    }
    for (int64_t axis = 0; axis < coords_.axes; axis++) {
      int64_t positions[kRows];
      for (int64_t row = 0; row < kRows; row++) {
        positions[row] = coordinate(coords_, block * kRows + std::min(row, rows - 1), axis + 1);
      }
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
  const sg_window& window_;
  const sg_box& box_;
  int64_t first_tap_[SG_MAX_AXES + 1] = {};
  int64_t samples_[kRows], least_[kRows], greatest_[kRows];
  // For each tap of each axis and each row: what it adds to the key, or kOutside.
  std::vector<int64_t> terms_;
};

}  // namespace

struct sg_sites {
  sg_box box;
  int64_t axes;
  sg::SegmentSet set;
  // Each row's, until they are no longer needed.
  std::vector<int64_t> keys = {};
  // The first row at each site, by its key's rank.
  std::vector<int32_t> rows = {};

  void number_rows() {
    rows.resize(set.finish());
    for (int64_t row = keys.size(); row--;) {
      set.prefetch(set.hash_of(keys[std::max<int64_t>(row - kLookAhead, 0)]));
      rows[set.find(keys[row], set.hash_of(keys[row])).rank(keys[row])] = static_cast<int32_t>(row);
    }
  }

  // One line of a block's windows, one segment of each row's line at a time. Each step is a short loop over the rows
  // that are left, so that there are few branches to guess and cache misses overlap.
  template <class Found>
  void search_line(const int64_t* starts, const Windows& windows, Found found_at) const {
    const int64_t taps = windows.line_taps(), *places = windows.last_places();
    int64_t keys[kRows];
    for (int row = 0; row < kRows; row++) keys[row] = key_of(starts[row], windows.least_places()[row]);
    int open[kRows], count = 0;
    for (int row = 0; row < kRows; row++) {
      open[count] = row;
      count += keys[row] >= 0;
    }
    while (count) {
      uint64_t hashes[kRows];
      int likely[kRows], probes = 0;
      for (int n = 0; n < count; n++) {
        likely[probes] = open[n];
        hashes[probes] = set.hash_of(keys[open[n]]);
        probes += set.may_hold(hashes[probes]);
      }
      for (int n = 0; n < probes; n++) set.prefetch(hashes[n]);
      const sg::Segment* segments[kRows];
      for (int n = 0; n < probes; n++) {
        segments[n] = &set.find(keys[likely[n]], hashes[n]);
        __builtin_prefetch(rows.data() + segments[n]->before);
      }
      for (int64_t tap = 0; tap < taps; tap++) {
        int hits[kRows], found = 0;
        for (int n = 0; n < probes; n++) {
          const int64_t place = places[tap * kRows + likely[n]], key = starts[likely[n]] + place;
          hits[found] = n;
          found += (place >= 0) & (key >> sg::Segment::kBits == segments[n]->number) & segments[n]->has(key);
        }
        for (int hit = 0; hit < found; hit++) {
          const int n = hits[hit], row = likely[n];
          found_at(tap, row, rows[segments[n]->rank(starts[row] + places[tap * kRows + row])]);
        }
      }
      count = advance(starts, windows, keys, open, count);
    }
  }

  // Keeps the rows whose lines go on into another segment, each with its first key there.
  static int advance(const int64_t* starts, const Windows& windows, int64_t* keys, int* open, int count) {
    int left = 0;
    for (int n = 0; n < count; n++) {
      const int row = open[left] = open[n];
      left += (starts[row] + windows.greatest_places()[row]) >> sg::Segment::kBits > keys[row] >> sg::Segment::kBits;
    }
    for (int n = 0; n < left; n++) {
      const int row = open[n];
      const int64_t least = (((keys[row] >> sg::Segment::kBits) + 1) << sg::Segment::kBits) - starts[row];
      int64_t next = windows.greatest_places()[row];
      for (int64_t tap = 0; tap < windows.line_taps(); tap++) {
        const int64_t place = windows.last_places()[tap * kRows + row];
        next = std::min(next, place >= least ? place : next);
      }
      keys[row] = starts[row] + next;
    }
    return left;
  }
};

int sg_sites_index(const sg_coords* coords, const sg_box* box, sg_sites** made) {
  return sg::guarded([&] {
    std::unique_ptr<sg_sites> sites(new sg_sites{*box, coords->axes, sg::SegmentSet(coords->rows / 2)});
    std::vector<int64_t>& keys = sites->keys;
    keys.resize(coords->rows);
    for (int64_t row = 0; row < coords->rows; row++) {
      for (int64_t column = 0; column <= coords->axes; column++) {
        keys[row] = keys[row] * box->extent[column] + (coordinate(*coords, row, column) - box->low[column]);
      }
    }
    for (int64_t row = 0; row < coords->rows; row++) {
      sites->set.prefetch(sg::SegmentSet::hash_of(keys[std::min(row + kLookAhead, coords->rows - 1)]));
      sites->set.insert(keys[row]);
    }
    sites->number_rows();
    keys = std::vector<int64_t>();
    *made = sites.release();
  });
}

int sg_sites_reach(const sg_coords* coords, const sg_window* window, const sg_box* box, sg_sites** made) {
  return sg::guarded([&] {
    std::unique_ptr<sg_sites> sites(new sg_sites{*box, coords->axes, sg::SegmentSet(coords->rows / 4)});
    Windows windows(*coords, *window, *box);
    const int64_t lines = windows.lines(), taps = windows.line_taps();
    std::vector<int64_t> starts(lines * kRows), candidates(lines * taps * kRows);
    for (int64_t block = 0; block < blocks_of(coords->rows); block++) {
      windows.move_to(block);
      for (int64_t line = 0; line < lines; line++) windows.line_starts(line, &starts[line * kRows]);
      int64_t count = 0;
      for (int row = 0; row < kRows; row++) {
        for (int64_t line = 0; line < lines; line++) {
          for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t start = starts[line * kRows + row], place = windows.last_places()[tap * kRows + row];
            candidates[count] = start + place;
            count += (start | place) >= 0;
          }
        }
      }
      for (int64_t n = 0; n < count; n++) sites->set.prefetch(sg::SegmentSet::hash_of(candidates[n]));
      for (int64_t n = 0; n < count; n++) {
        if (sites->set.insert(candidates[n])) sites->keys.push_back(candidates[n]);
      }
    }
    // The caller refuses more rows than this.
    if (sites->keys.size() <= INT32_MAX) sites->number_rows();
    *made = sites.release();
  });
}

int64_t sg_sites_count(const sg_sites* sites) { return std::max(sites->rows.size(), sites->keys.size()); }

int sg_sites_take_coords(sg_sites* sites, int64_t* coords) {
  for (int64_t key : sites->keys) {
    for (int64_t column = sites->axes; column >= 0; column--) {
      coords[column] = key % sites->box.extent[column] + sites->box.low[column];
      key /= sites->box.extent[column];
    }
    coords += sites->axes + 1;
  }
  sites->keys = std::vector<int64_t>();
  return 0;
}

int sg_sites_search(const sg_pool* pool, const sg_sites* sites, const sg_coords* queries, const sg_window* window,
                    int64_t symmetric, int32_t* entries) {
  return sg::guarded([&] {
    const int64_t blocks = blocks_of(queries->rows), pitch = blocks * kRows;
    const int64_t offsets =
        std::accumulate(window->size, window->size + queries->axes, int64_t{1}, std::multiplies<>());
    sg::prefer_huge_pages(entries, offsets * pitch);
    sg::run_tasks(*pool, offsets, [=](int64_t offset) { std::fill_n(entries + offset * pitch, pitch, -1); });
    sg::run_workers(*pool, blocks, [&] {
      return [=, windows = Windows(*queries, *window, sites->box)](int64_t block) mutable {
        windows.move_to(block);
        const int64_t lines = windows.lines(), taps = windows.line_taps(), mirrored = symmetric ? lines / 2 : 0;
        for (int64_t line = 0; line < lines - mirrored; line++) {
          int64_t starts[kRows];
          windows.line_starts(line, starts);
          sites->search_line(starts, windows, [=](int64_t tap, int row, int32_t source) {
            const int64_t offset = line * taps + tap, query = block * kRows + row;
            entries[offset * pitch + query] = source;
            if (line < mirrored) entries[(offsets - 1 - offset) * pitch + source] = static_cast<int32_t>(query);
          });
        }
      };
    });
  });
}

int sg_sites_free(sg_sites* sites) {
  delete sites;
  return 0;
}
