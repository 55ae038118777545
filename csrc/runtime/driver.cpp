#include "driver.h"

#include <dlfcn.h>

namespace sg::runtime::cuda {
namespace {

constexpr int kOutOfMemory = 2, kNoDevice = 100;

std::string capability(int architecture) { return text_of(architecture / 10) + "." + text_of(architecture % 10); }

}  // namespace

void* symbol(const char* name) {
  static void* const library = [] {
    void* loaded = dlopen("libcuda.so.1", RTLD_NOW);
    if (!loaded) fail(SG_WRONG_DEVICE, "the file is for an NVIDIA GPU, and there is no driver: ", dlerror());
    return loaded;
  }();
  void* found = dlsym(library, name);
  if (!found) fail(SG_WRONG_DEVICE, "NVIDIA's driver has no ", name, ": the runtime needs that of CUDA 12 or later");
  return found;
}

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

void fail_in(const char* function, int code) {
  const char* text = nullptr;
  Function<int, const char**>("cuGetErrorString").unchecked(code, &text);
  const sg_status status = code == kOutOfMemory ? SG_OUT_OF_MEMORY
                           : code == kNoDevice  ? SG_WRONG_DEVICE
                                                : SG_DRIVER_FAILED;
  fail(status, "CUDA error ", code, " in ", function, ": ", text ? text : "unknown error");
}

Device::Device(int number, int architecture) {
  int count, major, minor;
  driver().init(0);
  driver().device_count(&count);
  if (number < 0 || number >= count) fail(SG_WRONG_DEVICE, "there is no GPU ", number, ": this machine has ", count);
  driver().device(&handle_, number);
  driver().attribute(&major, kMajorAttribute, handle_);
  driver().attribute(&minor, kMinorAttribute, handle_);
  if (const int own = 10 * major + minor; own != architecture)
    fail(SG_WRONG_DEVICE, "the file is for compute capability ", capability(architecture), ", and GPU ", number,
         " has ", capability(own), ": export the model with target=\"sm_", own, "\"");
  driver().retain_context(&context, handle_);
}

Resources::~Resources() {
  // This fails once the driver has shut down, and then they are gone.
  if (driver().push_context.unchecked(device_.context)) return;
  for (auto held = held_.rbegin(); held != held_.rend(); ++held)
    if (held->handle) held->destroy->unchecked(held->handle);
  Handle popped;
  driver().pop_context.unchecked(&popped);
}

}  // namespace sg::runtime::cuda
