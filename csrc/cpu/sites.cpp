// Making sets of sites: from coordinates, or from what the windows of coordinates reach.

#include "sites.h"

#include <memory>
#include <numeric>

#include "runtime.h"
#include "vectors.h"
#include "window_keys.h"

namespace sg {
namespace {

int bits_below(uint64_t limit) { return limit > 1 ? 64 - __builtin_clzll(limit - 1) : 0; }

// A stable radix sort by the bits from `first_bit` on. Returns whichever of the two arrays holds the result.
template <class Word>
Word* sorted(Word* words, Word* spare, int64_t count, int first_bit, int bits) {
  constexpr int kMostDigitBits = 11;
  if (std::is_sorted(words, words + count)) return words;
  const int passes = ceil_div(bits, kMostDigitBits), digit_bits = ceil_div(bits, passes);
  const uint32_t digits = 1u << digit_bits;
  for (int shift = first_bit; shift < first_bit + bits; shift += digit_bits, std::swap(words, spare)) {
    const auto digit_of = [=](Word word) { return static_cast<uint32_t>(word >> shift) & (digits - 1); };
    uint32_t places[1 << kMostDigitBits] = {};
    for (int64_t n = 0; n < count; n++) places[digit_of(words[n])]++;
    std::exclusive_scan(places, places + digits, places, 0u);
    for (int64_t n = 0; n < count; n++) spare[places[digit_of(words[n])]++] = words[n];
  }
  return words;
}

// A word holds a key above its row.
template <class Word, class KeyOf>
void arrange_in(sg_sites& sites, int64_t rows, int key_bits, KeyOf key_of_row) {
  const int row_bits = bits_below(rows);
  const Buffer<Word> buffer(2 * rows);
  for (int64_t row = 0; row < rows; row++) buffer[row] = static_cast<Word>(key_of_row(row)) << row_bits | row;
  const Word* words = sorted<Word>(buffer, buffer + rows, rows, row_bits, key_bits);
  sites.keys.assign(sites.kFirst + rows, -1);
  sites.first_rows.resize(sites.kFirst + rows + sites.kGlance);
  sites.order.resize(rows);
  int64_t end = sites.kFirst;
  for (int64_t n = 0; n < rows; n++) {
    const int64_t key = static_cast<int64_t>(words[n] >> row_bits);
    sites.order[n] = static_cast<int32_t>(words[n] & ((Word{1} << row_bits) - 1));
    if (key != sites.keys[end - 1]) sites.keys[end] = key, sites.first_rows[end++] = sites.order[n];
  }
  sites.keys.resize(end);
  sites.keys.resize(end + sites.kGlance, INT64_MAX);
}

template <class KeyOf>
sg_sites* arranged(const sg_box& box, int64_t axes, int64_t rows, KeyOf key_of_row) {
  std::unique_ptr<sg_sites> sites(new sg_sites{box, axes});
  sites->keys.reserve(sites->kFirst + rows + sites->kGlance);
  const int key_bits = bits_below(std::accumulate(box.extent, box.extent + axes + 1, uint64_t{1}, std::multiplies<>()));
  if (key_bits + bits_below(rows) <= 64) {
    arrange_in<uint64_t>(*sites, rows, key_bits, key_of_row);
  } else {
    arrange_in<unsigned __int128>(*sites, rows, key_bits, key_of_row);
  }
  return sites.release();
}

// Keys in the order of their first appearance.
class DistinctKeys {
 public:
  std::vector<int64_t> keys;

  explicit DistinctKeys(int64_t expected) : shift_(63 - bits_below(std::max<int64_t>(expected, 8))) { clear_slots(); }

  void prefetch(int64_t key) const { __builtin_prefetch(&slots_[home_of(key)]); }

  void insert(int64_t key) {
    int64_t& slot = slot_of(key);
    if (slot == key) return;
    keys.push_back(slot = key);
    if (2 * keys.size() <= slots_.size()) return;
    shift_--;
    clear_slots();
    for (int64_t held : keys) slot_of(held) = held;
  }

 private:
  void clear_slots() {
    slots_ = {};
    slots_.reserve(uint64_t{1} << (64 - shift_));
    prefer_huge_pages(slots_.data(), slots_.capacity());
    slots_.resize(uint64_t{1} << (64 - shift_), kOutside);
  }

  uint64_t home_of(int64_t key) const {
    const uint64_t mixed = static_cast<uint64_t>(key) * 0x9E3779B97F4A7C15u;
    return (mixed ^ (mixed >> 32)) * 0x9E3779B97F4A7C15u >> shift_;
  }

  int64_t& slot_of(int64_t key) {
    uint64_t slot = home_of(key);
    while (slots_[slot] != key && slots_[slot] != kOutside) slot = (slot + 1) & (slots_.size() - 1);
    return slots_[slot];
  }

  int shift_;
  std::vector<int64_t> slots_;
};

}  // namespace
}  // namespace sg

using namespace sg;

int sg_sites_index(const sg_coords* coords, const sg_box* box, sg_sites** made) {
  return guarded([&] {
    *made = arranged(*box, coords->axes, coords->rows, [coords = *coords, box = *box](int64_t row) {
      int64_t key = 0;
      for (int64_t column = 0; column <= coords.axes; column++) {
        key = key * box.extent[column] + (coordinate(coords, row, column) - box.low[column]);
      }
      return key;
    });
  });
}

int sg_sites_reach(const sg_coords* coords, const sg_window* window, const sg_box* box, sg_sites** made) {
  return guarded([&] {
    DistinctKeys reached(coords->rows);
    Windows windows(*coords, nullptr, *window, *box);
    const int64_t lines = windows.lines(), taps = windows.line_taps();
    std::vector<int64_t> starts(lines * kRows), candidates(lines * taps * kRows);
    // The caller refuses far fewer sites than int32 can number.
    for (int64_t block = 0; block < ceil_div(coords->rows, kRows) && reached.keys.size() <= 1 << 30; block++) {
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
      for (int64_t n = 0; n < count; n++) reached.prefetch(candidates[n]);
      for (int64_t n = 0; n < count; n++) reached.insert(candidates[n]);
    }
    *made = arranged(*box, coords->axes, reached.keys.size(), [&](int64_t row) { return reached.keys[row]; });
  });
}

int64_t sg_sites_count(const sg_sites* sites) { return sites->keys.size() - sites->kFirst - sites->kGlance; }

int sg_sites_coords(const sg_sites* sites, int64_t* coords) {
  for (int64_t site = sites->kFirst; site < sites->kFirst + sg_sites_count(sites); site++) {
    int64_t key = sites->keys[site], *row = coords + sites->first_rows[site] * (sites->axes + 1);
    for (int64_t column = sites->axes; column >= 0; column--) {
      row[column] = key % sites->box.extent[column] + sites->box.low[column];
      key /= sites->box.extent[column];
    }
  }
  return 0;
}

int sg_sites_free(sg_sites* sites) {
  delete sites;
  return 0;
}
