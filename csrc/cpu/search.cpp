// Neighbour search as a merge. Queries come in the order of their keys, so each line of their windows moves steadily
// through the sites' keys. Pairs come out directly: most entries of a table would be empty.

#include <memory>
#include <numeric>

#include "runtime.h"
#include "sites.h"
#include "vectors.h"
#include "window_keys.h"

struct sg_found {
  std::vector<int64_t> starts;
  std::unique_ptr<sg::Buffer<int32_t>> rows = {};
};

namespace sg {
namespace {

constexpr int64_t kTaskBlocks = 64;

struct Pair {
  int32_t source, query;
};

// A task's pairs, by offset.
using Finds = std::vector<std::vector<Pair>>;

// One line of a block's windows. Each step is a short loop over the rows that are left, with few branches to guess.
void search_line(const sg_sites& sites, const Windows& windows, int64_t line, const int32_t* queries, int64_t& guess,
                 Finds& finds) {
  const int64_t *keys = sites.keys.data(), *least = windows.least_places(), *greatest = windows.greatest_places();
  int64_t starts[kRows], sites_at[kRows], at = guess;
  windows.line_starts(line, starts);
  int rows[kRows], inside = 0, near = 0;
  for (int row = 0; row < kRows; row++) {
    rows[inside] = row;
    inside += (starts[row] | least[row]) >= 0;
  }
  for (int n = 0; n < inside; n++) {
    const int row = rows[near] = rows[n];
    sites_at[near] = at = sites.seek(starts[row] + least[row], at);
    near += keys[at] <= starts[row] + greatest[row];
  }
  guess = at;
  for (int64_t step = 0, taps = windows.line_taps(); step < taps; step++) {
    const int64_t tap = windows.ascends() ? step : taps - 1 - step, *places = windows.last_places() + tap * kRows;
    Pair pairs[kRows];
    int found = 0;
    for (int n = 0; n < near; n++) {
      const int64_t key = key_of(starts[rows[n]], places[rows[n]]);
      int64_t site = sites_at[n];
      // Only a dilated window has sites between its taps.
      if (__builtin_expect(keys[site] < key, 0)) site = sites.seek(key, site + 1);
      const bool hit = keys[site] == key;
      pairs[found] = {sites.first_rows[site], queries[rows[n]]};
      found += hit;
      sites_at[n] = site + hit;
    }
    finds[line * taps + tap].insert(finds[line * taps + tap].end(), pairs, pairs + found);
  }
}

}  // namespace
}  // namespace sg

int sg_sites_search(const sg_pool* pool, const sg_sites* sites, const sg_sites* queries, const sg_coords* coords,
                    const sg_window* window, int64_t symmetric, sg_pairs* pairs, sg_found** made) {
  using namespace sg;
  return guarded([&] {
    const int64_t blocks = ceil_div(coords->rows, kRows), taps = window->size[coords->axes - 1];
    const int64_t offsets = std::accumulate(window->size, window->size + coords->axes, int64_t{1}, std::multiplies<>());
    const int64_t searched = offsets - (symmetric ? offsets / taps / 2 * taps : 0);
    std::vector<Finds> tasks(ceil_div(blocks, kTaskBlocks), Finds(searched));
    run_tasks(*pool, tasks.size(), [&](int64_t task) {
      Windows windows(*coords, queries->order.data(), *window, sites->box);
      std::vector<int64_t> guesses(searched / taps, sites->kFirst);
      for (int64_t block = task * kTaskBlocks; block < std::min((task + 1) * kTaskBlocks, blocks); block++) {
        windows.move_to(block);
        for (int64_t line = 0; line < searched / taps; line++) {
          search_line(*sites, windows, line, queries->order.data() + block * kRows, guesses[line], tasks[task]);
        }
      }
    });

    // A counting sort by the block of the target.
    const auto for_each_pair = [&](int64_t offset, auto visit) {
      for (const Finds& finds : tasks) {
        if (offset < searched) {
          for (const Pair pair : finds[offset]) visit(pair.source, pair.query, pair.query / uint32_t{kRows});
        } else {
          for (const Pair pair : finds[offsets - 1 - offset])
            visit(pair.query, pair.source, pair.source / uint32_t{kRows});
        }
      }
    };
    std::unique_ptr<sg_found> found(new sg_found{std::vector<int64_t>(offsets * blocks + 1)});
    int64_t* starts = found->starts.data();
    run_tasks(*pool, offsets, [&](int64_t offset) {
      for_each_pair(offset,
                    [counts = starts + offset * blocks + 1](int32_t, int32_t, uint32_t block) { counts[block]++; });
    });
    std::partial_sum(starts, starts + offsets * blocks + 1, starts);
    found->rows = std::make_unique<Buffer<int32_t>>(2 * found->starts.back());
    int32_t *sources = *found->rows, *targets = sources + found->starts.back();
    run_tasks(*pool, offsets, [&](int64_t offset) {
      std::vector<int64_t> places(starts + offset * blocks, starts + (offset + 1) * blocks);
      for_each_pair(offset, [&](int32_t source, int32_t target, uint32_t block) {
        sources[places[block]] = source;
        targets[places[block]++] = target;
      });
    });
    *pairs = {sources, targets, starts, offsets, blocks, coords->rows};
    *made = found.release();
  });
}

int sg_found_free(sg_found* found) {
  delete found;
  return 0;
}
