// The little that is used of NVIDIA's driver. It is loaded when a file needs it, so a build needs no toolkit.
#pragma once

#include <vector>

#include "errors.h"

namespace sg::runtime::cuda {

using Handle = void*;
using Address = uint64_t;

// From cuda.h.
constexpr int kMajorAttribute = 75, kMinorAttribute = 76, kMostDynamicShared = 8, kPreferShared = 1;
constexpr int kNonBlocking = 1, kNoTiming = 2, kCaptureRelaxed = 2, kRecordExternal = 1, kUseNodePriority = 8;
constexpr int kTensorMapBytes = 128, kMostRank = 5;

struct LaunchAttribute {
  int64_t id, value[8];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

// Calling it throws if the driver fails.
template <class... Parameters>
class Function {
 public:
  Function(const char* name);
  void operator()(Parameters... arguments) const;
  // Returns the driver's code instead.
  int unchecked(Parameters... arguments) const { return function_(arguments...); }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

struct Driver {
  Function<unsigned> init{"cuInit"};
  Function<int*> device_count{"cuDeviceGetCount"};
  Function<int*, int> device{"cuDeviceGet"};
  Function<int*, int, int> attribute{"cuDeviceGetAttribute"};
  Function<Handle*, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<int> release_context{"cuDevicePrimaryCtxRelease_v2"};
  Function<Handle> push_context{"cuCtxPushCurrent_v2"};
  Function<Handle*> pop_context{"cuCtxPopCurrent_v2"};

  Function<Handle*, const void*> load_module{"cuModuleLoadData"};
  Function<Handle> unload_module{"cuModuleUnload"};
  Function<Handle*, Handle, const char*> find_kernel{"cuModuleGetFunction"};
  Function<Handle, int, int> set_kernel_attribute{"cuFuncSetAttribute"};
  Function<Handle, int> set_cache{"cuFuncSetCacheConfig"};
  Function<const LaunchConfig*, Handle, void**, void**> launch{"cuLaunchKernelEx"};
  Function<void*, int, uint32_t, Address, const uint64_t*, const uint64_t*, const uint32_t*, const uint32_t*, int, int,
           int, int>
      encode_tensor_map{"cuTensorMapEncodeTiled"};

  Function<Handle*, size_t> allocate{"cuMemAlloc_v2"}, allocate_pinned{"cuMemAllocHost_v2"};
  Function<Handle> free{"cuMemFree_v2"}, free_pinned{"cuMemFreeHost"};
  Function<Address, Address, size_t, Handle> copy{"cuMemcpyAsync"};
  Function<Address, unsigned, size_t, Handle> fill{"cuMemsetD32Async"};

  Function<Handle*, unsigned, int> create_stream{"cuStreamCreateWithPriority"};
  Function<Handle> destroy_stream{"cuStreamDestroy_v2"}, await_stream{"cuStreamSynchronize"};
  Function<Handle, Handle, unsigned> wait_for_event{"cuStreamWaitEvent"};
  Function<Handle*, unsigned> create_event{"cuEventCreate"};
  Function<Handle> destroy_event{"cuEventDestroy_v2"}, await_event{"cuEventSynchronize"};
  Function<Handle, Handle, unsigned> record_event{"cuEventRecordWithFlags"};

  Function<Handle, int> begin_capture{"cuStreamBeginCapture_v2"};
  Function<Handle, Handle*> end_capture{"cuStreamEndCapture"};
  Function<Handle, int*> is_capturing{"cuStreamIsCapturing"};
  Function<Handle*, Handle, unsigned long long> instantiate{"cuGraphInstantiateWithFlags"};
  Function<Handle, Handle> upload_graph{"cuGraphUpload"}, launch_graph{"cuGraphLaunch"};
  Function<Handle> destroy_graph{"cuGraphDestroy"}, destroy_instance{"cuGraphExecDestroy"};
};

const Driver& driver();
void* symbol(const char* name);
[[noreturn]] void fail_in(const char* function, int code);

template <class... Parameters>
Function<Parameters...>::Function(const char* name)
    : name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(symbol(name))) {}

template <class... Parameters>
void Function<Parameters...>::operator()(Parameters... arguments) const {
  if (const int code = function_(arguments...)) fail_in(name_, code);
}

// A GPU's primary context, which the CUDA runtime and other engines use too.
class Device {
 public:
  Device(int number, int architecture);
  Device(const Device&) = delete;
  ~Device() { driver().release_context.unchecked(handle_); }

  Handle context = nullptr;

 private:
  int handle_ = 0;
};

// Leaves the caller's thread with the context that it had.
class Current {
 public:
  explicit Current(const Device& device) { driver().push_context(device.context); }
  Current(const Current&) = delete;
  ~Current() {
    Handle popped;
    driver().pop_context.unchecked(&popped);
  }
};

// The driver's objects, which go with their owner, the latest first.
class Resources {
 public:
  explicit Resources(const Device& device) : device_(device) {}
  Resources(const Resources&) = delete;
  ~Resources();

  template <class Maker, class... Arguments>
  Handle make(const Function<Handle>& destroy, const Maker& create, Arguments... arguments) {
    Held& held = held_.emplace_back(Held{&destroy, nullptr});
    Handle made = nullptr;
    create(&made, arguments...);
    return held.handle = made;
  }

 private:
  struct Held {
    const Function<Handle>* destroy;
    Handle handle;
  };
  const Device& device_;
  std::vector<Held> held_;
};

}  // namespace sg::runtime::cuda
