// Passes for libcuda, with the real one's rules for contexts, captures and launches. Its memory is the host's.
//
// A graph runs in a random order among those that its edges allow, so a missing edge changes results. Kernels go to
// `run_kernel`. They are cubins, or else texts that start with the number of their parameters.
#include <cuda.h>
#include <elf.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <vector>

using Nodes = std::set<int>;
struct Node {
  Nodes after;
  std::function<void()> run;
};
struct CUgraph_st {
  std::vector<Node> nodes;
  CUstream origin;
  std::set<CUstream> streams;
};
struct CUgraphExec_st {
  std::vector<Node> nodes;
  std::mt19937 random;
};
struct CUstream_st {
  CUgraph graph = nullptr;
  Nodes last;
};
struct CUevent_st {
  CUgraph graph = nullptr;
  Nodes last;
};
struct CUfunc_st {
  std::string text;
  std::vector<int> sizes;
  int most_shared = 48 * 1024;
};
struct CUmod_st {
  std::map<std::string, CUfunc_st> functions;
};

extern "C" {
int architecture = 87;
// The call at which `countdown` reaches 0 fails.
std::atomic<int> countdown, objects, allocations, early_launches, tensor_maps;
void (*run_kernel)(const char* text, int programs, const char* parameters, int size);
}

static thread_local int contexts;
static CUstream_st default_stream;

#define ENTER(holds)                                            \
  if (countdown > 0 && !--countdown) return CUDA_ERROR_UNKNOWN; \
  if (!(holds)) return CUDA_ERROR_INVALID_VALUE
#define IN_CONTEXT(holds)                           \
  if (!contexts) return CUDA_ERROR_INVALID_CONTEXT; \
  ENTER(holds)

template <class T>
static CUresult made(T** handle, T* object) {
  *handle = object, objects++, allocations++;
  return CUDA_SUCCESS;
}
template <class T>
static CUresult freed(T* object) {
  if (!contexts) return CUDA_ERROR_INVALID_CONTEXT;
  delete object, objects--;
  return CUDA_SUCCESS;
}
static CUstream_st& of(CUstream stream) { return stream ? *stream : default_stream; }

static CUresult enqueue(CUstream stream, std::function<void()> run) {
  if (!of(stream).graph) return run(), CUDA_SUCCESS;
  stream->graph->nodes.push_back({stream->last, run});
  stream->last = {int(stream->graph->nodes.size()) - 1};
  return CUDA_SUCCESS;
}

// From each kernel's section .nv.info.<name>.
static void read_kernels(const unsigned char* file, CUmod_st& module) {
  auto header = reinterpret_cast<const Elf64_Ehdr*>(file);
  auto sections = reinterpret_cast<const Elf64_Shdr*>(file + header->e_shoff);
  for (auto section = sections; section < sections + header->e_shnum; ++section) {
    std::string name = reinterpret_cast<const char*>(file + sections[header->e_shstrndx].sh_offset + section->sh_name);
    if (name.rfind(".nv.info.", 0)) continue;
    auto& sizes = (module.functions[name.substr(9)] = {name.substr(9)}).sizes;
    for (auto at = file + section->sh_offset; at < file + section->sh_offset + section->sh_size;
         at += at[0] == 4 ? 4 + at[2] + 256 * at[3] : 4) {
      if (at[0] != 4 || at[1] != 0x17) continue;
      struct {
        uint32_t index;
        uint16_t ordinal, offset;
        uint32_t flags;
      } info;
      memcpy(&info, at + 4, sizeof info);
      sizes.resize(std::max<size_t>(sizes.size(), info.ordinal + 1));
      sizes[info.ordinal] = info.flags >> 18;
    }
  }
}

extern "C" {
CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "as the stand-in says";
  return CUDA_SUCCESS;
}
CUresult cuInit(unsigned flags) {
  ENTER(!flags);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* count) {
  ENTER(true);
  *count = 1;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int number) {
  ENTER(number == 0);
  *device = 10;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  ENTER(device == 10 && (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ||
                         which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? architecture / 10 : architecture % 10;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER(device == 10);
  *context = CUcontext(16), objects++;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  objects--;
  return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  contexts += context == CUcontext(16);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext*) {
  contexts--;
  return CUDA_SUCCESS;
}
int contexts_of_thread() { return contexts; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT(true);
  auto loaded = new CUmod_st;
  auto text = static_cast<const char*>(image);
  if (!strncmp(text, ELFMAG, SELFMAG))
    read_kernels(static_cast<const unsigned char*>(image), *loaded);
  else
    loaded->functions["described"] = {text, std::vector<int>(std::clamp(atoi(text), 0, 64), 8)};
  return made(module, loaded);
}
CUresult cuModuleUnload(CUmodule module) { return freed(module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT(module->functions.count(name));
  *function = &module->functions[name];
  return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  IN_CONTEXT(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
             value <= (architecture == 90 ? 227 : 99) * 1024);
  function->most_shared = value;
  return CUDA_SUCCESS;
}
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache choice) {
  IN_CONTEXT(choice == CU_FUNC_CACHE_PREFER_SHARED);
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  IN_CONTEXT(!extra && int(config->sharedMemBytes) <= function->most_shared && config->gridDimY < 65536 &&
             config->gridDimZ < 65536);
  for (auto attribute = config->attrs; attribute < config->attrs + config->numAttrs; attribute++) {
    ENTER(attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION && architecture >= 90);
    early_launches += attribute->value.programmaticStreamSerializationAllowed == 1;
  }
  std::string bytes;
  for (int size : function->sizes) bytes.append(static_cast<char*>(*parameters++), size);
  return enqueue(config->hStream, [=, programs = config->gridDimX] {
    if (run_kernel) run_kernel(function->text.c_str(), programs, bytes.data(), bytes.size());
  });
}
// It writes the address, and then the first size.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  IN_CONTEXT(uintptr_t(map) % 64 == 0 && uintptr_t(address) % 16 == 0 && swizzle == CU_TENSOR_MAP_SWIZZLE_128B);
  for (unsigned axis = 0; axis < rank; axis++) {
    ENTER(box[axis] <= 256 && steps[axis] == 1 && (!axis || (strides[axis - 1] && strides[axis - 1] % 16 == 0)));
  }
  *map = {{cuuint64_t(address), sizes[0]}}, tensor_maps++;
  return CUDA_SUCCESS;
}

struct alignas(256) Line {
  char bytes[256];
};
CUresult cuMemAllocHost(void** address, size_t size) {
  IN_CONTEXT(size);
  if (size > 1 << 28) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = memset(new Line[(size + 255) / 256], 0xFF, size), objects++, allocations++;
  return CUDA_SUCCESS;
}
CUresult cuMemFreeHost(void* address) {
  delete[] static_cast<Line*>(address), objects -= contexts > 0;
  return CUDA_SUCCESS;
}
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return cuMemAllocHost(reinterpret_cast<void**>(address), size);
}
CUresult cuMemFree(CUdeviceptr address) { return cuMemFreeHost(reinterpret_cast<void*>(address)); }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  IN_CONTEXT(true);
  return enqueue(stream, [=] { memmove(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size); });
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  IN_CONTEXT(to % 4 == 0);
  return enqueue(stream, [=] { std::fill_n(reinterpret_cast<unsigned*>(to), count, value); });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  IN_CONTEXT(flags == CU_STREAM_NON_BLOCKING);
  return made(stream, new CUstream_st);
}
CUresult cuStreamDestroy(CUstream stream) { return freed(stream); }
CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT(!of(stream).graph);
  return CUDA_SUCCESS;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  IN_CONTEXT(true);
  *status = of(stream).graph ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
CUresult cuEventCreate(CUevent* event, unsigned flags) {
  IN_CONTEXT(flags == CU_EVENT_DISABLE_TIMING);
  return made(event, new CUevent_st);
}
CUresult cuEventDestroy(CUevent event) { return freed(event); }
CUresult cuEventSynchronize(CUevent event) {
  IN_CONTEXT(!event->graph);
  return CUDA_SUCCESS;
}
CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  IN_CONTEXT(!flags || (flags == CU_EVENT_RECORD_EXTERNAL && of(stream).graph));
  if (flags) return enqueue(stream, [] {});
  *event = {of(stream).graph, of(stream).last};
  return CUDA_SUCCESS;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  IN_CONTEXT(!flags);
  if (!event->graph) return of(stream).graph ? CUDA_ERROR_STREAM_CAPTURE_ISOLATION : CUDA_SUCCESS;
  (stream->graph = event->graph)->streams.insert(stream);
  stream->last.insert(event->last.begin(), event->last.end());
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  IN_CONTEXT(!stream->graph && mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  return made(&stream->graph, new CUgraph_st{{}, stream, {stream}});
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  CUgraph own = stream->graph;
  Nodes joined = stream->last;
  for (int node = own->nodes.size() - 1; node >= 0; node--)
    if (joined.count(node)) joined.insert(own->nodes[node].after.begin(), own->nodes[node].after.end());
  for (CUstream each : own->streams) *each = {};
  *graph = joined.size() == own->nodes.size() ? own : nullptr;
  return *graph ? CUDA_SUCCESS : (freed(own), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}
CUresult cuGraphDestroy(CUgraph graph) { return freed(graph); }
CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long flags) {
  IN_CONTEXT(flags == CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
  return made(instance, new CUgraphExec_st{graph->nodes});
}
CUresult cuGraphExecDestroy(CUgraphExec instance) { return freed(instance); }
CUresult cuGraphUpload(CUgraphExec, CUstream) {
  IN_CONTEXT(true);
  return CUDA_SUCCESS;
}
CUresult cuGraphLaunch(CUgraphExec instance, CUstream) {
  IN_CONTEXT(true);
  // Depth first from a shuffled list, which leaves some nodes far behind others.
  std::vector<int> order(instance->nodes.size()), done(order.size());
  std::generate(order.begin(), order.end(), [next = 0]() mutable { return next++; });
  std::shuffle(order.begin(), order.end(), instance->random);
  const std::function<void(int)> run = [&](int node) {
    if (done[node]++) return;
    std::vector<int> earlier(instance->nodes[node].after.begin(), instance->nodes[node].after.end());
    std::shuffle(earlier.begin(), earlier.end(), instance->random);
    for (int each : earlier) run(each);
    instance->nodes[node].run();
  };
  for (int node : order) run(node);
  return CUDA_SUCCESS;
}
}
