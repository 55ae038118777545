// Runs a model that `spconv_gs.export` wrote. docs/runtime.md is the manual.
//
// A plan is a loaded file, and any number of threads may share it. A context is the working memory of one run at a
// time. A function that fails returns the kind of fault, and `sg_last_error` tells the cause.
#ifndef SPCONV_GS_H
#define SPCONV_GS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  SG_OK = 0,
  SG_BAD_ARGUMENT = 1,
  SG_OUT_OF_MEMORY = 2,
  // The file.
  SG_UNREADABLE_FILE = 3,
  SG_DAMAGED_FILE = 4,
  SG_NEWER_FORMAT = 5,
  // The machine.
  SG_WRONG_DEVICE = 6,
  SG_DRIVER_FAILED = 7,
  // The cloud. The context stays usable.
  SG_NO_VOXELS = 8,
  SG_OVER_CAPACITY = 9,
  SG_DUPLICATES = 10,
  SG_BAD_COORDINATES = 11
} sg_status;

typedef enum { SG_INT32 = 0, SG_FLOAT32 = 1, SG_FLOAT16 = 2, SG_BFLOAT16 = 3 } sg_dtype;

enum { SG_MAX_DIMENSIONS = 8 };

// Contiguous, with the last axis fastest.
typedef struct {
  const char* name;
  sg_dtype dtype;
  // It has a row for each voxel or point of this level, and `shape[0]` is the most. At -1 its shape is fixed.
  int32_t level;
  int32_t dimensions;
  int64_t shape[SG_MAX_DIMENSIONS];
  // Of the whole shape.
  size_t bytes;
} sg_tensor;

typedef struct {
  // 0 for the CPU, or a compute capability, such as 87 for 8.7.
  int32_t architecture;
  int32_t input_count, output_count, level_count;
  const sg_tensor *inputs, *outputs;
  // The most rows of each level. Level 0 is that of the inputs.
  const int64_t* capacities;
} sg_description;

typedef struct sg_plan sg_plan;
typedef struct sg_context sg_context;

// Of this thread's latest failure, until its next.
const char* sg_last_error(void);

// `device` numbers a GPU, whose primary context is used. A file for the CPU ignores it.
sg_status sg_plan_load(const char* path, int32_t device, sg_plan** plan);
// The bytes are copied.
sg_status sg_plan_from_memory(const void* bytes, size_t size, int32_t device, sg_plan** plan);
// It lives as long as the plan.
const sg_description* sg_plan_describe(const sg_plan* plan);
// Its contexts stay usable.
void sg_plan_free(sg_plan* plan);

// On a CPU, runs use so many threads, the caller's included. 0 is one for each processor that the process may use.
sg_status sg_context_create(const sg_plan* plan, int32_t threads, sg_context** context);

// Each input has `rows` rows. Each output has its tensor's `bytes`, or is NULL if it is not wanted. Only the rows that
// exist are written, and after a fault in the cloud, none.
//
// On a GPU, `stream` is a CUstream or a cudaStream_t, and the buffers may lie on the device or on the host. The call
// waits for the row counts and the checks, but not for the layers: outputs are complete in the stream's order.
sg_status sg_context_run(sg_context* context, int64_t rows, const void* const* inputs, void* const* outputs,
                         void* stream);
// Waits until the latest run's outputs are complete. On a CPU they already are.
sg_status sg_context_wait(sg_context* context);
// Of a level in the latest run. It is -1 if that failed, or if there is no such level.
int64_t sg_context_rows(const sg_context* context, int32_t level);
// Waits for the latest run.
void sg_context_free(sg_context* context);

#ifdef __cplusplus
}
#endif

#endif
