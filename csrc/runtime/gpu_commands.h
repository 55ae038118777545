// Turns a GPU's records into commands to the driver. Their arguments are checked, but kernels are code, and trusted.
#pragma once

#include <functional>

#include "driver.h"
#include "file.h"

namespace sg::runtime {

// A context's memory on the device, the plan's constants there, and a context's pinned memory on the host.
enum Space { kWorking, kConstants, kPinned, kSpaces };

struct Place {
  int64_t space, offset;
};

// What a context gives its commands.
struct Bindings {
  cuda::Address at(const Place& place) const { return bases[place.space] + place.offset; }

  cuda::Address bases[kSpaces];
  const cuda::Handle* kernels;
  std::vector<cuda::Handle> streams, events;
  // The host waits for it, and then reads the row counts.
  cuda::Handle counted;
};

struct Command {
  // -1 for one that runs once, before all others.
  int64_t stream;
  std::function<void(const Bindings&, cuda::Handle stream)> issue;
};

struct Kernel {
  std::string_view code;
  std::string name;
  // The most that a launch asks for.
  int64_t shared_bytes;
};

class CommandReader {
 public:
  Command read(Record& record);
  // With so many bytes after it.
  Place place(Record& record, int64_t bytes) const;

  int64_t sizes[kSpaces] = {}, streams = 0, events = 0;
  std::vector<Kernel> kernels;

 private:
  // What cuTensorMapEncodeTiled takes.
  struct TensorMap {
    int64_t parameter;
    Place tensor;
    int type, interleave, swizzle, promotion, fill;
    uint32_t rank, box[cuda::kMostRank], steps[cuda::kMostRank];
    uint64_t sizes[cuda::kMostRank], strides[cuda::kMostRank];
  };

  decltype(Command::issue) launch(Record& record);
  TensorMap tensor_map(Record& record, int64_t parameter_bytes) const;
};

}  // namespace sg::runtime
