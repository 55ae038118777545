#include "cpu_grids.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sg::runtime {
namespace {

constexpr sg_window kItself{{1, 1, 1, 1}, {1, 1, 1, 1}, {}, {1, 1, 1, 1}, 1};

int64_t floor_div(int64_t number, int64_t divisor) { return number / divisor - (number % divisor < 0); }

}  // namespace

void Grid::measure(int64_t axes) {
  axes_ = axes;
  for (int64_t column = 0; column <= axes; column++) {
    int64_t low = INT64_MAX, high = INT64_MIN;
    for (size_t at = column; at < values.size(); at += axes + 1)
      low = std::min(low, values[at]), high = std::max(high, values[at]);
    box_.low[column] = low, box_.high[column] = high;
  }
}

sg_box Grid::extents() const {
  sg_box made{};
  for (int64_t column = 0; column <= axes_; column++)
    made.low[column] = box_.low[column], made.extent[column] = box_.high[column] - box_.low[column] + 1;
  return made;
}

int64_t Grid::index(const Interface& interface, const Level& level) {
  measure(interface.axes);
  interface.check_bounds(level, box_);
  const sg_coords own = coords();
  const sg_box box = extents();
  sg_sites* made;
  check_memory(sg_sites_index(&own, &box, &made));
  sites.reset(made);
  return sg_sites_count(made);
}

int64_t Grid::take(const Interface& interface, const Level& level, const int32_t* given, int64_t rows,
                   const Columns& from) {
  const int64_t columns = interface.axes + 1;
  values.resize(rows * columns);
  for (int64_t at = 0; at < rows * columns; at += columns)
    for (int64_t column = 0; column < columns; column++) values[at + column] = given[at + from[column]];
  if (index(interface, level) < rows) interface.refuse_duplicates();
  return rows;
}

int64_t Grid::reach(const Interface& interface, const Level& level, const Grid& source, const sg_window& window) {
  axes_ = source.axes_, box_ = source.box_;
  for (int64_t axis = 0; axis < axes_; axis++) {
    const int64_t stride = window.stride[axis], padding = window.padding[axis];
    const int64_t span = (window.size[axis] - 1) * window.dilation[axis];
    int64_t &low = box_.low[axis + 1], &high = box_.high[axis + 1];
    low = window.toward_fine ? low * stride - padding : -floor_div(span - padding - low, stride);
    high = window.toward_fine ? high * stride - padding + span : floor_div(high + padding, stride);
    if (level.shape[axis]) low = std::max<int64_t>(low, 0), high = std::min(high, level.shape[axis] - 1);
    if (high < low) interface.check_rows(level, 0);
  }
  interface.check_size(level, box_);
  const sg_coords finer = source.coords();
  const sg_box box = extents();
  sg_sites* made;
  check_memory(sg_sites_reach(&finer, &window, &box, &made));
  sites.reset(made);
  const int64_t rows = sg_sites_count(made);
  interface.check_rows(level, rows);
  values.resize(rows * (axes_ + 1));
  check_memory(sg_sites_coords(made, values.data()));
  return rows;
}

int64_t Grid::voxelize(const Interface& interface, const Voxelizer& voxelizer, const float* points,
                       std::vector<int32_t>& point_rows) {
  const Level& level = interface.levels[1];
  Grid cells;
  std::vector<int32_t> kept;
  for (size_t point = 0; point < point_rows.size(); point++) {
    int64_t cell[kMostAxes + 1] = {};
    bool inside = true;
    for (int64_t number = 0; number < interface.axes; number++) {
      const Voxelizer::Axis& axis = voxelizer.axes[number];
      const float position = points[point * voxelizer.columns + axis.column];
      const float place = std::floor((position - axis.origin) / axis.size);
      inside &= voxelizer.crops ? place >= 0 && place < axis.bound : std::abs(position) < axis.bound;
      inside &= std::abs(place) < 0x1p31f;
      cell[number + 1] = inside ? int64_t(place) : 0;
    }
    if (!inside && !voxelizer.crops) interface.refuse_points();
    if (inside) kept.push_back(point), cells.values.insert(cells.values.end(), cell, cell + interface.axes + 1);
  }
  if (kept.empty()) interface.check_rows(level, 0);
  cells.index(interface, level);
  const int64_t rows = reach(interface, level, cells, kItself);
  Map map;
  map.search({nullptr, nullptr, 1}, *this, cells, kItself, false);
  std::fill(point_rows.begin(), point_rows.end(), -1);
  for (size_t pair = 0; pair < kept.size(); pair++) point_rows[kept[map.pairs.targets[pair]]] = map.pairs.sources[pair];
  return rows;
}

void average(const Voxelizer& voxelizer, const float* points, const std::vector<int32_t>& point_rows, int64_t rows,
             float* features) {
  const int64_t channels = voxelizer.channels;
  std::vector<double> sums(rows * channels);
  std::vector<int32_t> counts(rows);
  for (const int64_t row : point_rows) {
    points += voxelizer.columns;
    if (row < 0 || (voxelizer.most_per_voxel && counts[row] == voxelizer.most_per_voxel)) continue;
    counts[row]++;
    for (int64_t channel = 0; channel < channels; channel++)
      sums[row * channels + channel] += points[channel - channels];
  }
  for (int64_t at = 0; at < rows * channels; at++) features[at] = sums[at] / counts[at / channels];
}

void Map::search(const sg_pool& pool, const Grid& sources, const Grid& targets, const sg_window& window,
                 bool symmetric) {
  const sg_coords queries = targets.coords();
  sg_found* made;
  found_.reset();
  check_memory(
      sg_sites_search(&pool, sources.sites.get(), targets.sites.get(), &queries, &window, symmetric, &pairs, &made));
  found_.reset(made);
}

void Map::make_identity(int64_t rows) {
  if (pairs.rows == rows) return;
  const int64_t blocks = (rows + SG_BLOCK_ROWS - 1) / SG_BLOCK_ROWS;
  pairs = {};
  rows_.resize(rows), starts_.resize(blocks + 1);
  std::iota(rows_.begin(), rows_.end(), 0);
  for (int64_t block = 0; block <= blocks; block++) starts_[block] = std::min(block * SG_BLOCK_ROWS, rows);
  pairs = {rows_.data(), rows_.data(), starts_.data(), 1, blocks, rows};
}

}  // namespace sg::runtime
