// The CUDA runtime and driver, as far as torch and a package use them, on the host's memory.
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

// CUDA's header declares these names with more parameters than are needed here, so each is defined by its symbol.
#define DEFINE(name, ...)                                  \
  extern "C" int simulated_##name(__VA_ARGS__) asm(#name); \
  int simulated_##name(__VA_ARGS__)
#define IGNORE(name) DEFINE(name) { return 0; }

extern "C" {
int64_t waits;      // how often the host has waited for the device
int gpus_used;      // a bit for each GPU that a package has launched a kernel on
int context_error;  // once an assertion has failed, every wait and launch returns this
int (*run_kernel)(const char* cubin, unsigned x, unsigned y, unsigned z, void** arguments);
}

namespace {
constexpr size_t MEMORY = size_t(80) << 30;
thread_local int current_device;
std::mutex mutex;
auto& allocations = *new std::map<uintptr_t, size_t>;  // never destroyed, since torch frees memory at exit

int wait() { return ++waits, context_error; }
double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }
}  // namespace

extern "C" bool is_allocated(uintptr_t begin, uintptr_t end) {
  const std::lock_guard<std::mutex> lock(mutex);
  auto after = allocations.upper_bound(begin);
  return after != allocations.begin() && end <= std::prev(after)->first + std::prev(after)->second;
}

DEFINE(cudaGetDeviceCount, int* count) { return *count = 2, 0; }
DEFINE(cudaGetDevice, int* device) { return *device = current_device, 0; }
DEFINE(cudaSetDevice, int device) { return current_device = device, 0; }
DEFINE(cudaDriverGetVersion, int* version) { return *version = CUDART_VERSION, 0; }
DEFINE(cuDevicePrimaryCtxGetState, int, int* flags, int* active) { return *flags = 0, *active = 1, 0; }
DEFINE(cudaGetDeviceProperties, cudaDeviceProp* properties) {
  *properties = {};
  std::strcpy(properties->name, "simulated H100");
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->regsPerMultiprocessor = 65536;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->totalGlobalMem = MEMORY;
  properties->l2CacheSize = 50 << 20;
  return 0;
}
IGNORE(cudaGetLastError)
IGNORE(cuInit)
DEFINE(cuDeviceGet, int* device, int index) { return *device = index, index < 2 ? 0 : cudaErrorInvalidDevice; }
DEFINE(cuDeviceGetAttribute, int* value, int attribute) {  // the driver numbers them as the runtime does
  if (attribute != cudaDevAttrComputeCapabilityMajor && attribute != cudaDevAttrComputeCapabilityMinor) return cudaErrorInvalidValue;
  return *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0, 0;
}

DEFINE(cudaMalloc, void** data, size_t bytes) {
  if (posix_memalign(data, 512, bytes)) return cudaErrorMemoryAllocation;
  std::memset(*data, 255, bytes);  // NaN or -1, so that a read of memory that was never written shows
  const std::lock_guard<std::mutex> lock(mutex);
  allocations[reinterpret_cast<uintptr_t>(*data)] = bytes;
  return 0;
}
DEFINE(cudaFree, void* data) {
  const std::lock_guard<std::mutex> lock(mutex);
  allocations.erase(reinterpret_cast<uintptr_t>(data));
  return std::free(data), 0;
}
DEFINE(cudaMemGetInfo, size_t* free, size_t* total) { return *free = *total = MEMORY, 0; }
DEFINE(cudaPointerGetAttributes, cudaPointerAttributes* attributes, uintptr_t address) {
  *attributes = {};
  attributes->type = is_allocated(address, address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  attributes->device = current_device;
  return 0;
}
DEFINE(cudaMemcpy, void* to, void* from, size_t bytes) { return std::memmove(to, from, bytes), wait(); }
DEFINE(cudaMemcpyAsync, void* to, void* from, size_t bytes) { return std::memmove(to, from, bytes), 0; }
DEFINE(cudaMemsetAsync, void* to, int value, size_t bytes) { return std::memset(to, value, bytes), 0; }

// Work is done as it is launched, so streams have nothing to order.
DEFINE(cudaDeviceSynchronize) { return wait(); }
DEFINE(cudaStreamSynchronize) { return wait(); }
DEFINE(cudaEventSynchronize) { return wait(); }
DEFINE(cudaStreamIsCapturing, void*, int* capturing) { return *capturing = 0; }
DEFINE(cudaStreamGetCaptureInfo, void*, int* capturing) { return *capturing = 0; }
DEFINE(cudaDeviceGetStreamPriorityRange, int* low, int* high) { return *low = *high = 0; }
DEFINE(cudaEventCreate, double** event) { return *event = new double, 0; }
DEFINE(cudaEventCreateWithFlags, double** event) { return *event = new double, 0; }
DEFINE(cudaEventRecord, double* event) { return *event = now(), 0; }
DEFINE(cudaEventRecordWithFlags, double* event) { return *event = now(), 0; }
DEFINE(cudaEventElapsedTime, float* milliseconds, double* begin, double* end) { return *milliseconds = 1e3 * (*end - *begin), 0; }
DEFINE(cudaEventDestroy, double* event) { return delete event, 0; }
IGNORE(cudaEventQuery)
IGNORE(cudaStreamWaitEvent)
IGNORE(cudaThreadExchangeStreamCaptureMode)

// A module, and its one function, is the path of its cubin.
DEFINE(cuModuleLoad, char** module, const char* path) { return *module = strdup(path), 0; }
DEFINE(cuModuleGetFunction, char** function, char* module) { return *function = module, 0; }
DEFINE(cuGetErrorString, int error, const char** text) {
  return *text = error == cudaErrorAssert ? "device-side assert triggered" : "the simulated GPU refused a launch", 0;
}
IGNORE(cuModuleUnload)
IGNORE(cuFuncSetAttribute)
DEFINE(cuLaunchKernel, char* cubin, unsigned x, unsigned y, unsigned z, int, int, int, int, void*, void** arguments) {
  if (!x || !y || !z || x >> 31 || y >> 16 || z >> 16) return cudaErrorInvalidValue;
  gpus_used |= 1 << current_device;
  return context_error ? context_error : run_kernel(cubin, x, y, z, arguments);
}
// Only one of ATen's own CUDA kernels gets here: a package has called a shim that shims.cpp lacks.
DEFINE(cudaLaunchKernel) { std::abort(); }
