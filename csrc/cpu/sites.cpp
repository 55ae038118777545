// Neighbour search.

#include <functional>
#include <memory>
#include <numeric>
#include <vector>

#include "runtime.h"
#include "segments.h"
#include "vectors.h"
#include "window_keys.h"

using namespace sg;

constexpr int64_t kLookAhead = 16;

struct sg_sites {
  sg_box box;
  int64_t axes;
  SegmentSet set;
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
      const Segment* segments[kRows];
      for (int n = 0; n < probes; n++) {
        segments[n] = &set.find(keys[likely[n]], hashes[n]);
        __builtin_prefetch(rows.data() + segments[n]->before);
      }
      for (int64_t tap = 0; tap < taps; tap++) {
        int hits[kRows], found = 0;
        for (int n = 0; n < probes; n++) {
          const int64_t place = places[tap * kRows + likely[n]], key = starts[likely[n]] + place;
          hits[found] = n;
          found += (place >= 0) & (key >> Segment::kBits == segments[n]->number) & segments[n]->has(key);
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
      left += (starts[row] + windows.greatest_places()[row]) >> Segment::kBits > keys[row] >> Segment::kBits;
    }
    for (int n = 0; n < left; n++) {
      const int row = open[n];
      const int64_t least = (((keys[row] >> Segment::kBits) + 1) << Segment::kBits) - starts[row];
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
  return guarded([&] {
    std::unique_ptr<sg_sites> sites(new sg_sites{*box, coords->axes, SegmentSet(coords->rows / 2)});
    std::vector<int64_t>& keys = sites->keys;
    keys.resize(coords->rows);
    for (int64_t row = 0; row < coords->rows; row++) {
      for (int64_t column = 0; column <= coords->axes; column++) {
        keys[row] = keys[row] * box->extent[column] + (coordinate(*coords, row, column) - box->low[column]);
      }
    }
    for (int64_t row = 0; row < coords->rows; row++) {
      sites->set.prefetch(SegmentSet::hash_of(keys[std::min(row + kLookAhead, coords->rows - 1)]));
      sites->set.insert(keys[row]);
    }
    sites->number_rows();
    keys = std::vector<int64_t>();
    *made = sites.release();
  });
}

int sg_sites_reach(const sg_coords* coords, const sg_window* window, const sg_box* box, sg_sites** made) {
  return guarded([&] {
    std::unique_ptr<sg_sites> sites(new sg_sites{*box, coords->axes, SegmentSet(coords->rows / 4)});
    Windows windows(*coords, *window, *box);
    const int64_t lines = windows.lines(), taps = windows.line_taps();
    std::vector<int64_t> starts(lines * kRows), candidates(lines * taps * kRows);
    for (int64_t block = 0; block < ceil_div(coords->rows, kRows); block++) {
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
      for (int64_t n = 0; n < count; n++) sites->set.prefetch(SegmentSet::hash_of(candidates[n]));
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
  return guarded([&] {
    const int64_t blocks = ceil_div(queries->rows, kRows), pitch = blocks * kRows;
    const int64_t offsets =
        std::accumulate(window->size, window->size + queries->axes, int64_t{1}, std::multiplies<>());
    prefer_huge_pages(entries, offsets * pitch);
    run_tasks(*pool, offsets, [=](int64_t offset) { std::fill_n(entries + offset * pitch, pitch, -1); });
    run_workers(*pool, blocks, [&] {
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
