// Passes for libcuda. It keeps the real one's rules, and records what a launch would give the GPU.
#include <cuda.h>
#include <elf.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

struct Parameter { int offset, size; };
struct CUfunc_st { std::vector<Parameter> parameters; intptr_t device; int most_shared = 48 * 1024, prefers_shared = 0; };
struct CUmod_st { std::string names; CUfunc_st function; };
struct Record { int64_t grid[3], block[3], shared, stream, device, prefers_shared, size; char bytes[512]; };

static constexpr int MOST_SHARED = 227 * 1024;
static thread_local intptr_t device = -1;
static thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static thread_local Record record;

// Each parameter's place, from the attributes in the kernel's section .nv.info.<name>.
static void read_parameters(const unsigned char* at, const unsigned char* end, std::vector<Parameter>& found) {
  for (; at < end; at += at[0] == 4 ? 4 + at[2] + 256 * at[3] : 4) {
    if (at[0] != 4 || at[1] != 0x17) continue;
    struct { uint32_t index; uint16_t ordinal, offset; uint32_t flags; } info;
    memcpy(&info, at + 4, sizeof info);
    if (found.size() <= info.ordinal) found.resize(info.ordinal + 1);
    found[info.ordinal] = {info.offset, int(info.flags >> 18)};
  }
}

extern "C" {
int loads, launches, failure, capturing, microseconds;
Record* last_launch() { return &record; }
int mode_of_thread() { return capture_mode; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : nullptr;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuDeviceGet(CUdevice* handle, int ordinal) { *handle = 10 + ordinal; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice handle) {
  *context = CUcontext(intptr_t(handle) << 32);
  return handle >= 10 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuCtxSetCurrent(CUcontext context) { device = context ? (intptr_t(context) >> 32) - 10 : -1; return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* handle) { *handle = 10 + device; return device < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { std::swap(*mode, capture_mode); return CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice handle) {
  *value = MOST_SHARED;
  return handle >= 10 && which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  auto file = static_cast<const unsigned char*>(image);
  if (device < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (memcmp(file, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
  auto header = reinterpret_cast<const Elf64_Ehdr*>(file);
  auto sections = reinterpret_cast<const Elf64_Shdr*>(file + header->e_shoff);
  *module = new CUmod_st;
  (*module)->function.device = device;
  for (auto section = sections; section < sections + header->e_shnum; ++section) {
    std::string name = reinterpret_cast<const char*>(file + sections[header->e_shstrndx].sh_offset + section->sh_name);
    if (name.rfind(".nv.info.", 0)) continue;
    (*module)->names = name.substr(9);
    read_parameters(file + section->sh_offset, file + section->sh_offset + section->sh_size, (*module)->function.parameters);
  }
  ++loads;
  return CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = &module->function;
  return module->names == name ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  return which == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > MOST_SHARED) return CUDA_ERROR_INVALID_VALUE;
  function->most_shared = value;
  return CUDA_SUCCESS;
}
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache choice) {
  function->prefers_shared = choice == CU_FUNC_CACHE_PREFER_SHARED;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  if (failure) return CUresult(failure);
  if (device < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (device != function->device) return CUDA_ERROR_INVALID_HANDLE;
  if (extra || config->numAttrs || !config->gridDimX || int(config->sharedMemBytes) > function->most_shared)
    return CUDA_ERROR_INVALID_VALUE;
  if (microseconds) usleep(microseconds);
  record = {{config->gridDimX, config->gridDimY, config->gridDimZ}, {config->blockDimX, config->blockDimY, config->blockDimZ},
            config->sharedMemBytes, intptr_t(config->hStream), device, function->prefers_shared, 0, {}};
  for (auto [offset, size] : function->parameters) {
    memcpy(record.bytes + offset, *parameters++, size);
    record.size = offset + size;
  }
  ++launches;
  return CUDA_SUCCESS;
}
}
