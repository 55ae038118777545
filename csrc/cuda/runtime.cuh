// What every library shares: launching on the caller's device and stream.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "api.h"

namespace sg {

template <class Integer>
__host__ __device__ constexpr Integer ceil_div(Integer count, int size) {
  return (count + size - 1) / size;
}

inline const char* message_of(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();
  return cudaGetErrorString(error);
}

static struct {
  SgLaunchRecorder launch;
  void* encode;
} recorder;

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device), before_(device) {
    if (recorder.launch) return;
    cudaGetDevice(&before_);
    // Also when it is current, as a new thread has no context until then.
    error = cudaSetDevice(device);
  }
  ~OnDevice() {
    if (before_ != device_) cudaSetDevice(before_);
  }
  cudaError_t error = cudaSuccess;

 private:
  int device_, before_;
};

struct Launch {
  dim3 grid;
  int threads, shared_bytes;
  void* stream;
  // The kernel may start before the one ahead of it ends, and waits for that one itself.
  bool early = false;
};

template <auto kernel, class... Arguments>
const char* launch(int device, const Launch& how, const Arguments&... arguments) {
  static std::atomic<uint64_t> prepared_devices{0};
  const uint64_t bit = device < 64 ? uint64_t(1) << device : 0;
  if (!(prepared_devices & bit) && !recorder.launch) {
    const auto error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, how.shared_bytes);
    if (error != cudaSuccess) return message_of(error);
    prepared_devices |= bit;
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      how.grid, dim3(how.threads), size_t(how.shared_bytes), static_cast<cudaStream_t>(how.stream), &early, how.early};
  if (!recorder.launch) return message_of(cudaLaunchKernelEx(&config, kernel, arguments...));
  const void* const places[] = {&arguments...};
  const int64_t sizes[] = {sizeof(Arguments)...};
  recorder.launch(&config, reinterpret_cast<const void*>(kernel), places, sizes, sizeof...(Arguments));
  return nullptr;
}

static __global__ void probe() {}

}  // namespace sg

void sg_record(SgLaunchRecorder launch, void* encode) { sg::recorder = {launch, encode}; }

const char* sg_check(int32_t device) {
  const sg::OnDevice on(device);
  cudaFuncAttributes attributes;
  return sg::message_of(on.error ? on.error : cudaFuncGetAttributes(&attributes, sg::probe));
}
