#include "gpu_commands.h"

#include <algorithm>
#include <cstring>

namespace sg::runtime {

using cuda::driver;
using cuda::Handle;

constexpr int64_t kMostParameterBytes = 4096;

Place CommandReader::place(Record& record, int64_t bytes) const {
  const int64_t space = record.below(kSpaces);
  return {space, record.between(0, sizes[space] - bytes)};
}

Command CommandReader::read(Record& record) {
  const bool orders = record.kind == Kind::kSignal || record.kind == Kind::kWait || record.kind == Kind::kCounted;
  const int64_t number = record.between(orders ? 0 : -1, streams - 1);
  switch (record.kind) {
    case Kind::kLaunch:
      return {number, launch(record)};
    case Kind::kFill: {
      const int64_t words = record.between(1, kMostBytes), pattern = record.between(0, UINT32_MAX);
      return {number, [=, to = place(record, 4 * words)](const Bindings& bound, Handle stream) {
                driver().fill(bound.at(to), pattern, words, stream);
              }};
    }
    case Kind::kCopy: {
      const int64_t bytes = record.between(1, kMostBytes);
      const Place from = place(record, bytes), to = place(record, bytes);
      return {number, [=](const Bindings& bound, Handle stream) {
                driver().copy(bound.at(to), bound.at(from), bytes, stream);
              }};
    }
    case Kind::kSignal:
      return {number, [event = events++](const Bindings& bound, Handle stream) {
                driver().record_event(bound.events[event], stream, 0);
              }};
    case Kind::kWait:
      return {number, [event = record.below(events)](const Bindings& bound, Handle stream) {
                driver().wait_for_event(stream, bound.events[event], 0);
              }};
    case Kind::kCounted:
      return {number, [](const Bindings& bound, Handle stream) {
                driver().record_event(bound.counted, stream, cuda::kRecordExternal);
              }};
    default:
      fail(SG_DAMAGED_FILE, "the file is malformed: a GPU has no command of kind ", int64_t(record.kind));
  }
}

decltype(Command::issue) CommandReader::launch(Record& record) {
  const int64_t kernel = record.below(kernels.size());
  cuda::LaunchConfig config{};
  for (unsigned& size : config.grid) size = record.between(1, INT32_MAX);
  for (unsigned& size : config.block) size = record.between(1, 1024);
  config.shared_bytes = record.between(0, 1 << 20);
  kernels[kernel].shared_bytes = std::max<int64_t>(kernels[kernel].shared_bytes, config.shared_bytes);
  std::vector<cuda::LaunchAttribute> attributes(record.count());
  for (auto& attribute : attributes) attribute = {record.between(1, INT32_MAX), {record.word(), record.word()}};

  const std::string parameters(record.bytes());
  const int64_t size = parameters.size();
  expect(size <= kMostParameterBytes, "a kernel has too many parameters");
  std::vector<int64_t> starts(record.between(0, size));
  for (int64_t& start : starts) start = record.below(size);
  std::vector<std::pair<int64_t, Place>> addresses(record.count());
  for (auto& address : addresses) address = {record.between(0, size - 8), place(record, 0)};
  std::vector<TensorMap> maps(record.count());
  for (TensorMap& map : maps) map = tensor_map(record, size);

  return [=](const Bindings& bound, Handle stream) {
    alignas(cuda::kTensorMapBytes) char bytes[2 * kMostParameterBytes] = {}, encoded[cuda::kTensorMapBytes];
    parameters.copy(bytes, size);
    for (const auto& [at, place] : addresses) {
      const cuda::Address address = bound.at(place);
      std::memcpy(bytes + at, &address, sizeof address);
    }
    for (const TensorMap& map : maps) {
      driver().encode_tensor_map(encoded, map.type, map.rank, bound.at(map.tensor), map.sizes, map.strides + 1, map.box,
                                 map.steps, map.interleave, map.swizzle, map.promotion, map.fill);
      std::memcpy(bytes + map.parameter, encoded, sizeof encoded);
    }
    // The driver takes as many as the kernel has, and those that the file does not list are zero.
    std::vector<void*> pointers(kMostParameterBytes, bytes + kMostParameterBytes);
    std::transform(starts.begin(), starts.end(), pointers.begin(), [&](int64_t start) { return bytes + start; });
    cuda::LaunchConfig how = config;
    how.stream = stream, how.attributes = attributes.data(), how.attribute_count = attributes.size();
    driver().launch(&how, bound.kernels[kernel], pointers.data(), nullptr);
  };
}

CommandReader::TensorMap CommandReader::tensor_map(Record& record, int64_t parameter_bytes) const {
  TensorMap map{};
  map.parameter = record.between(0, parameter_bytes - cuda::kTensorMapBytes);
  map.tensor = place(record, 0);
  for (int* setting : {&map.type, &map.interleave, &map.swizzle, &map.promotion, &map.fill})
    *setting = record.below(256);
  map.rank = record.between(1, cuda::kMostRank);
  for (uint32_t axis = 0; axis < map.rank; axis++) {
    map.sizes[axis] = record.between(1, kMostBytes), map.strides[axis] = record.between(0, kMostBytes);
    map.box[axis] = record.between(1, 256), map.steps[axis] = record.between(1, 256);
  }
  return map;
}

}  // namespace sg::runtime
