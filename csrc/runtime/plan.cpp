#include "plan.h"

namespace sg::runtime {
namespace {

constexpr int64_t kMostRows = (1 << 30) - 128, kMostCells = int64_t{1} << 62;

std::string listed(const int64_t* numbers, int64_t count) {
  std::string text;
  for (int64_t at = 0; at < count; at++) text += (at ? ", " : "(") + text_of(numbers[at]);
  return text + ")";
}

}  // namespace

Interface::Interface(std::vector<Record>& records) {
  auto next = records.begin();
  const auto each = [&](Kind kind, size_t least, size_t most, auto read) {
    size_t count = 0;
    for (; next != records.end() && next->kind == kind && count < most; next++->finish()) read(*next), count++;
    expect(count >= least, "a record is missing");
  };
  each(Kind::kTarget, 1, 1, [&](Record& record) {
    description.architecture = record.between(0, 9999);
    axes = record.between(1, kMostAxes);
    takes_points = record.flag();
  });
  each(Kind::kLevel, 1 + takes_points, INT32_MAX, [&](Record& record) {
    Level level{int64_t(levels.size()), record.between(1, kMostRows), record.between(0, INT32_MAX), {}};
    for (int64_t axis = 0; axis < axes; axis++) level.shape[axis] = record.between(0, int64_t{INT32_MAX} + 1);
    levels.push_back(level);
    capacities_.push_back(level.capacity);
  });
  each(Kind::kInput, 1, INT32_MAX, [&](Record& record) { inputs.push_back(tensor(record)); });
  each(Kind::kOutput, 1, INT32_MAX, [&](Record& record) { outputs.push_back(tensor(record)); });
  each(Kind::kMemory, 1, 1, [&](Record& record) { working_bytes = record.between(0, kMostBytes); });
  for (const sg_tensor& input : inputs) expect(input.level == 0, "an input is not at level 0");
  records.erase(records.begin(), next);
  description.input_count = inputs.size(), description.inputs = inputs.data();
  description.output_count = outputs.size(), description.outputs = outputs.data();
  description.level_count = levels.size(), description.capacities = capacities_.data();
}

sg_tensor Interface::tensor(Record& record) {
  sg_tensor made{};
  made.name = names_.emplace_back(record.bytes()).c_str();
  made.dtype = sg_dtype(record.between(SG_INT32, SG_BFLOAT16));
  made.level = record.between(-1, levels.size() - 1);
  made.dimensions = record.between(1, SG_MAX_DIMENSIONS);
  made.bytes = made.dtype <= SG_FLOAT32 ? 4 : 2;
  for (int axis = 0; axis < made.dimensions; axis++)
    made.bytes = product(made.bytes, made.shape[axis] = record.between(1, kMostBytes));
  expect(made.level < 0 || made.shape[0] == levels[made.level].capacity, "a tensor has other rows than its level");
  return made;
}

void Interface::check_rows(const Level& level, int64_t rows) const {
  const bool of_points = takes_points && level.number == 0;
  if (rows == 0) fail(SG_NO_VOXELS, "level ", level.number, " has no ", of_points ? "points" : "voxels");
  if (rows > level.capacity)
    fail(SG_OVER_CAPACITY, "level ", level.number, " has more ", of_points ? "points" : "voxels",
         " than its capacity of ", level.capacity, ": export the model with a larger ",
         of_points ? "max_points" : "max_voxels");
}

void Interface::check_size(const Level& level, const Box& box) const {
  for (int64_t column = 0; column <= axes; column++)
    if (box.high[column] < box.low[column]) return;
  for (int64_t column = 0, cells = 1; column <= axes; column++) {
    const bool narrow = box.low[column] >= INT32_MIN && box.high[column] <= INT32_MAX;
    if (!narrow || __builtin_mul_overflow(cells, box.high[column] - box.low[column] + 1, &cells) || cells > kMostCells)
      fail(SG_BAD_COORDINATES, "at level ", level.number, " the coordinates run from ", listed(box.low, axes + 1),
           " to ", listed(box.high, axes + 1), narrow ? ", which spans more than 2^62 cells" : ", beyond int32");
  }
}

void Interface::check_bounds(const Level& level, const Box& box) const {
  if (box.low[0] < 0)
    fail(SG_BAD_COORDINATES, "column 0 of the coordinates is the sample and cannot be negative, got ", box.low[0]);
  if (level.samples && box.high[0] >= level.samples)
    fail(SG_BAD_COORDINATES, "the coordinates hold sample ", box.high[0], ", outside the batch size ", level.samples);
  for (int64_t axis = 0; axis < axes; axis++) {
    if (level.shape[axis] && (box.low[axis + 1] < 0 || box.high[axis + 1] >= level.shape[axis]))
      fail(SG_BAD_COORDINATES, "the coordinates run from ", listed(box.low + 1, axes), " to ",
           listed(box.high + 1, axes), ", outside the shape ", listed(level.shape, axes));
  }
  check_size(level, box);
}

void Interface::refuse_duplicates() const {
  fail(SG_DUPLICATES, "two rows have the same coordinates: merge them, or export the model with a Voxelizer");
}

void Interface::refuse_points() const {
  fail(SG_BAD_COORDINATES,
       "a point is not finite, or so far from the origin that float32 is too coarse for the voxels");
}

}  // namespace sg::runtime
