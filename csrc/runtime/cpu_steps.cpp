#include "cpu_steps.h"

#include <algorithm>
#include <cstring>

namespace sg::runtime {

constexpr int64_t kMostOffsets = 8192, kMostChannels = 1 << 20;

const sg_pairs* State::pairs(int64_t map, const Rows& out) {
  if (map >= 0) return &maps[map].pairs;
  identities[out.level].make_identity(count(out));
  return &identities[out.level].pairs;
}

Step StepReader::read(Record& record) {
  switch (record.kind) {
    case Kind::kTakeCoords:
      return take_coords(record);
    case Kind::kTakeFeatures:
      return take_features(record);
    case Kind::kVoxelize:
      return voxelize(record);
    case Kind::kReach:
      return reach(record);
    case Kind::kMap:
      return map(record);
    case Kind::kConvolve:
      return convolve(record);
    case Kind::kSum:
      return sum(record);
    case Kind::kMaximum:
      return maximum(record);
    case Kind::kCopyChannels:
      return copy_channels(record);
    case Kind::kGiveCoords:
      return give_coords(record);
    case Kind::kGiveFeatures:
      return give_features(record);
    case Kind::kGiveDense:
      return give_dense(record);
    case Kind::kGivePointRows:
      return give_point_rows(record);
    default:
      fail(SG_DAMAGED_FILE, "the file is malformed: a CPU has no step of kind ", int64_t(record.kind));
  }
}

int64_t StepReader::built_level(Record& record) const {
  const int64_t level = record.below(built_.size());
  expect(built_[level], "a level is used before it is built");
  return level;
}

void StepReader::build(int64_t level) {
  expect(!built_[level] && (level == 0) == (!interface_.takes_points && !built_[0]), "a level is built out of turn");
  built_[level] = true;
}

Rows StepReader::rows(Record& record) const {
  const int64_t level = built_level(record), channels = record.between(1, kMostChannels);
  const int64_t size = product(interface_.levels[level].capacity, channels * sizeof(float));
  const int64_t offset = record.between(0, interface_.working_bytes - size);
  expect(offset % sizeof(float) == 0, "features are not aligned");
  return {level, channels, offset};
}

StepReader::Layer StepReader::layer(Record& record) const {
  Layer made{rows(record), rows(record), record.between(-1, int64_t(maps_.size()) - 1), 1};
  const Ends ends = made.map < 0 ? Ends{made.out.level, made.out.level, 1} : maps_[made.map];
  expect(ends.source == made.features.level && ends.target == made.out.level, "a layer has another's map");
  made.offsets = ends.offsets;
  return made;
}

StepReader::Epilogue StepReader::epilogue(Record& record, const Rows& out) const {
  Epilogue made{{record.floats(out.channels), record.floats(out.channels), nullptr,
                 record.between(SG_NO_ACTIVATION, SG_SILU), record.real()},
                {}};
  if (record.flag()) {
    made.residual = rows(record);
    expect(made.residual.level == out.level && made.residual.channels == out.channels, "a residual has another shape");
  }
  return made;
}

sg_epilogue StepReader::Epilogue::on(const State& state) const {
  return {terms.scale, terms.bias, residual.channels ? state.at(residual) : nullptr, terms.activation, terms.slope};
}

sg_window StepReader::window(Record& record, int64_t& offsets) const {
  sg_window made{};
  made.toward_fine = record.flag();
  offsets = 1;
  for (int64_t axis = 0; axis < interface_.axes; axis++) {
    offsets *= made.size[axis] = record.between(1, kMostOffsets / offsets);
    made.stride[axis] = record.between(1, INT32_MAX);
    made.padding[axis] = record.between(0, INT32_MAX);
    made.dilation[axis] = record.between(1, INT32_MAX);
  }
  return made;
}

Columns StepReader::columns(Record& record) const {
  Columns from{};
  for (int64_t column = 0; column <= interface_.axes; column++) from[column] = record.between(0, interface_.axes);
  return from;
}

int64_t StepReader::buffer(Record& record, const std::vector<sg_tensor>& among, sg_dtype dtype, int64_t level,
                           int64_t width) const {
  const int64_t number = record.below(among.size());
  const sg_tensor& tensor = among[number];
  const int64_t bytes = product(product(width, 4), level < 0 ? 1 : interface_.levels[level].capacity);
  expect(tensor.dtype == dtype && tensor.level == level && int64_t(tensor.bytes) == bytes,
         "a buffer does not fit its step");
  return number;
}

Step StepReader::take_coords(Record& record) {
  const int64_t input = buffer(record, interface_.inputs, SG_INT32, 0, interface_.axes + 1);
  build(0);
  return [&interface = interface_, input, from = columns(record)](State& state) {
    const auto* given = static_cast<const int32_t*>(state.call->inputs[input]);
    state.grids[0].take(interface, interface.levels[0], given, state.call->rows[0], from);
  };
}

Step StepReader::take_features(Record& record) {
  const Rows out = rows(record);
  return [out, input = buffer(record, interface_.inputs, SG_FLOAT32, out.level, out.channels)](State& state) {
    std::memcpy(state.at(out), state.call->inputs[input], state.count(out) * out.channels * sizeof(float));
  };
}

Step StepReader::voxelize(Record& record) {
  expect(interface_.takes_points, "it has no points to put into voxels");
  build(1);
  const Rows out = rows(record);
  expect(out.level == 1, "the points' voxels are not level 1");
  Voxelizer voxelizer{
      record.between(out.channels, kMostChannels), out.channels, record.between(0, INT32_MAX), record.flag(), {}};
  const auto single = [&] { return float(record.real()); };
  for (int64_t axis = 0; axis < interface_.axes; axis++)
    voxelizer.axes[axis] = {record.below(voxelizer.columns), single(), single(), single()};
  const int64_t input = buffer(record, interface_.inputs, SG_FLOAT32, 0, voxelizer.columns);
  return [&interface = interface_, out, voxelizer, input](State& state) {
    const auto* points = static_cast<const float*>(state.call->inputs[input]);
    state.point_rows.resize(state.call->rows[0]);
    state.call->rows[1] = state.grids[1].voxelize(interface, voxelizer, points, state.point_rows);
    average(voxelizer, points, state.point_rows, state.count(out), state.at(out));
  };
}

Step StepReader::reach(Record& record) {
  int64_t source = built_level(record), level = record.below(built_.size()), offsets;
  build(level);
  return [&interface = interface_, source, level, taps = window(record, offsets)](State& state) {
    state.call->rows[level] = state.grids[level].reach(interface, interface.levels[level], state.grids[source], taps);
  };
}

Step StepReader::map(Record& record) {
  Ends ends{built_level(record), built_level(record), 0};
  const sg_window taps = window(record, ends.offsets);
  bool symmetric = ends.source == ends.target && taps.toward_fine;
  for (int64_t axis = 0; axis < interface_.axes; axis++) {
    symmetric &= taps.size[axis] % 2 && taps.stride[axis] == 1;
    symmetric &= taps.padding[axis] == taps.size[axis] / 2 * taps.dilation[axis];
  }
  maps_.push_back(ends);
  return [ends, taps, symmetric, number = maps_.size() - 1](State& state) {
    state.maps[number].search(state.pool, state.grids[ends.source], state.grids[ends.target], taps, symmetric);
  };
}

Step StepReader::convolve(Record& record) {
  const Layer on = layer(record);
  const int64_t groups = record.between(1, on.out.channels);
  expect(on.features.channels % groups == 0 && on.out.channels % groups == 0, "groups do not divide the channels");
  const sg_channels channels{groups, on.features.channels / groups, on.out.channels / groups};
  const int64_t line = on.offsets * channels.in_channels;
  const sg_weight weight{record.floats(on.out.channels * line), {line, channels.in_channels, 1}};
  expect(weight.values, "a convolution has no weight");
  return [on, channels, weight, finish = epilogue(record, on.out)](State& state) {
    const sg_epilogue terms = finish.on(state);
    check_memory(sg_conv(&state.pool, state.pairs(on.map, on.out), &channels, state.at(on.features), &weight, false,
                         false, 0, on.offsets, &terms, state.at(on.out)));
  };
}

Step StepReader::sum(Record& record) {
  const Layer on = layer(record);
  expect(on.features.channels == on.out.channels, "a sum changes the channels");
  const bool mean = record.flag();
  const float* weight = record.floats(on.offsets * on.out.channels);
  return [on, mean, weight, finish = epilogue(record, on.out)](State& state) {
    const sg_epilogue terms = finish.on(state);
    if (on.map < 0 && !weight) {
      return check_memory(sg_elementwise(&state.pool, state.count(on.out), on.out.channels, state.at(on.features),
                                         &terms, state.at(on.out)));
    }
    const sg_pairs* pairs = state.pairs(on.map, on.out);
    std::vector<int32_t> counts(mean * pairs->rows);
    std::vector<float> shares(counts.size());
    if (mean) check_memory(sg_count_sources(pairs, counts.data()));
    for (size_t row = 0; row < counts.size(); row++) shares[row] = 1.0f / std::max(counts[row], 1);
    check_memory(sg_weighted_sum(&state.pool, pairs, on.out.channels, state.at(on.features), weight,
                                 mean ? shares.data() : nullptr, &terms, state.at(on.out)));
  };
}

Step StepReader::maximum(Record& record) {
  const Layer on = layer(record);
  expect(on.features.channels == on.out.channels, "a maximum changes the channels");
  return [on](State& state) {
    std::vector<int16_t> winners(state.count(on.out) * on.out.channels);
    check_memory(sg_maximum(&state.pool, state.pairs(on.map, on.out), on.out.channels, state.at(on.features),
                            state.at(on.out), winners.data()));
  };
}

Step StepReader::copy_channels(Record& record) {
  const Rows part = rows(record), out = rows(record);
  expect(part.level == out.level, "joined features have other rows");
  return [part, out, first = record.between(0, out.channels - part.channels)](State& state) {
    for (int64_t row = 0; row < state.count(out); row++) {
      std::memmove(state.at(out) + row * out.channels + first, state.at(part) + row * part.channels,
                   part.channels * sizeof(float));
    }
  };
}

Step StepReader::give_coords(Record& record) {
  const int64_t level = built_level(record), width = interface_.axes + 1;
  const Columns from = columns(record);
  Columns factors{};
  for (int64_t column = 0; column < width; column++) factors[column] = record.between(INT32_MIN, INT32_MAX);
  return [=, output = buffer(record, interface_.outputs, SG_INT32, level, width)](State& state) {
    auto* out = static_cast<int32_t*>(state.call->outputs[output]);
    const std::vector<int64_t>& values = state.grids[level].values;
    for (size_t at = 0; out && at < values.size(); at += width)
      for (int64_t column = 0; column < width; column++) out[at + column] = values[at + from[column]] * factors[column];
  };
}

Step StepReader::give_features(Record& record) {
  const Rows features = rows(record);
  return [features,
          output = buffer(record, interface_.outputs, SG_FLOAT32, features.level, features.channels)](State& state) {
    if (void* out = state.call->outputs[output])
      std::memcpy(out, state.at(features), state.count(features) * features.channels * sizeof(float));
  };
}

Step StepReader::give_dense(Record& record) {
  const Rows features = rows(record);
  const int64_t width = interface_.axes + 1;
  Columns shape{};
  int64_t cells = 1;
  for (int64_t column = 0; column < width; column++)
    cells = product(cells, shape[column] = record.between(1, kMostBytes));
  const int64_t size = product(cells, features.channels), plane = cells / shape[0];
  return [=, output = buffer(record, interface_.outputs, SG_FLOAT32, -1, size)](State& state) {
    auto* out = static_cast<float*>(state.call->outputs[output]);
    if (!out) return;
    std::fill_n(out, size, 0.0f);
    for (int64_t row = 0; row < state.count(features); row++) {
      const int64_t* site = &state.grids[features.level].values[row * width];
      int64_t place = 0;
      for (int64_t column = 0; column < width; column++) {
        expect(site[column] >= 0 && site[column] < shape[column], "a dense tensor is smaller than its level");
        place = place * shape[column] + site[column];
      }
      float* first = out + place / plane * plane * features.channels + place % plane;
      for (int64_t channel = 0; channel < features.channels; channel++)
        first[channel * plane] = state.at(features)[row * features.channels + channel];
    }
  };
}

Step StepReader::give_point_rows(Record& record) {
  return [output = buffer(record, interface_.outputs, SG_INT32, 0, 1)](State& state) {
    if (auto* out = static_cast<int32_t*>(state.call->outputs[output]))
      std::copy(state.point_rows.begin(), state.point_rows.end(), out);
  };
}

}  // namespace sg::runtime
