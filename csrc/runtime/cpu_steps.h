// Turns a CPU's records into steps. What a record says is checked here, so that no file can lead a kernel astray.
#pragma once

#include <functional>

#include "cpu_grids.h"

namespace sg::runtime {

// Features in the working memory.
struct Rows {
  int64_t level, channels, offset;
};

// What the steps of a run work on.
struct State {
  float* at(const Rows& rows) const { return reinterpret_cast<float*>(memory.data() + rows.offset); }
  int64_t count(const Rows& rows) const { return call->rows[rows.level]; }
  // The map -1 leads from each row to itself.
  const sg_pairs* pairs(int64_t map, const Rows& out);

  Memory memory;
  std::vector<Grid> grids;
  std::vector<Map> maps, identities;
  std::vector<int32_t> point_rows = {};
  sg_pool pool = {};
  const Call* call = nullptr;
};

using Step = std::function<void(State&)>;

class StepReader {
 public:
  explicit StepReader(const Interface& interface) : interface_(interface), built_(interface.levels.size()) {}

  Step read(Record& record);
  size_t maps() const { return maps_.size(); }

 private:
  struct Ends {
    int64_t source, target, offsets;
  };
  // A step over a map.
  struct Layer {
    Rows features, out;
    int64_t map, offsets;
  };
  struct Epilogue {
    sg_epilogue on(const State& state) const;
    sg_epilogue terms;
    Rows residual;
  };

  Step take_coords(Record& record);
  Step take_features(Record& record);
  Step voxelize(Record& record);
  Step reach(Record& record);
  Step map(Record& record);
  Step convolve(Record& record);
  Step sum(Record& record);
  Step maximum(Record& record);
  Step copy_channels(Record& record);
  Step give_coords(Record& record);
  Step give_features(Record& record);
  Step give_dense(Record& record);
  Step give_point_rows(Record& record);

  int64_t built_level(Record& record) const;
  void build(int64_t level);
  Rows rows(Record& record) const;
  Layer layer(Record& record) const;
  Epilogue epilogue(Record& record, const Rows& out) const;
  sg_window window(Record& record, int64_t& offsets) const;
  Columns columns(Record& record) const;
  // One of the caller's, which must have so many elements in a row, or in all at the level -1.
  int64_t buffer(Record& record, const std::vector<sg_tensor>& among, sg_dtype dtype, int64_t level,
                 int64_t width) const;

  const Interface& interface_;
  std::vector<bool> built_;
  std::vector<Ends> maps_;
};

}  // namespace sg::runtime
