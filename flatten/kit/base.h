// Loops, threads, scratch memory and number formats. The kit includes no header, so that it builds in seconds.

extern "C" {
void* dlopen(const char*, int) noexcept;
void* dlsym(void*, const char*) noexcept;
void* aligned_alloc(unsigned long, unsigned long) noexcept;
void free(void*) noexcept;
[[noreturn]] void abort() noexcept;
}

// Or the loader would let all of a process's libraries share one copy of the kit's state.
#pragma GCC visibility push(hidden)

// No pass of a FOR loop may read what another writes.
#ifdef __clang__
#define FOR(i, begin, end) _Pragma("clang loop vectorize(assume_safety)") for (long i = (begin); i < (end); ++i)
#else
#define FOR(i, begin, end) _Pragma("GCC ivdep") for (long i = (begin); i < (end); ++i)
#endif
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); ++i)

inline long least(long a, long b) { return a < b ? a : b; }
inline long pieces(long count, long size) { return (count + size - 1) / size; }
template <class T> inline T square(T x) { return x * x; }
template <class T> inline T cube(T x) { return x * x * x; }
// A template, since <math.h> has a function of this name from glibc 2.42.
template <class T> inline auto rsqrt(T x) {
  if constexpr (sizeof(T) == 8) return 1 / __builtin_sqrt(x);
  else return 1 / __builtin_sqrtf(x);
}

// Computes as a float, and rounds to nearest even. Were it hidden, so would be each kernel that takes one.
struct __attribute__((visibility("default"))) bf16 {
  unsigned short bits;
  bf16(float x) {
    unsigned u = __builtin_bit_cast(unsigned, x);
    bits = x != x ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};

// A function of the libtorch that is already loaded, or null.
template <class Signature> Signature* torch_symbol(const char* name) {
  const int lazily_if_loaded = 1 | 4;
  return (Signature*)dlsym(dlopen("libtorch_cpu.so", lazily_if_loaded), name);
}

// Asked when the library loads, and not when it is built, so that one binary follows whichever torch runs it.
inline bool torch_is_at_least(unsigned long major, unsigned long minor) {
  auto* version = torch_symbol<unsigned long()>("aoti_torch_abi_version");
  return version && version() >= (major << 56 | minor << 48);
}
static const bool FROM_TORCH_2_16 = torch_is_at_least(2, 16);

// As torch.set_num_threads has it.
inline long all_threads() {
  static auto* count = torch_symbol<int(unsigned*)>("torch_get_num_threads");
  unsigned threads = 1;
  if (count) count(&threads);
  return threads;
}

// How many threads may work on what is started from here.
inline long free_threads() {
  static auto* is_nested = torch_symbol<int()>("omp_in_parallel");
  return is_nested && is_nested() ? 1 : all_threads();
}

// Calls work(first, last) on torch's own threads, for the ranges into which ATen would cut [begin, end).
template <class Work> void parallel(long begin, long end, long grain, Work work) {
  using Range = void(long, long, void*);
  static auto* start = torch_symbol<int(long, long, long, Range*, void*)>("torch_parallel_for");
  if (!start || end - begin <= grain) return work(begin, end);
  start(begin, end, grain, [](long first, long last, void* work) { (*(Work*)work)(first, last); }, &work);
}

// Memory that is yours until the end of the scope. Each thread keeps it for the next call.
class Scratch {
  struct Block {
    char* memory;
    long bytes;
  };
  static constexpr int DEEPEST = 16;
  struct Stack {
    Block blocks[DEEPEST];
    int depth;
  };
  static Stack& own_stack() {
    static thread_local Stack stack;
    return stack;
  }
  Stack& stack = own_stack();
  char* memory;

 public:
  explicit Scratch(long bytes) {
    if (stack.depth == DEEPEST) abort();
    Block& block = stack.blocks[stack.depth++];
    if (block.bytes < bytes) {
      free(block.memory);
      block = {(char*)aligned_alloc(64, pieces(bytes, 64) * 64), bytes};
      if (!block.memory) abort();
    }
    memory = block.memory;
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { --stack.depth; }
  template <class T = float> T* at(long byte = 0) const { return (T*)(memory + byte); }
};
