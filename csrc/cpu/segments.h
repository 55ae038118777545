// A hash set of keys, kept in segments of 32 consecutive ones. The taps along a window's last axis have consecutive
// keys, so one probe usually serves them all.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime.h"

namespace sg {

struct Segment {
  static constexpr int kBits = 5;
  static constexpr int64_t kNone = -1;

  int64_t number = kNone;
  uint32_t members = 0;
  // How many members the segments in earlier slots have.
  int32_t before = 0;

  static uint32_t bit_of(int64_t key) { return uint32_t{1} << (key & ((1 << kBits) - 1)); }
  bool has(int64_t key) const { return members & bit_of(key); }
  int32_t rank(int64_t key) const { return before + __builtin_popcount(members & (bit_of(key) - 1)); }
};

class SegmentSet {
 public:
  explicit SegmentSet(int64_t expected_segments) {
    while ((int64_t{1} << (64 - shift_)) < kSlotsPerSegment * expected_segments) shift_--;
    slots_ = empty_slots();
  }

  static uint64_t hash_of(int64_t key) {
    const uint64_t mixed = static_cast<uint64_t>(key >> Segment::kBits) * 0x9E3779B97F4A7C15u;
    return (mixed ^ (mixed >> 32)) * 0x9E3779B97F4A7C15u;
  }

  void prefetch(uint64_t hash) const { __builtin_prefetch(&slots_[hash >> shift_]); }

  // Most probes miss. After `finish`, this turns nearly all of those away with one bit from a small array.
  bool may_hold(uint64_t hash) const {
    return filter_[hash >> (shift_ + 6 - kFilterBits)] >> (hash >> (shift_ - kFilterBits) & 63) & 1;
  }

  // The key's segment, or an empty one.
  const Segment& find(int64_t key, uint64_t hash) const { return slots_[slot_of(key >> Segment::kBits, hash)]; }

  // Whether the key is new.
  bool insert(int64_t key) {
    if (used_ * kSlotsPerSegment >= static_cast<int64_t>(slots_.size())) grow();
    Segment& segment = slots_[slot_of(key >> Segment::kBits, hash_of(key))];
    const bool is_new = !segment.has(key);
    used_ += segment.number == Segment::kNone;
    segment.number = key >> Segment::kBits;
    segment.members |= Segment::bit_of(key);
    return is_new;
  }

  // Gives each key a rank of its own, below the number of keys, which it returns.
  int64_t finish() {
    filter_.resize(slots_.size() >> (6 - kFilterBits));
    int64_t count = 0;
    for (Segment& segment : slots_) {
      segment.before = static_cast<int32_t>(count);
      count += __builtin_popcount(segment.members);
      const bool used = segment.members;
      const uint64_t bit = hash_of(used ? segment.number << Segment::kBits : 0) >> (shift_ - kFilterBits);
      filter_[bit >> 6] |= uint64_t{used} << (bit & 63);
    }
    return count;
  }

 private:
  static constexpr int64_t kSlotsPerSegment = 2;
  // The filter has 2^3 bits for each slot.
  static constexpr int kFilterBits = 3;

  std::vector<Segment> empty_slots() const {
    std::vector<Segment> slots;
    slots.reserve(uint64_t{1} << (64 - shift_));
    prefer_huge_pages(slots.data(), slots.capacity());
    slots.resize(uint64_t{1} << (64 - shift_));
    return slots;
  }

  uint64_t slot_of(int64_t number, uint64_t hash) const {
    uint64_t slot = hash >> shift_;
    while (slots_[slot].number != number && slots_[slot].number != Segment::kNone)
      slot = (slot + 1) & (slots_.size() - 1);
    return slot;
  }

  void grow() {
    shift_--;
    std::vector<Segment> old = empty_slots();
    old.swap(slots_);
    for (const Segment& segment : old) {
      if (segment.members) slots_[slot_of(segment.number, hash_of(segment.number << Segment::kBits))] = segment;
    }
  }

  int shift_ = 60;
  int64_t used_ = 0;
  std::vector<Segment> slots_;
  std::vector<uint64_t> filter_;
};

}  // namespace sg
