// The C interface: it checks arguments, and no exception crosses it.

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <exception>

#include "plan.h"

using namespace sg::runtime;

namespace {

struct Loaded {
  Loaded(File file, int device)
      : interface(file.records),
        program(interface.description.architecture ? gpu_program(interface, std::move(file), device)
                                                   : cpu_program(interface, std::move(file))) {}

  const Interface interface;
  const std::unique_ptr<Program> program;
};

thread_local char last_error[1024];

sg_status noted(sg_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

template <class Body>
sg_status guarded(Body body) {
  try {
    body();
    return SG_OK;
  } catch (const Error& error) {
    return noted(error.status, error.message.c_str());
  } catch (const std::bad_alloc&) {
    return noted(SG_OUT_OF_MEMORY, "memory ran out");
  } catch (const std::exception& error) {  // A thread could not start, or a container could not be so large.
    return noted(SG_OUT_OF_MEMORY, error.what());
  }
}

void require(const void* pointer, const char* name) {
  if (!pointer) fail(SG_BAD_ARGUMENT, "`", name, "` is NULL");
}

void require_aligned(const void* pointer, const sg_tensor& tensor) {
  if (reinterpret_cast<uintptr_t>(pointer) % (tensor.dtype <= SG_FLOAT32 ? 4 : 2))
    fail(SG_BAD_ARGUMENT, "`", tensor.name, "` is not aligned to its elements");
}

class Exclusive {
 public:
  explicit Exclusive(std::atomic<bool>& busy) : busy_(busy) {
    if (busy.exchange(true)) fail(SG_BAD_ARGUMENT, "another thread is using this context: give each its own");
  }
  ~Exclusive() { busy_ = false; }

 private:
  std::atomic<bool>& busy_;
};

}  // namespace

struct sg_plan {
  std::shared_ptr<const Loaded> loaded;
};

struct sg_context {
  std::shared_ptr<const Loaded> loaded;
  std::unique_ptr<Context> context;
  std::vector<int64_t> rows;
  bool succeeded = false;
  std::atomic<bool> busy = false;
};

const char* sg_last_error(void) { return last_error; }

sg_status sg_plan_load(const char* path, int32_t device, sg_plan** plan) {
  return guarded([&] {
    require(plan, "plan");
    *plan = nullptr;
    require(path, "path");
    *plan = new sg_plan{std::make_shared<Loaded>(File::read(path), device)};
  });
}

sg_status sg_plan_from_memory(const void* bytes, size_t size, int32_t device, sg_plan** plan) {
  return guarded([&] {
    require(plan, "plan");
    *plan = nullptr;
    require(bytes, "bytes");
    *plan = new sg_plan{std::make_shared<Loaded>(File::copy(bytes, size), device)};
  });
}

const sg_description* sg_plan_describe(const sg_plan* plan) {
  return plan ? &plan->loaded->interface.description : nullptr;
}

void sg_plan_free(sg_plan* plan) { delete plan; }

sg_status sg_context_create(const sg_plan* plan, int32_t threads, sg_context** context) {
  constexpr int kMostThreads = 1024;
  return guarded([&] {
    require(context, "context");
    *context = nullptr;
    require(plan, "plan");
    if (threads < 0 || threads > kMostThreads)
      fail(SG_BAD_ARGUMENT, "`threads` must lie between 0 and ", kMostThreads, ", got ", threads);
    const Loaded& loaded = *plan->loaded;
    *context = new sg_context{plan->loaded, loaded.program->context(threads),
                              std::vector<int64_t>(loaded.interface.levels.size())};
  });
}

sg_status sg_context_run(sg_context* context, int64_t rows, const void* const* inputs, void* const* outputs,
                         void* stream) {
  return guarded([&] {
    require(context, "context");
    const Exclusive exclusive(context->busy);
    const Interface& interface = context->loaded->interface;
    context->succeeded = false;
    if (rows < 0) fail(SG_BAD_ARGUMENT, "`rows` cannot be negative, got ", rows);
    interface.check_rows(interface.levels[0], rows);
    require(inputs, "inputs");
    require(outputs, "outputs");
    for (size_t at = 0; at < interface.inputs.size(); at++) {
      require(inputs[at], interface.inputs[at].name);
      require_aligned(inputs[at], interface.inputs[at]);
    }
    for (size_t at = 0; at < interface.outputs.size(); at++) require_aligned(outputs[at], interface.outputs[at]);
    std::fill(context->rows.begin(), context->rows.end(), 0);
    context->rows[0] = rows;
    context->context->run({inputs, outputs, stream, context->rows});
    context->succeeded = true;
  });
}

sg_status sg_context_wait(sg_context* context) {
  return guarded([&] {
    require(context, "context");
    const Exclusive exclusive(context->busy);
    context->context->wait();
  });
}

int64_t sg_context_rows(const sg_context* context, int32_t level) {
  return context && context->succeeded && size_t(level) < context->rows.size() ? context->rows[level] : -1;
}

void sg_context_free(sg_context* context) { delete context; }
