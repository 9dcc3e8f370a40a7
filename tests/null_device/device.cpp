// A stand-in for the CUDA runtime, the driver, cuBLAS, NCCL and NVML, under which torch believes that it has an H100.
//
// Kernels do nothing, so no value on the device means anything. The rules of the host's side are kept: no CUDA after
// a fork, a current context for the driver's calls, and what a stream may do while it is captured. Each launch is
// appended to the file NULL_DEVICE_LAUNCHES, and each broken rule to NULL_DEVICE_FAULTS, if those variables are set.
// Whatever else torch imports from those libraries is defined by build.py, and returns success.

#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#define LOCK std::lock_guard<std::recursive_mutex> lock(state().mutex)

namespace {

constexpr size_t TOTAL_BYTES = 81089ull << 20, CONTEXT_BYTES = 600ull << 20;
constexpr int VERSION = 13000, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801;

using Allocations = std::map<const char*, size_t>;
struct Stream { unsigned long long capture = 0; bool has_unjoined_work = false; };
struct Event { unsigned long long capture = 0; void* stream = nullptr; };
struct Launch { dim3 grid, block; size_t shared_bytes; void* stream; };

struct State {
  std::recursive_mutex mutex;
  std::map<const void*, const char*> kernel_names;
  std::map<void*, Stream> streams;
  Allocations on_device, pinned;
  size_t used_bytes = 0;
  unsigned long long captures = 0;
  pid_t owner = 0;
  bool has_primary_context = false;
};

// torch registers its kernels before this library's own constructors run, and frees memory after its destructors.
State& state() {
  static State* made = new State;
  return *made;
}

thread_local bool has_context, is_relaxed;
thread_local unsigned long long own_capture;
thread_local Launch configured;

void append(const char* variable, const std::string& line) {
  if (const char* path = getenv(variable))
    if (FILE* file = fopen(path, "a")) fprintf(file, "%s\n", line.c_str()), fclose(file);
}

cudaError_t fault(const std::string& rule, int status) {
  fprintf(stderr, "The null device: %s\n", rule.c_str());
  append("NULL_DEVICE_FAULTS", rule);
  return cudaError_t(status);
}

cudaError_t unless_forked() {
  if (!state().owner) state().owner = getpid();
  if (state().owner != getpid()) return fault("CUDA was started before a fork", cudaErrorInitializationError);
  return cudaSuccess;
}

cudaError_t unless_capturing(const std::string& call) {
  return own_capture && !is_relaxed ? fault(call + " in a capture", cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

void make_context() { has_context = state().has_primary_context = true; }

unsigned long long capture_of(void* stream) {
  LOCK;
  return stream ? state().streams[stream].capture : 0;
}

bool holds(const Allocations& allocations, const void* pointer) {
  LOCK;
  auto after = allocations.upper_bound((const char*)pointer);
  return after != allocations.begin() && (--after, pointer < after->first + after->second);
}

std::string text_of(dim3 d) { return std::to_string(d.x) + "," + std::to_string(d.y) + "," + std::to_string(d.z); }

cudaError_t launch(const std::string& name, void* stream, dim3 grid = {}, dim3 block = {}) {
  append("NULL_DEVICE_LAUNCHES", text_of(grid) + " " + text_of(block) + " " + name);
  LOCK;
  if (stream) state().streams[stream].has_unjoined_work = true;
  if (own_capture && !capture_of(stream)) fault("a launch outside the capture: " + name, 0);
  return cudaSuccess;
}

const char* name_of(const void* kernel) {
  LOCK;
  const char* name = state().kernel_names[kernel];
  return name ? name : "?";
}

int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
  }
  return 0;
}

template <class Result, class Value> cudaError_t give(Result* result, Value value) {
  *result = (Result)value;
  return cudaSuccess;
}

void* new_handle() { return calloc(1, 64); }
int succeed() { return 0; }

}  // namespace

extern "C" {

// Kernels that were compiled into torch.

void** __cudaRegisterFatBinary(void*) { return (void**)new_handle(); }

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  LOCK;
  state().kernel_names[kernel] = name;
}

int __cudaGetKernel(const void** kernel, const void* function) { return give(kernel, function); }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  return give(&configured, Launch{grid, block, shared_bytes, stream});
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = configured.grid, *block = configured.block, *shared_bytes = configured.shared_bytes;
  return give(stream, configured.stream);
}

int __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t, void* stream) {
  make_context();
  return launch(name_of(kernel), stream, grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void**) {
  return launch(name_of(kernel), how->stream, how->gridDim, how->blockDim);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  found->ptxVersion = found->binaryVersion = 90;
  found->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  return give(&found->maxDynamicSharedSizeBytes, attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return give(blocks, 2);
}

// The device.

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, unless_forked(); }
cudaError_t cudaGetDevice(int* index) { return *index = 0, unless_forked(); }
cudaError_t cudaSetDevice(int) { return make_context(), unless_forked(); }
cudaError_t cudaDeviceSynchronize() { return make_context(), unless_capturing("cudaDeviceSynchronize"); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return give(value, attribute(which)); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, give(greatest, -5); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, VERSION); }
const char* cudaGetErrorName(cudaError_t status) { return cudaGetErrorString(status); }

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorMemoryAllocation ? "out of memory" : "a rule of the null device was broken";
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  strcpy(card->name, "NVIDIA H100 80GB HBM3");
  card->totalGlobalMem = TOTAL_BYTES, card->l2CacheSize = 50 << 20, card->unifiedAddressing = 1;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->regsPerBlock = card->regsPerMultiprocessor = 65536;
  card->warpSize = card->maxBlocksPerMultiProcessor = 32;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024, card->maxThreadsDim[2] = 64;
  for (int dim = 0; dim < 3; ++dim) card->maxGridSize[dim] = attribute(cudaDevAttrMaxGridDimX + dim);
  return unless_forked();
}

// Memory. Each process counts its own alone. Pages that nothing touches cost the host nothing.

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  LOCK;
  make_context();
  if (auto status = unless_capturing("cudaMalloc")) return status;
  if (!bytes) return give(pointer, nullptr);
  if (CONTEXT_BYTES + state().used_bytes + bytes > TOTAL_BYTES) return cudaErrorMemoryAllocation;
  *pointer = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  state().used_bytes += state().on_device[(char*)*pointer] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  LOCK;
  if (!pointer) return cudaSuccess;
  if (auto status = unless_capturing("cudaFree")) return status;
  const size_t bytes = state().on_device.extract((char*)pointer).mapped();
  munmap(pointer, bytes), state().used_bytes -= bytes;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return *total_bytes = TOTAL_BYTES, give(free_bytes, TOTAL_BYTES - CONTEXT_BYTES - state().used_bytes);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  LOCK;
  *pointer = aligned_alloc(4096, (bytes + 4095) / 4096 * 4096);
  return give(&state().pinned[(char*)*pointer], bytes);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  *found = {};
  if (holds(state().on_device, pointer)) return give(&found->type, cudaMemoryTypeDevice);
  return give(&found->type, holds(state().pinned, pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered);
}

// A truth value that is read from the device is true, and any other single number is 0. So all tensors count as equal.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  make_context();
  const bool is_read = kind == cudaMemcpyDeviceToHost;
  if (capture_of(stream) && kind != cudaMemcpyDeviceToDevice && !holds(state().pinned, is_read ? to : from))
    fault("a copy of pageable memory in a capture", 0);
  if (is_read && bytes <= 8) memset(to, bytes == 1, bytes);
  else if (bytes <= 65536) memmove(to, from, bytes);
  return launch("memcpy", stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, 0);
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) { return launch("memset", stream); }

// Streams, events and graphs.

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return give(stream, new_handle()); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return give(event, new Event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t s) { return give((Event*)event, Event{capture_of(s), s}); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t s, unsigned) { return cudaEventRecord(event, s); }
cudaError_t cudaEventQuery(cudaEvent_t) { return unless_capturing("cudaEventQuery"); }

// A probe reads five times of ATen and then five of its kernel. These make the kernel the faster, so that it is kept.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  static int readings;
  return give(milliseconds, readings++ / 5 % 2 ? 1 : 2);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (capture_of(stream)) return fault("cudaStreamSynchronize in a capture", cudaErrorStreamCaptureUnsupported);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  LOCK;
  const Event& event = *(Event*)handle;
  if (!event.capture || event.capture != own_capture)
    return capture_of(stream) ? fault("a capture waits for other work", cudaErrorStreamCaptureIsolation) : cudaSuccess;
  if (!stream) return fault("the default stream waits for a capture", cudaErrorStreamCaptureImplicit);
  state().streams[stream].capture = event.capture;
  return give(&state().streams[event.stream].has_unjoined_work, false);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  LOCK;
  return give(&state().streams[stream].capture, own_capture = ++state().captures);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  LOCK;
  bool is_unjoined = false;
  for (auto& [handle, each] : state().streams) {
    is_unjoined |= each.capture && handle != stream && each.has_unjoined_work;
    each.capture = own_capture = 0;
  }
  return is_unjoined ? fault("a capture has unjoined work", cudaErrorStreamCaptureUnjoined) : give(graph, new_handle());
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return give(status, capture_of(stream) != 0);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* capture,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (capture) *capture = capture_of(stream);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  const bool was_relaxed = is_relaxed;
  is_relaxed = *mode == cudaStreamCaptureModeRelaxed;
  return give(mode, was_relaxed ? cudaStreamCaptureModeRelaxed : cudaStreamCaptureModeGlobal);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return give(count, 1); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) { return launch("graph", stream); }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t, unsigned long long) {
  return give(executable, new_handle());
}

// The driver. Unlike the runtime, it gives no thread a context by itself.

int cuInit(unsigned) { return unless_forked(); }
int cuDriverGetVersion(int* version) { return give(version, VERSION); }
int cuDeviceGetAttribute(int* value, int which, int) { return give(value, attribute(which)); }
int cuDevicePrimaryCtxGetState(int, unsigned*, int* is_active) { return give(is_active, state().has_primary_context); }
int cuDevicePrimaryCtxRetain(void** context, int) { return give(context, &state()); }
int cuCtxGetCurrent(void** context) { return give(context, has_context ? &state() : nullptr); }
int cuCtxSetCurrent(void* context) { return give(&has_context, context); }
int cuModuleGetFunction(char** function, void*, const char* name) { return give(function, strdup(name)); }
int cuGetErrorName(int status, const char** text) { return give(text, cudaGetErrorString(cudaError_t(status))); }
int cuGetExportTable(void** table, void*) { return *table = nullptr, NOT_SUPPORTED; }

int cuModuleLoadData(void** module, const void*) {
  *module = new_handle();
  if (!has_context) return fault("cuModuleLoadData with no context", INVALID_CONTEXT);
  return unless_capturing("cuModuleLoadData");
}

int cuLaunchKernel(char* name, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz, unsigned,
                   void* stream) {
  if (!has_context && !stream) return fault("cuLaunchKernel with no context", INVALID_CONTEXT);
  if (!x || tx > 1024) return fault("cuLaunchKernel with no blocks or too many threads", cudaErrorInvalidValue);
  return launch(name, stream, dim3(x, y, z), dim3(tx, ty, tz));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  if (result) *result = cudaDriverEntryPointSuccess;
  return give(function, succeed);
}

// cuBLAS, whose handle holds its stream, and NVML.

#define GEMM(name) int name(void** on, int, int, int m, int n, int k) { return launch(#name, *on, dim3(m, n, k)); }
GEMM(cublasGemmEx) GEMM(cublasSgemm_v2) GEMM(cublasGemmStridedBatchedEx) GEMM(cublasSgemmStridedBatched)

using P = void*;
int cublasCreate_v2(P* handle) { return *handle = new_handle(), unless_capturing("cublasCreate"); }
int cublasSetStream_v2(P* handle, P stream) { return give(handle, stream); }
int cublasLtMatmul(P, P, P, P, P, P, P, P, P, P, P, P, P, P, size_t, P on) { return launch("cublasLtMatmul", on); }
int cublasLtMatmulAlgoGetHeuristic(P, P, P, P, P, P, P, int, P, int* count) { return give(count, 1); }
size_t cublasLtGetVersion() { return 130100; }
int nvmlDeviceGetCount_v2(int* count) { return give(count, 1); }

// NCCL, where each collective is one launch on its stream.

int ncclGetVersion(int* version) { return give(version, 22809); }
int ncclGetUniqueId(char* id) { return memset(id, 0, 128), 0; }
int ncclCommInitRank(P* communicator) { return *communicator = new_handle(), unless_capturing("ncclCommInitRank"); }
int ncclCommInitRankConfig(P* communicator) { return ncclCommInitRank(communicator); }
int ncclCommSplit(P, int colour, int, P* part) { return give(part, colour < 0 ? nullptr : new_handle()); }
int ncclCommGetAsyncError(P, int* status) { return give(status, 0); }
const char* ncclGetErrorString(int) { return ""; }
const char* ncclGetLastError(P) { return ""; }
int ncclAllReduce(P, P, size_t, int, int, P, P stream) { return launch("ncclAllReduce", stream); }
int ncclReduceScatter(P, P, size_t, int, int, P, P stream) { return launch("ncclReduceScatter", stream); }
int ncclAllGather(P, P, size_t, int, P, P stream) { return launch("ncclAllGather", stream); }

}  // extern "C"
