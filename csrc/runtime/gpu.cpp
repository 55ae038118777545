// On a GPU the file's commands become one CUDA graph for each context, over buffers of the levels' whole capacity.

#include <algorithm>
#include <cstring>

#include "gpu_commands.h"
#include "plan.h"

namespace sg::runtime {
namespace {

using cuda::Address;
using cuda::driver;
using cuda::Handle;

// Where the graph leaves what it found of a level, as words of the pinned memory.
struct Counts {
  enum Origin { kPoints, kGiven, kReached } origin;
  // The word at `repeats` is 1 if rows share a site, and more if sites found no room.
  int64_t level, rows, repeats, low, high;
};

class GpuProgram : public Program {
 public:
  GpuProgram(const Interface& interface, File file, int number) : interface(interface) {
    CommandReader reader;
    const std::string_view held = read(file.records, reader);
    device = std::make_unique<cuda::Device>(number, interface.description.architecture);
    resources_ = std::make_unique<cuda::Resources>(*device);
    const cuda::Current current(*device);
    for (const Kernel& kernel : reader.kernels) kernels.push_back(loaded(kernel));
    constants = Address(resources_->make(driver().free, driver().allocate, held.size() + 1));
    const Handle stream = resources_->make(driver().destroy_stream, driver().create_stream, cuda::kNonBlocking, 0);
    driver().copy(constants, Address(held.data()), held.size(), stream);
    driver().await_stream(stream);
  }

  std::unique_ptr<Context> context(int) const override;

  const Interface& interface;
  std::unique_ptr<cuda::Device> device;
  std::vector<Handle> kernels;
  Address constants;
  std::string pinned;
  std::vector<int> priorities;
  std::vector<Place> inputs, outputs;
  // The words of the pinned memory that get the inputs' rows.
  std::vector<int64_t> given_rows;
  std::vector<Counts> counts;
  std::vector<Command> commands;
  int64_t events;

 private:
  // Returns the constants.
  std::string_view read(std::vector<Record>& records, CommandReader& reader) {
    expect(records.size() > 1 && records[0].kind == Kind::kBuffers && records[1].kind == Kind::kPlaces,
           "a record is missing");
    const std::string_view held = records[0].bytes();
    pinned = records[0].bytes();
    reader.sizes[kWorking] = interface.working_bytes, reader.sizes[kConstants] = held.size();
    reader.sizes[kPinned] = pinned.size();
    const auto word = [&](Record& record, int64_t count) {
      return record.between(0, int64_t(pinned.size()) / 8 - count);
    };
    for (const sg_tensor& input : interface.inputs) inputs.push_back(reader.place(records[1], input.bytes));
    for (const sg_tensor& output : interface.outputs) outputs.push_back(reader.place(records[1], output.bytes));
    for (int64_t left = records[1].count(); left > 0; left--) given_rows.push_back(word(records[1], 1));
    records[0].finish(), records[1].finish();
    int counted = 0;
    for (auto record = records.begin() + 2; record != records.end(); record++->finish()) {
      if (record->kind == Kind::kKernel) {
        reader.kernels.push_back({record->bytes(), std::string(record->bytes()), 0});
      } else if (record->kind == Kind::kStream) {
        priorities.push_back(record->between(-16, 0)), reader.streams++;
      } else if (record->kind == Kind::kCounts) {
        counts.push_back({Counts::Origin(record->between(Counts::kPoints, Counts::kReached)),
                          record->below(interface.levels.size()), word(*record, 1), word(*record, 1),
                          word(*record, interface.axes + 1), word(*record, interface.axes + 1)});
      } else {
        commands.push_back(reader.read(*record));
        counted += record->kind == Kind::kCounted;
      }
    }
    expect(counted == 1, "its rows are not counted once");
    events = reader.events;
    return held;
  }

  Handle loaded(const Kernel& kernel) {
    constexpr int64_t kSharedByDefault = 48 * 1024;
    Handle found;
    const Handle module = resources_->make(driver().unload_module, driver().load_module, kernel.code.data());
    driver().find_kernel(&found, module, kernel.name.c_str());
    if (kernel.shared_bytes > kSharedByDefault) driver().set_cache(found, cuda::kPreferShared);
    if (kernel.shared_bytes) driver().set_kernel_attribute(found, cuda::kMostDynamicShared, kernel.shared_bytes);
    return found;
  }

  std::unique_ptr<cuda::Resources> resources_;
};

class GpuContext : public Context {
 public:
  explicit GpuContext(const GpuProgram& program) : program_(program), resources_(*program.device) {
    const cuda::Current current(*program.device);
    const int64_t words = program.interface.working_bytes / 4 + 1;
    bound_.bases[kWorking] = Address(resources_.make(driver().free, driver().allocate, 4 * words));
    bound_.bases[kConstants] = program.constants;
    pinned_ = static_cast<int64_t*>(
        resources_.make(driver().free_pinned, driver().allocate_pinned, program.pinned.size() + 1));
    bound_.bases[kPinned] = Address(std::memcpy(pinned_, program.pinned.data(), program.pinned.size()));
    bound_.kernels = program.kernels.data();
    for (const int priority : program.priorities)
      bound_.streams.push_back(
          resources_.make(driver().destroy_stream, driver().create_stream, cuda::kNonBlocking, priority));
    const auto event = [&] { return resources_.make(driver().destroy_event, driver().create_event, cuda::kNoTiming); };
    std::generate_n(std::back_inserter(bound_.events), program.events, event);
    bound_.counted = event(), finished_ = event();

    const Handle stream = bound_.streams[0];
    driver().fill(bound_.bases[kWorking], 0, words, stream);
    for (const Command& command : program.commands)
      if (command.stream < 0) command.issue(bound_, stream);
    const Handle graph = resources_.make(driver().destroy_graph, [&](Handle* made) { capture(made); });
    graph_ = resources_.make(driver().destroy_instance, driver().instantiate, graph, cuda::kUseNodePriority);
    driver().upload_graph(graph_, stream);
    driver().await_stream(stream);
  }

  ~GpuContext() override {
    try {
      GpuContext::wait();
    } catch (...) {  // After a failure of the driver, nothing runs any more.
    }
  }

  void run(const Call& call) override {
    const cuda::Current current(*program_.device);
    int capturing;
    driver().is_capturing(call.stream, &capturing);
    if (capturing) fail(SG_BAD_ARGUMENT, "a run waits for its row counts, so its stream cannot be captured");
    // The run before may be on another stream.
    driver().wait_for_event(call.stream, finished_, 0);
    const Finish finish{finished_, call.stream};
    const Interface& interface = program_.interface;
    for (const int64_t word : program_.given_rows) pinned_[word] = call.rows[0];
    for (size_t at = 0; at < interface.inputs.size(); at++) {
      driver().copy(bound_.at(program_.inputs[at]), Address(call.inputs[at]), bytes_of(interface.inputs[at], call.rows),
                    call.stream);
    }
    driver().launch_graph(graph_, call.stream);
    driver().await_event(bound_.counted);
    for (const Counts& counts : program_.counts) call.rows[counts.level] = checked_rows(counts);
    for (size_t at = 0; at < interface.outputs.size(); at++) {
      if (!call.outputs[at]) continue;
      driver().copy(Address(call.outputs[at]), bound_.at(program_.outputs[at]),
                    bytes_of(interface.outputs[at], call.rows), call.stream);
    }
  }

  void wait() override {
    const cuda::Current current(*program_.device);
    driver().await_event(finished_);
  }

 private:
  // Also after a fault in the cloud, as the layers still run.
  struct Finish {
    ~Finish() { driver().record_event.unchecked(event, stream, 0); }
    Handle event, stream;
  };

  void capture(Handle* graph) const {
    driver().begin_capture(bound_.streams[0], cuda::kCaptureRelaxed);
    try {
      for (const Command& command : program_.commands)
        if (command.stream >= 0) command.issue(bound_, bound_.streams[command.stream]);
    } catch (...) {
      if (!driver().end_capture.unchecked(bound_.streams[0], graph)) driver().destroy_graph.unchecked(*graph);
      throw;
    }
    driver().end_capture(bound_.streams[0], graph);
  }

  int64_t checked_rows(const Counts& counts) const {
    const Interface& interface = program_.interface;
    const Level& level = interface.levels[counts.level];
    Box box{};
    std::copy_n(pinned_ + counts.low, interface.axes + 1, box.low);
    std::copy_n(pinned_ + counts.high, interface.axes + 1, box.high);
    // A point that has no voxel is given the sample -1.
    if (counts.origin == Counts::kPoints && box.low[0] < 0) interface.refuse_points();
    counts.origin == Counts::kGiven ? interface.check_bounds(level, box) : interface.check_size(level, box);
    const int64_t repeats = pinned_[counts.repeats], rows = pinned_[counts.rows];
    interface.check_rows(level, repeats > 1 || rows < 0 ? INT64_MAX : rows);
    if (counts.origin == Counts::kGiven && repeats) interface.refuse_duplicates();
    return rows;
  }

  const GpuProgram& program_;
  cuda::Resources resources_;
  Bindings bound_;
  int64_t* pinned_;
  Handle graph_, finished_;
};

std::unique_ptr<Context> GpuProgram::context(int) const { return std::make_unique<GpuContext>(*this); }

}  // namespace

std::unique_ptr<Program> gpu_program(const Interface& interface, File file, int device) {
  return std::make_unique<GpuProgram>(interface, std::move(file), device);
}

}  // namespace sg::runtime
