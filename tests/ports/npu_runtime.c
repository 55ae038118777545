// What Ascend's lowered kernels call on a CPU, and a handler that notes a touch of a guard page.

#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// Ones read as NaN or -1, so a kernel that relies on a fresh buffer gives a wrong result.
void *_mlir_memref_to_llvm_alloc(size_t bytes) { return memset(malloc(bytes), 0xff, bytes); }
void _mlir_memref_to_llvm_free(void *buffer) { free(buffer); }

struct Ranked {
  char *allocated, *aligned;
  int64_t offset, sizes_then_strides[];
};

struct Unranked {
  int64_t rank;
  struct Ranked *view;
};

static void copy_axes(int64_t item, int64_t axes, const int64_t *sizes, const char *from, const int64_t *from_strides,
                      char *to, const int64_t *to_strides) {
  if (axes == 0 || (axes == 1 && *from_strides == 1 && *to_strides == 1)) {
    if (axes == 0 || *sizes > 0) memcpy(to, from, axes ? *sizes * item : item);
    return;
  }
  for (int64_t at = 0; at < *sizes; ++at)
    copy_axes(item, axes - 1, sizes + 1, from + at * *from_strides * item, from_strides + 1,
              to + at * *to_strides * item, to_strides + 1);
}

void memrefCopy(int64_t item, struct Unranked *source, struct Unranked *target) {
  struct Ranked *from = source->view, *to = target->view;
  copy_axes(item, source->rank, from->sizes_then_strides, from->aligned + from->offset * item,
            from->sizes_then_strides + source->rank, to->aligned + to->offset * item,
            to->sizes_then_strides + source->rank);
}

static void *volatile touched;
static struct sigaction earlier;

// The page is opened so that the kernel can finish. An address beyond any mapping ends the process as usual.
static void on_fault(int signal, siginfo_t *fault, void *context) {
  uintptr_t page = getpagesize();
  touched = fault->si_addr;
  if (mprotect((void *)((uintptr_t)touched / page * page), page, PROT_READ | PROT_WRITE))
    sigaction(SIGSEGV, &earlier, NULL);
}

void watch_guards(void) {
  touched = NULL;
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, &earlier);
}

void *touched_guard(void) {
  sigaction(SIGSEGV, &earlier, NULL);
  return touched;
}
