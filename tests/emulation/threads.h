// CUDA's threads and the driver's launches, on the host. This takes the place of the kit's formats.h.
//
// Each thread of a block is a fiber, which runs until it has to wait for others. The compiler reports every memory
// access to the functions at the end, so one that leaves the kernel's tensors, or is misaligned, fails the launch.

#include <dlfcn.h>
#include <ucontext.h>

#include <csetjmp>
#include <cstring>
#include <utility>

// These are the C library's own. Reading <cmath> for them would take longer than building most kernels does.
extern "C" {
double exp(double), log(double), sin(double), cos(double), erf(double), tanh(double), sqrt(double);
float fabsf(float), sqrtf(float), fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
}

#define __CUDACC__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define DEVICE inline
#define UNCHECKED __attribute__((no_sanitize("kernel-address", "alignment")))

namespace host {

constexpr int MOST_THREADS = 1024, MOST_POINTERS = 64, STACK_BYTES = 32 << 10;

struct Barrier { int arrived, passed; };
struct Fiber { jmp_buf place; bool is_made, is_done; int shuffles; alignas(64) char stack[STACK_BYTES]; };

static Fiber fibers[MOST_THREADS];
static Barrier of_block, of_warp[MOST_THREADS / 32];
static jmp_buf scheduler;
static void (*kernel)(...);
static char* pointers[MOST_POINTERS];
static long sizes[MOST_POINTERS], count, progress;
static const char* fault;
static char* const* spans;  // the begins and ends of tensors whose addresses a kernel finds in a table
static long span_count;

}  // namespace host

static struct { unsigned x; } threadIdx, blockIdx, blockDim;

namespace host {

UNCHECKED __attribute__((noinline)) static void pause() {
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

UNCHECKED static void wait(Barrier& barrier, int threads) {
  const int passed = barrier.passed;
  ++progress;
  if (++barrier.arrived == threads) barrier = {0, passed + 1};
  while (barrier.passed == passed) pause();
}

template <size_t... N> UNCHECKED static void call_kernel(std::index_sequence<N...>) { kernel(pointers[N]...); }

UNCHECKED static void live() {
  for (;; pause()) {
    call_kernel(std::make_index_sequence<MOST_POINTERS>());
    fibers[threadIdx.x].is_done = true, ++progress;
  }
}

UNCHECKED __attribute__((noinline)) static void resume(Fiber& fiber) {
  static ucontext_t context;
  if (_setjmp(scheduler)) return;
  if (fiber.is_made) _longjmp(fiber.place, 1);
  fiber.is_made = true;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack, context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, live, 0);
  setcontext(&context);
}

UNCHECKED static void run_block() {
  for (unsigned t = 0; t < blockDim.x; ++t) fibers[t].is_done = false, fibers[t].shuffles = 0;
  for (bool is_done = false; !is_done && !fault;) {
    const long before = progress;
    is_done = true;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x && !fault; ++threadIdx.x) {
      if (!fibers[threadIdx.x].is_done) resume(fibers[threadIdx.x]);
      is_done &= fibers[threadIdx.x].is_done;
    }
    if (progress == before && !fault) fault = "a barrier that some threads never reach";
  }
}

UNCHECKED static void fail(const char* reason) { fault = reason, _longjmp(scheduler, 1); }

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start, _end;

UNCHECKED static void check(const char* address, long bytes) {
  if (address >= &__ehdr_start && address < &_end) return;  // stacks, constants and shared memory
  for (int n = 0; n < count; ++n)
    if (address >= pointers[n] && address + bytes <= pointers[n] + sizes[n]) return;
  for (int n = 0; n < span_count; ++n)
    if (address >= spans[2 * n] && address + bytes <= spans[2 * n + 1]) return;
  fail("an access outside the kernel's tensors");
}

}  // namespace host

UNCHECKED static void __syncthreads() { host::wait(host::of_block, blockDim.x); }

UNCHECKED static float __shfl_sync(unsigned, float value, int lane) {
  static float slots[2][host::MOST_THREADS];  // two, since a thread may be one shuffle ahead of another
  float* own = slots[host::fibers[threadIdx.x].shuffles++ % 2];
  own[threadIdx.x] = value;
  host::wait(host::of_warp[threadIdx.x / 32], 32);
  return own[threadIdx.x / 32 * 32 + lane % 32];
}

DEVICE float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
DEVICE unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
DEVICE unsigned short f16_bits(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
DEVICE float f16_value(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

DEVICE float round_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return __uint_as_float(x != x ? 0x7fff0000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// The card's own functions cannot be had here. These are rounded correctly, as those of reference.py are.
#define expf(x) float(exp(double(x)))
#define logf(x) float(log(double(x)))
#define sinf(x) float(sin(double(x)))
#define cosf(x) float(cos(double(x)))
#define erff(x) float(erf(double(x)))
#define tanhf(x) float(tanh(double(x)))
#define rsqrtf(x) float(1 / sqrt(double(x)))

extern "C" {

UNCHECKED void set_tensor_sizes(const long* sizes, int count) {
  for (int n = 0; n < count; ++n) host::sizes[n] = sizes[n];
  host::count = count;
}

UNCHECKED void set_spans(char* const* spans, long count) { host::spans = spans, host::span_count = count; }

UNCHECKED int cuModuleGetFunction(void** function, void* module, const char* name) {
  host::fault = (*function = dlsym(module, name)) ? nullptr : "no kernel of that name";
  return !*function;
}

UNCHECKED int cuCtxGetCurrent(void** context) { return *context = &host::scheduler, 0; }

UNCHECKED int cuGetErrorName(int, const char** text) { return *text = host::fault, 0; }

UNCHECKED int cuLaunchKernel(
    void (*kernel)(...), unsigned blocks, int, int, unsigned threads, int, int, int, void*, char*** parameters, void*) {
  for (int n = 0; n < host::count; ++n) host::pointers[n] = *parameters[n];
  host::kernel = kernel, host::fault = threads > host::MOST_THREADS ? "too many threads" : nullptr;
  for (blockIdx.x = 0, blockDim.x = threads; blockIdx.x < blocks && !host::fault; ++blockIdx.x) host::run_block();
  if (!host::fault) return 0;
  for (auto& fiber : host::fibers) fiber.is_made = false;
  for (auto& barrier : host::of_warp) barrier = host::of_block = {};
  return 1;
}

#define REPORTED(bytes) \
  UNCHECKED void __asan_load##bytes##_noabort(const char* address) { host::check(address, bytes); } \
  UNCHECKED void __asan_store##bytes##_noabort(const char* address) { host::check(address, bytes); }
REPORTED(1) REPORTED(2) REPORTED(4) REPORTED(8) REPORTED(16)
UNCHECKED void __asan_loadN_noabort(const char* address, long bytes) { host::check(address, bytes); }
UNCHECKED void __asan_storeN_noabort(const char* address, long bytes) { host::check(address, bytes); }
UNCHECKED void __asan_handle_no_return() {}
UNCHECKED void __ubsan_handle_type_mismatch_v1(void*, void*) { host::fail("a misaligned access"); }
}
