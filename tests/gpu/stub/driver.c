// A CUDA driver and runtime that run nothing, to put under the real cuda-bindings, CuPy and numba-cuda.
// It has one H100, a context for each thread, memory on the host, and one graph capture at a time.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t Handle;
enum { VERSION = 13000, CONTEXT = 0x1000, RELAXED = 2, INVALID_CONTEXT = 201, CAPTURE_UNSUPPORTED = 900 };

long allocations, launches;
static __thread Handle context, pushed;
static __thread int capture_mode;
static Handle handles = 0x2000, capturing, capture_number;
static void (*destructor)(void*), *destroyed;

#define GIVES(name, type, value) \
  int name(type* answer) { return *answer = (value), 0; }
#define MAKES(name) \
  int name(Handle* made) { return context ? *made = ++handles, 0 : INVALID_CONTEXT; }

GIVES(cuDriverGetVersion, int, VERSION)
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDevicePrimaryCtxRetain, Handle, CONTEXT)
GIVES(cuCtxGetCurrent, Handle, context)
GIVES(cuFuncGetAttribute, int, 0)
GIVES(cuLibraryLoadData, Handle, ++handles)
GIVES(cuLibraryGetKernel, Handle, ++handles)
MAKES(cuModuleLoad)
MAKES(cuModuleGetFunction)
MAKES(cuEventCreate)
MAKES(cuStreamCreate)
MAKES(cuStreamCreateWithPriority)

int cuCtxGetDevice(int* device) { return *device = 0, context ? 0 : INVALID_CONTEXT; }
int cuCtxSetCurrent(Handle wanted) { return context = wanted, 0; }
int cuCtxPushCurrent(Handle wanted) { return pushed = context, context = wanted, 0; }
int cuCtxPopCurrent(Handle* popped) { return popped && (*popped = context), context = pushed, 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "stub H100"), 0; }
int cuDeviceGetUuid(char* uuid) { return memset(uuid, 1, 16), 0; }
int cuStreamGetCtx(Handle stream, Handle* owner) { return *owner = CONTEXT, 0; }
int cuPointerGetAttribute(int* value) { return *value = 0; }
int cuMemGetInfo(size_t* available, size_t* total) { return *available = *total = 1ul << 36, 0; }
int cuLaunchKernel() { return launches++, 0; }
int cuLaunchKernelEx() { return launches++, 0; }

int cuDeviceGetAttribute(int* value, int attribute) {
  enum { MULTIPROCESSORS = 16, MAJOR = 75, SHARED_BYTES = 97 };
  *value = attribute == MULTIPROCESSORS ? 132 : attribute == MAJOR ? 9 : attribute == SHARED_BYTES ? 232448 : 0;
  return 0;
}

static int refusal() {
  return !context ? INVALID_CONTEXT : capturing && capture_mode != RELAXED ? CAPTURE_UNSUPPORTED : 0;
}
int cuMemAlloc(void** pointer, size_t bytes) { return refusal() ?: (allocations++, *pointer = calloc(bytes, 1), 0); }
int cuMemFree(void* pointer) { return refusal() ?: (free(pointer), 0); }
int cuStreamSynchronize() { return refusal(); }

int cuThreadExchangeStreamCaptureMode(int* mode) {
  const int before = capture_mode;
  return capture_mode = *mode, *mode = before, 0;
}
int cuStreamBeginCapture(Handle stream) { return capturing = stream, capture_number++, 0; }
int cuStreamEndCapture(Handle stream, Handle* graph) { return capturing = 0, *graph = capture_number, 0; }
int cuStreamIsCapturing(Handle stream, int* state) { return *state = stream && stream == capturing, 0; }
int cuStreamGetId(Handle stream, uint64_t* number) {
  return *number = stream, stream && stream == capturing ? CAPTURE_UNSUPPORTED : 0;
}
int cuStreamGetCaptureInfo(Handle stream, int* state, uint64_t* number, Handle* graph) {
  return *number = *graph = capture_number, cuStreamIsCapturing(stream, state);
}
int cuUserObjectCreate(Handle* made, void* argument, void (*function)(void*)) {
  return destructor = function, destroyed = argument, *made = ++handles, 0;
}
int cuGraphDestroy() { return destructor(destroyed), 0; }

// Whatever is not defined here succeeds.
int succeed() { return 0; }
int cuGetProcAddress_v2(const char* name, void** function) {
  return *function = dlsym(dlopen("libcuda.so.1", RTLD_NOLOAD | RTLD_LAZY), name) ?: succeed, 0;
}

// The runtime, which CuPy also calls.
GIVES(cudaGetDevice, int, 0)
GIVES(cudaGetDeviceCount, int, 1)
GIVES(cudaDriverGetVersion, int, VERSION)
GIVES(cudaRuntimeGetVersion, int, VERSION)
int cudaSetDevice() { return cuCtxSetCurrent(CONTEXT); }
int cudaMalloc(void** pointer, size_t bytes) { return cudaSetDevice(), cuMemAlloc(pointer, bytes); }
int cudaFree(void* pointer) { return cudaSetDevice(), cuMemFree(pointer); }
int cudaStreamCreateWithPriority(Handle* made) { return cudaSetDevice(), cuStreamCreate(made); }
