// From a table's entries to its lists of pairs and back, and what else reads or edits those lists.

#include "runtime.h"

int sg_count_pairs(const sg_pool* pool, const int32_t* entries, int64_t offsets, int64_t blocks, int64_t* starts) {
  return sg::guarded([&] {
    sg::run_tasks(*pool, offsets, [=](int64_t offset) {
      for (int64_t block = offset * blocks; block < (offset + 1) * blocks; block++) {
        int32_t count = 0;
        for (int row = 0; row < SG_BLOCK_ROWS; row++) count += entries[block * SG_BLOCK_ROWS + row] >= 0;
        starts[block + 1] = count;
      }
    });
    starts[0] = 0;
    for (int64_t block = 0; block < offsets * blocks; block++) starts[block + 1] += starts[block];
  });
}

int sg_list_pairs(const sg_pool* pool, const int32_t* entries, const sg_pairs* pairs) {
  return sg::guarded([&] {
    int32_t *sources = const_cast<int32_t*>(pairs->sources), *targets = const_cast<int32_t*>(pairs->targets);
    sg::run_tasks(*pool, pairs->offsets, [=](int64_t offset) {
      const int32_t* line = entries + offset * pairs->blocks * SG_BLOCK_ROWS;
      const int64_t* starts = pairs->starts + offset * pairs->blocks;
      for (int64_t block = 0; block < pairs->blocks; block++) {
        // Without a branch: an absent pair is written too, and the next one takes its place.
        int32_t row = static_cast<int32_t>(block * SG_BLOCK_ROWS);
        for (int64_t pair = starts[block], end = starts[block + 1]; pair < end; row++) {
          sources[pair] = line[row];
          targets[pair] = row;
          pair += line[row] >= 0;
        }
      }
    });
  });
}

int sg_list_entries(const sg_pool* pool, const sg_pairs* pairs, int32_t* entries) {
  return sg::guarded([&] {
    const int64_t blocks = pairs->blocks, pitch = blocks * SG_BLOCK_ROWS;
    sg::run_tasks(*pool, pairs->offsets, [=](int64_t offset) {
      int32_t* line = entries + offset * pitch;
      std::fill_n(line, pitch, -1);
      for (int64_t pair = pairs->starts[offset * blocks]; pair < pairs->starts[(offset + 1) * blocks]; pair++) {
        line[pairs->targets[pair]] = pairs->sources[pair];
      }
    });
  });
}

int sg_count_sources(const sg_pairs* pairs, int32_t* counts) {
  for (int64_t pair = 0; pair < pairs->starts[pairs->offsets * pairs->blocks]; pair++) counts[pairs->targets[pair]]++;
  return 0;
}

int sg_rewire_pairs(const sg_pairs* pairs, const int32_t* stand_ins, const uint8_t* kept, int64_t own_offset) {
  int32_t *sources = const_cast<int32_t*>(pairs->sources), *targets = const_cast<int32_t*>(pairs->targets);
  int64_t* starts = const_cast<int64_t*>(pairs->starts);
  for (int64_t block = 0, pair = 0, end = 0; block < pairs->offsets * pairs->blocks; starts[++block] = end) {
    for (const bool own = block / pairs->blocks == own_offset; pair < starts[block + 1]; pair++) {
      const int32_t source = sources[pair], target = targets[pair];
      sources[end] = own ? target : stand_ins ? stand_ins[source] : source;
      targets[end] = target;
      end += own || !kept || kept[target];
    }
  }
  return 0;
}
