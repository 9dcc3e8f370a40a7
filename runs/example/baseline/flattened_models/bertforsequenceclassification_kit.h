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

// The profile's view into a library: the time of each of the kit's functions, by shape.

extern "C" __attribute__((visibility("default"))) int clock_gettime(int, struct timespec*) noexcept;

struct Lap {
  const char* name;
  long shape[3];
  double flops, seconds;
  long calls;
};

// What else a product tells the profile.
struct LapNote {
  double left_out_flops;
  long block;
  bool even_end, onto_zero, has_order;
};

inline struct {
  Lap laps[256];
  LapNote notes[256];
  long count;
  bool is_on;
} stopwatch;

// Times the rest of its scope, if the profile asks for it, this is the step's thread and no outer one is running.
class Timed {
  Lap* lap = nullptr;
  static double now() {
    long time[2];
    clock_gettime(1, (timespec*)time);
    return time[0] + 1e-9 * time[1];
  }

 public:
  static inline thread_local bool may_start;
  static inline thread_local LapNote* running;
  Timed(const char* name, long a, long b = 0, long c = 0, double flops = 0) {
    if (!stopwatch.is_on || !may_start) return;
    auto is_ours = [&](Lap& x) { return x.name == name && x.shape[0] == a && x.shape[1] == b && x.shape[2] == c; };
    for (lap = stopwatch.laps; lap < stopwatch.laps + stopwatch.count && !is_ours(*lap);) ++lap;
    if (lap == stopwatch.laps + 256) --lap;
    else if (lap == stopwatch.laps + stopwatch.count) *lap = {name, {a, b, c}}, stopwatch.notes[stopwatch.count++] = {};
    running = stopwatch.notes + (lap - stopwatch.laps);
    may_start = false, ++lap->calls, lap->flops += flops, lap->seconds -= now();
  }
  Timed(const Timed&) = delete;
  ~Timed() {
    if (lap) lap->seconds += now(), may_start = true, running = nullptr;
  }
  void note_order(long block, bool even_end, bool onto_zero) {
    if (lap) *running = {running->left_out_flops, block, even_end, onto_zero, true};
  }
  static void note_left_out(double flops) {
    if (stopwatch.is_on && running) running->left_out_flops += flops;
  }
};

// `TIMED(f)(x, y);` gives that call a row in the profile.
#define TIMED(f) Timed(#f, 0), f

// Turns it on or off, and gives the laps since the last call.
extern "C" __attribute__((visibility("default"))) long switch_stopwatch(bool on, Lap** laps) {
  const long count = stopwatch.count;
  *laps = stopwatch.laps, stopwatch.count = 0, stopwatch.is_on = Timed::may_start = on;
  return count;
}
extern "C" __attribute__((visibility("default"))) void read_note(long lap, LapNote* note) { *note = stopwatch.notes[lap]; }

// Memory for large tensors that is kept from step to step. New pages from the system can cost a third of a step.

extern "C" {
__attribute__((visibility("default"))) void* mmap(void*, unsigned long, int, int, int, long) noexcept;
__attribute__((visibility("default"))) int madvise(void*, unsigned long, int) noexcept;
}

// One range of addresses, of which only the pages that have been used take memory. The lowest gap that fits is taken.
class KeptMemory {
  static constexpr long MOST_BLOCKS = 1 << 14, HUGE_PAGE = 2 << 20;
  struct Gap {
    char *start, *end;
  } gaps[MOST_BLOCKS + 1];
  long count, blocks;
  char *start, *end;
  bool is_busy;

  struct Turn {
    bool& flag;
    explicit Turn(bool& flag) : flag(flag) {
      while (__atomic_exchange_n(&flag, true, __ATOMIC_ACQUIRE)) continue;
    }
    ~Turn() { __atomic_store_n(&flag, false, __ATOMIC_RELEASE); }
  };
  void remove(long i) { __builtin_memmove(gaps + i, gaps + i + 1, sizeof(Gap) * (--count - i)); }

 public:
  void reserve(long bytes) {
    const int read_and_write = 3, private_anonymous_unreserved = 0x4022, huge_pages = 14;
    Turn turn(is_busy);
    void* range = start ? nullptr : mmap(nullptr, bytes, read_and_write, private_anonymous_unreserved, -1, 0);
    if (!range || range == (void*)-1) return;
    madvise(range, bytes, huge_pages);
    gaps[count++] = {start = (char*)range, end = (char*)range + bytes};
  }
  bool owns(const void* block) const { return start <= block && block < end; }

  // Null if there is no room, or before `reserve`.
  void* take(long bytes) {
    if (!start) return nullptr;
    Turn turn(is_busy);
    bytes = pieces(bytes, 64) * 64;
    for (long i = 0; i < count && blocks < MOST_BLOCKS; ++i) {
      char* block = gaps[i].start;
      if (gaps[i].end - block < bytes) continue;
      if ((gaps[i].start += bytes) == gaps[i].end) remove(i);
      return ++blocks, block;
    }
    return nullptr;
  }

  void give_back(void* block, long bytes) {
    Turn turn(is_busy);
    Gap gap = {(char*)block, (char*)block + pieces(bytes, 64) * 64};
    long i = 0;
    while (i < count && gaps[i].end < gap.start) ++i;
    if (i < count && gaps[i].end == gap.start) gap.start = gaps[i].start, remove(i);
    if (i < count && gaps[i].start == gap.end) gap.end = gaps[i].end, remove(i);
    __builtin_memmove(gaps + i + 1, gaps + i, sizeof(Gap) * (count++ - i));
    gaps[i] = gap, --blocks;
  }

  // Returns the pages of the gaps to the system.
  void release() {
    const int not_needed = 4;
    Turn turn(is_busy);
    for (long i = 0; i < count; ++i) {
      const long first = pieces(long(gaps[i].start), HUGE_PAGE) * HUGE_PAGE;
      if (const long bytes = long(gaps[i].end) - first; bytes >= HUGE_PAGE)
        madvise((void*)first, bytes / HUGE_PAGE * HUGE_PAGE, not_needed);
    }
  }
};
inline KeptMemory kept_memory;

#pragma GCC visibility push(default)
extern "C" {
void kit_reserve(long bytes) { kept_memory.reserve(bytes); }
void* kit_take(long bytes) { return kept_memory.take(bytes); }
void kit_give_back(void* block, long bytes) { kept_memory.give_back(block, bytes); }
void kit_release() { kept_memory.release(); }
}
#pragma GCC visibility pop

// Floats that are yours until the end of the scope. Unlike a Scratch, they then serve for tensors again.
struct Borrowed {
  const long bytes;
  float* data;
  explicit Borrowed(long count) : bytes(pieces(count, 16) * 64), data((float*)kept_memory.take(bytes)) {
    if (!data && !(data = (float*)aligned_alloc(64, bytes))) abort();
  }
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() { kept_memory.owns(data) ? kept_memory.give_back(data, bytes) : free(data); }
};

// The draws of torch's generator for CPUs, which is a Mersenne Twister, many at a time.

constexpr long TWISTER_WORDS = 624;

// The start of what `Generator.get_state` gives.
struct __attribute__((visibility("default"))) GeneratorState {
  unsigned long seed;
  int left, is_seeded;  // `left` is one more than the words that have not been drawn
  unsigned long next, words[TWISTER_WORDS];
};

inline void twist(unsigned* words) {
  constexpr long N = TWISTER_WORDS, M = 397;
  auto next = [](unsigned word, unsigned following, unsigned far) {
    return far ^ ((word & 0x80000000) | (following & 0x7fffffff)) >> 1 ^ (-(following & 1) & 0x9908b0df);
  };
  for (long i = 0; i < N - M; ++i) words[i] = next(words[i], words[i + 1], words[i + M]);
  for (long i = N - M; i < N - 1; ++i) words[i] = next(words[i], words[i + 1], words[i + M - N]);
  words[N - 1] = next(words[N - 1], words[0], words[M - 1]);
}

inline unsigned tempered(unsigned word) {
  word ^= word >> 11, word ^= word << 7 & 0x9d2c5680, word ^= word << 15 & 0xefc60000;
  return word ^ word >> 18;
}

// As `bernoulli_` does. An element takes two words, and is 1 if their low 53 bits, as a fraction, are below `chance`.
inline void bernoulli(GeneratorState& state, float* mask, long count, double chance) {
  Timed timed("bernoulli", count);
  const unsigned long limit = __builtin_ceil(chance * 0x1p53);
  const unsigned high_limit = limit >> 32, low_limit = limit;
  alignas(64) unsigned words[TWISTER_WORDS], drawn[TWISTER_WORDS + 1];
  FOR(i, 0, TWISTER_WORDS) words[i] = state.words[i];
  long next = TWISTER_WORDS + 1 - state.left;
  for (long held = 0; count > 0;) {  // an element's two words may come from different twists
    if (next == TWISTER_WORDS) twist(words), next = 0;
    const long fresh = least(TWISTER_WORDS - next, 2 * count - held), elements = (held + fresh) / 2;
    FOR(i, 0, fresh) drawn[held + i] = tempered(words[next + i]);
    FOR(i, 0, elements) {
      const unsigned high = drawn[2 * i] & 0x1fffff;
      mask[i] = (high < high_limit) | ((high == high_limit) & (drawn[2 * i + 1] < low_limit));
    }
    drawn[0] = drawn[held + fresh - 1], held = (held + fresh) % 2;
    mask += elements, count -= elements, state.next = next += fresh;
  }
  FOR(i, 0, TWISTER_WORDS) state.words[i] = words[i];
  state.left = TWISTER_WORDS + 1 - next;
}

// The machine's widest vector of floats, with the lane orders and the functions that ATen uses.

#ifdef __AVX512F__
#define LANES 16
#define SLEEF(name) "Sleef_" name "f16_u10"
#else
#define LANES 8
#define SLEEF(name) "Sleef_" name "f8_u10"
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int ivec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

constexpr float INF = __builtin_inff();

inline vec splat(float x) { return x - vec{}; }
inline vec load(const float* from) { return *(const unaligned_vec*)from; }
inline void store(float* to, vec x) { *(unaligned_vec*)to = x; }

// The first `count` lanes alone. A load leaves the others zero.
inline vec load(const float* from, long count) {
  if (count >= LANES) return load(from);
  vec x = {};
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
}
inline void store(float* to, vec x, long count) {
  if (count >= LANES) return store(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

// A vector of bf16 is widened when it is loaded, and rounded when it is stored.
typedef unsigned uvec __attribute__((vector_size(4 * LANES)));
typedef unsigned short bf16_lanes __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
inline vec load(const bf16* from, long count = LANES) {
  if (count >= LANES) return (vec)(__builtin_convertvector(*(const bf16_lanes*)from, uvec) << 16);
  vec x = {};
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
}
inline void store(bf16* to, vec x, long count = LANES) {
  const uvec bits = (uvec)x, rounded = x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
  if (count >= LANES) *(bf16_lanes*)to = __builtin_convertvector(rounded, bf16_lanes);
  else for (int lane = 0; lane < count; ++lane) to[lane].bits = rounded[lane];
}

inline ivec lane_numbers() {
  ivec numbers = {};
  UNROLLED(lane, LANES) numbers[lane] = lane;
  return numbers;
}

// a * b + c with one rounding. The compiler never makes one by itself.
inline vec fma(vec a, vec b, vec c) {
#ifdef __FMA__
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#else
  UNROLLED(lane, LANES) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
#endif
  return c;
}

// A polynomial at x, with FMAs. The highest coefficient comes first.
template <int COUNT> inline vec polynomial(vec x, const float (&coefficients)[COUNT]) {
  vec series = splat(coefficients[0]);
#ifdef __FMA__
  UNROLLED(i, COUNT - 1) asm("vfmadd213ps %2, %1, %0" : "+v"(series) : "v"(x), "vm"(splat(coefficients[i + 1])));
#else
  UNROLLED(i, COUNT - 1) series = fma(series, x, splat(coefficients[i + 1]));
#endif
  return series;
}

// Lane i of the result is lane from[i] of a, or of b from LANES on.
inline vec shuffle(vec a, vec b, ivec from) {
#ifdef __clang__
  vec x = {};
  UNROLLED(lane, LANES) x[lane] = from[lane] < LANES ? a[from[lane]] : b[from[lane] - LANES];
  return x;
#else
  return __builtin_shuffle(a, b, from);
#endif
}

// Combines the two halves, then the halves of that, down to one lane.
template <class Combine> inline float fold_lanes(vec x, Combine combine) {
  UNROLLED(level, __builtin_ctz(LANES)) x = combine(x, shuffle(x, x, lane_numbers() ^ (LANES / 2 >> level)));
  return x[0];
}
inline float sum_lanes(vec x) {
  return fold_lanes(x, [](vec a, vec b) { return a + b; });
}
inline vec maximum(vec a, vec b) { return (a > b) | (a != a) ? a : b; }  // a NaN wins

// First each square of four lanes, and then the squares among each other, since few shuffles across them are quick.
inline void transpose(vec (&rows)[LANES]) {
  const ivec lanes = lane_numbers(), zip = (lanes & ~3) + (lanes >> 1 & 1) + (lanes & 1) * LANES;
  vec next[LANES];
  UNROLLED(round, 2) {
    UNROLLED(i, LANES) next[i] = shuffle(rows[i / 4 * 4 + i / 2 % 2], rows[i / 4 * 4 + i / 2 % 2 + 2], zip + i % 2 * 2);
    UNROLLED(i, LANES) rows[i] = next[i];
  }
  UNROLLED(round, __builtin_ctz(LANES / 4)) {
    const int side = 4 << round;
    const ivec from = (lanes & ~side) + (lanes & side) * (LANES / side);
    UNROLLED(i, LANES) next[i] = shuffle(rows[i & ~side], rows[i | side], from + (i & side));
    UNROLLED(i, LANES) rows[i] = next[i];
  }
}

inline vec two_to(ivec power) { return (vec)((power + 127) << 23); }

// The exp of ATen's vector loops, which is Sleef's: 2^n, times a polynomial of degree 7 in what is left of x.
// It is written out, since a call of torch's copy would push the caller's vectors out of their registers.
inline vec sleef_exp(vec x) {
  const float coefficients[] = {0.000198527617612853646f, 0.00139304355252534151f, 0.00833336077630519867f,
                                0.0416664853692054749f,   0.166666671633720398f,   0.5f};
  const float ln_2_high = 0.693145751953125f, ln_2_low = 1.428606765330187045e-06f, rounder = 0x1.8p23f;
  const ivec vanishes = x < -104;
  const vec bounded = vanishes ? vec{} : 100 < x ? splat(100) : x, whole = bounded * 0x1.715476p+0f + rounder - rounder;
  const vec rest = fma(whole, splat(-ln_2_low), fma(whole, splat(-ln_2_high), bounded));
  const ivec n = __builtin_convertvector(whole, ivec);
  const vec series = 1 + fma(rest * rest, polynomial(rest, coefficients), rest);
  return vanishes ? vec{} : series * two_to(n >> 1) * two_to(n - (n >> 1));
}

// The exp of what is left over after such a loop. Before torch 2.16 that is libm's.
inline float tail_exp(float x) { return FROM_TORCH_2_16 ? sleef_exp(splat(x))[0] : __builtin_expf(x); }

// The rougher exp of attention's forward pass: 2^n, times a polynomial of degree 5 in what is left of x.
// From torch 2.16 on it takes ln 2 in two parts, passes a NaN on, and has denormal results.
inline vec rough_exp(vec x) {
  const float highest = 0x1.62e43p+6f, ln_2 = 0x1.62e43p-1f, ln_2_error = 0x1.05c61p-29f, log2_e = 0x1.715476p+0f;
  const float coefficients[] = {0.00828929059f, 0.0418978221f, 0.166676521f, 0.499991506f, 0.999999701f, 1};
  const ivec vanishes = x < (FROM_TORCH_2_16 ? -104 : -0x1.5d58ap+6f);
  const vec bounded = vanishes ? vec{} : x < highest ? x : splat(highest);
  const vec exponent = fma(bounded, splat(log2_e), splat(0.5f));
  ivec n = __builtin_convertvector(exponent, ivec);
  n += __builtin_convertvector(n, vec) > exponent;  // true is -1, so this rounds down
  vec rest = fma(__builtin_convertvector(n, vec), splat(-ln_2), bounded);
  if (FROM_TORCH_2_16) rest = fma(__builtin_convertvector(n, vec), splat(ln_2_error), rest);
  const vec series = polynomial(rest, coefficients);
  // In two factors, since 2^128 is no float.
  if (!FROM_TORCH_2_16) return vanishes ? vec{} : series * two_to(n - 1) * 2;
  return vanishes ? vec{} : x == x ? series * two_to(n >> 1) * two_to(n - (n >> 1)) : x;
}

// Vectors of eight floats. ATen builds some kernels for AVX2 alone, so they keep this width where `vec` is wider.
// Inside this namespace, the names of `vectors.h` mean these.
namespace narrow {

typedef float vec __attribute__((vector_size(32)));

#if LANES == 8
using ::fma, ::load, ::splat, ::store, ::sum_lanes, ::transpose;
#else
inline vec splat(float x) { return x - vec{}; }
// Objects, since a call of a function on bf16 would also find the wide one.
constexpr auto load = [](const auto* from, long count = 8) {
  vec x = {};
  if (count >= 8) UNROLLED(lane, 8) x[lane] = from[lane];
  else for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
};
constexpr auto store = [](auto* to, vec x, long count = 8) {
  if (count >= 8) UNROLLED(lane, 8) to[lane] = x[lane];
  else for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
};
inline vec fma(vec a, vec b, vec c) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
inline float sum_lanes(vec x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }
inline void transpose(vec (&rows)[8]) {
  vec columns[8] = {};
  UNROLLED(i, 8) UNROLLED(j, 8) columns[i][j] = rows[j][i];
  UNROLLED(i, 8) rows[i] = columns[i];
}
#endif

// The first `count` lanes of a, and the others of b.
inline vec first_lanes(long count, vec a, vec b) { return vec{0, 1, 2, 3, 4, 5, 6, 7} < float(count) ? a : b; }

}  // namespace narrow

// Sums of floats in ATen's order.

typedef float vec8 __attribute__((vector_size(32), aligned(4), may_alias));  // its sums never use more lanes

// Sums WIDTH series side by side, where term i of series w is term(i, w). Terms add up in blocks, the
// blocks in blocks of blocks, and so on for four levels, which keeps the rounding error small.
template <int WIDTH, class T, class Term> inline void cascade(T (&sums)[WIDTH], long count, Term term) {
  const int bits = count > 1 << 19 ? (64 - __builtin_clzl(count - 1)) / 4 : 4;
  const long block = 1L << bits;
  T upper[3][WIDTH] = {};
  long i = 0;
  for (long blocks = 1; i + block <= count; ++blocks) {
    T part[WIDTH] = {};
    for (long end = i + block; i < end; ++i) UNROLLED(w, WIDTH) part[w] += term(i, w);
    UNROLLED(w, WIDTH) upper[0][w] += part[w];
    for (int level = 1; level < 3 && blocks % (1L << level * bits) == 0; ++level) UNROLLED(w, WIDTH) {
      upper[level][w] += upper[level - 1][w];
      upper[level - 1][w] = T{};
    }
  }
  UNROLLED(w, WIDTH) sums[w] = T{};
  for (; i < count; ++i) UNROLLED(w, WIDTH) sums[w] += term(i, w);
  if (count >= block) UNROLLED(level, 3) UNROLLED(w, WIDTH) sums[w] += upper[level][w];
}

// One series, dealt out to four.
template <class T, class Term> inline T dealt_sum(long count, Term term) {
  T sums[4];
  cascade(sums, count / 4, [&](long i, int w) { return term(4 * i + w); });
  for (long i = count / 4 * 4; i < count; ++i) sums[0] += term(i);
  return sums[0] + sums[1] + sums[2] + sums[3];
}

inline float sum_row(const float* x, long size) {
  if (size < 8) return dealt_sum<float>(size, [&](long i) { return x[i]; });
  typedef float lanes8 __attribute__((vector_size(32)));
  lanes8 lanes = dealt_sum<lanes8>(size / 8, [&](long i) { return lanes8(*(const vec8*)(x + 8 * i)); });
  float sum = 0;
  for (long i = size / 8 * 8; i < size; ++i) sum += x[i];
  UNROLLED(lane, 8) sum += lanes[lane];
  return sum;
}

// x is [rows, size], and y is [rows].
inline void sum_rows(const float* x, float* y, long rows, long size) {
  Timed timed("sum_rows", rows, size);
  parallel(0, rows, 32768 / size, [=](long first, long last) {
    for (long row = first; row < last; ++row) y[row] = sum_row(x + row * size, size);
  });
}

// x is [batches, rows, size], and y is [batches, size].
inline void sum_columns(const float* x, float* y, long batches, long rows, long size) {
  Timed timed("sum_columns", batches * rows, size);
  const long group = size < 8 ? 4 : 32, groups = pieces(size, group);
  parallel(0, batches * groups, 32768 / (rows * group), [=](long first, long last) {
    for (long task = first; task < last; ++task) {
      const long batch = task / groups, start = task % groups * group, width = least(group, size - start);
      const float* from = x + batch * rows * size + start;
      float* to = y + batch * size + start;
      if (width == 32) {
        vec sums[32 / LANES];
        cascade(sums, rows, [&](long row, int w) { return load(from + row * size + w * LANES); });
        UNROLLED(w, 32 / LANES) store(to + w * LANES, sums[w]);
      } else if (width == group) {
        cascade(*(float(*)[4])to, rows, [&](long row, int w) { return from[row * size + w]; });
      } else {
        for (long w = 0; w < width; w += LANES) {
          vec sum = dealt_sum<vec>(rows, [&](long row) { return load(from + row * size + w, width - w); });
          store(to + w, sum, width - w);
        }
      }
    }
  });
}

// Activations on dense floats.

// ATen cuts an op among its threads, and each takes `stride` elements at a time as vectors and the rest one by
// one. Before torch 2.16 the two use different exps, so the place of an element decides its bits.
template <class Vector, class Scalar>
void elementwise(long size, long stride, Vector vector, Scalar scalar, long grain = 32768) {
  parallel(0, size, grain, [=](long first, long last) {
    const long tail = last - (last - first) % stride;
    for (long i = first; i < tail; i += LANES) vector(i);
    for (long i = tail; i < last; ++i) scalar(i);
  });
}

inline void silu(const float* x, float* y, long size, long stride) {
  Timed timed("silu", size);
  elementwise(
      size, stride, [=](long i) { store(y + i, load(x + i) / (1 + sleef_exp(-load(x + i)))); },
      [=](long i) { y[i] = x[i] / (1 + tail_exp(-x[i])); });
}

inline void silu_backward(const float* grad, const float* x, float* y, long size, long stride) {
  Timed timed("silu_backward", size);
  auto vector = [=](long i) {
    vec sigmoid = 1 / (1 + sleef_exp(-load(x + i)));
    store(y + i, load(grad + i) * sigmoid * fma(load(x + i), 1 - sigmoid, splat(1)));
  };
  elementwise(size, stride, vector, [=](long i) {
    float sigmoid = 1 / (1 + tail_exp(-x[i]));
    y[i] = grad[i] * sigmoid * __builtin_fmaf(x[i], 1 - sigmoid, 1);
  });
}

// GELU on dense floats or bf16. torch has three: oneDNN's and ATen's own with erf, and ATen's with tanh.

namespace gelu_parts {

constexpr float HALF_ROOT_2 = 0.70710678118654752f, KAPPA = 0.044715f, BETA = 0.79788456080286536f;

// For a formula that serves both a vector loop and its tail.
inline float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
template <class A, class B, class C> inline auto fused(A a, B b, C c) -> decltype((a * b + c)[0], vec()) {
  return fma(a - vec{}, b - vec{}, c - vec{});
}

// erf(|r|) by formula 7.1.26 of Abramowitz and Stegun, where `bell` is exp(-r * r).
template <class V> inline V positive_erf(V magnitude, V bell) {
  const float coefficients[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const V t = 1 / fused(0.3275911f, magnitude, 1.0f);
  V series = 1.061405429f - V{};
  UNROLLED(term, 4) series = fused(series, t, coefficients[term]);
  return fused(-(bell * t), series, 1.0f);
}

inline float with_sign_of(float x, float other) {
  return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, x) ^ (__builtin_bit_cast(unsigned, other) & 1u << 31));
}

// oneDNN's exp(-r * r). The two differ only below 2^-124, which is lost in the sums that follow.
inline float onednn_bell(float r) {
  const float coefficients[] = {0.0418978221f, 0.166676521f, 0.499991506f, 0.999999701f, 1};
  const float square = r * r, x = square < 88 ? square : 88, n = __builtin_floorf(0.5f - x * 0x1.715476p+0f);
  const float rest = fused(n, -0x1.62e43p-1f, -x);
  float series = 0.00828929059f;
  UNROLLED(term, 5) series = fused(series, rest, coefficients[term]);
  return series * __builtin_bit_cast(float, (int(n) + 127) << 23);
}

// Calls finish(i, r, bell, erf) for each element. Two short loops keep more work in flight than one long one.
template <class T, class Finish> inline void with_onednn_erf(const T* x, long size, Finish finish) {
  parallel(0, size, 4096, [=](long first, long last) {
    float bells[512];
    for (long start = first; start < last; start += 512) {
      const long count = least(512, last - start);
      FOR(i, 0, count) bells[i] = onednn_bell(x[start + i] * HALF_ROOT_2);
      FOR(i, 0, count) {
        const float r = x[start + i] * HALF_ROOT_2;
        finish(start + i, r, bells[i], with_sign_of(positive_erf(__builtin_fabsf(r), bells[i]), r));
      }
    }
  });
}

// ATen's vector loops have approximations of their own, and their tails call libm.
inline float erf_of(float r) { return __builtin_erff(r); }
inline vec erf_of(vec r) {
  const uvec sign = (uvec)r & 1u << 31;
  return (vec)((uvec)positive_erf((vec)((uvec)r ^ sign), sleef_exp(-(r * r))) ^ sign);
}
inline float exp_of(float x) { return __builtin_expf(x); }
inline vec exp_of(vec x) { return sleef_exp(x); }
inline float tanh_of(float x) { return __builtin_tanhf(x); }
inline vec tanh_of(vec x) {
  static auto* exported = torch_symbol<vec(vec)>(SLEEF("tanh"));
  if (exported) return exported(x);
  UNROLLED(lane, LANES) x[lane] = __builtin_tanhf(x[lane]);
  return x;
}
template <class V> inline V inner_tanh(V x) { return tanh_of(BETA * fused(KAPPA, x * x * x, x)); }

// Gives a function from the address of LANES elements to the formula's results. bf16 has so few values that they
// are looked up.
template <class Formula> inline auto on_vectors(const float*, Formula formula) {
  return [=](const float* x) { return formula(load(x)); };
}
template <class Formula> inline auto on_vectors(const bf16*, Formula formula) {
  static float table[1 << 16];
  [[maybe_unused]] static const bool is_filled = [&] {
    for (int bits = 0; bits < 1 << 16; bits += LANES)
      store(table + bits, formula((vec)((uvec)(lane_numbers() + bits) << 16)));
    return true;
  }();
  return [](const bf16* x) {
    vec found = {};
    UNROLLED(lane, LANES) found[lane] = table[x[lane].bits];
    return found;
  };
}

template <class T, class Formula> inline void forward(const T* x, T* y, long size, long stride, Formula formula) {
  const auto vectors = on_vectors(x, formula);
  elementwise(
      size, stride, [=](long i) { store(y + i, vectors(x + i)); }, [=](long i) { y[i] = formula(float(x[i])); },
      size > 16384 ? size / all_threads() : 32768);
}
template <class T, class Slope>
inline void backward(const T* grad, const T* x, T* y, long size, long stride, Slope slope) {
  const auto slopes = on_vectors(x, slope);
  elementwise(
      size, stride, [=](long i) { store(y + i, load(grad + i) * slopes(x + i)); },
      [=](long i) { y[i] = grad[i] * slope(float(x[i])); });
}

}  // namespace gelu_parts

// With AVX-512, oneDNN's forward pass takes another approximation, which the kit does not have.
template <class T> void gelu_onednn(const T* x, T* y, long size) {
  Timed timed("gelu", size);
  gelu_parts::with_onednn_erf(x, size, [=](long i, float, float, float erf) {
    const float half = x[i] * 0.5f;
    y[i] = __builtin_fmaf(erf, half, half);
  });
}

template <class T> void gelu_onednn_backward(const T* grad, const T* x, T* y, long size) {
  Timed timed("gelu_backward", size);
  gelu_parts::with_onednn_erf(x, size, [=](long i, float r, float bell, float erf) {
    const float one_over_root_pi = 0x1.20dd74p-1f;
    y[i] = grad[i] * __builtin_fmaf(erf, 0.5f, r * one_over_root_pi * bell + 0.5f);
  });
}

template <class T> void gelu_erf(const T* x, T* y, long size, long stride) {
  using namespace gelu_parts;
  Timed timed("gelu", size);
  forward(x, y, size, stride, [](auto x) { return x * 0.5f * (1 + erf_of(x * HALF_ROOT_2)); });
}

template <class T> void gelu_erf_backward(const T* grad, const T* x, T* y, long size, long stride) {
  using namespace gelu_parts;
  Timed timed("gelu_backward", size);
  backward(grad, x, y, size, stride, [](auto x) {
    const auto density = BETA / 2 * exp_of(x * x * -0.5f), share_below = 0.5f * (1 + erf_of(x * HALF_ROOT_2));
    const bool is_tail = sizeof x == sizeof(float);
    return is_tail ? share_below + x * density : fused(x, density, share_below);
  });
}

template <class T> void gelu_tanh(const T* x, T* y, long size, long stride) {
  using namespace gelu_parts;
  Timed timed("gelu", size);
  forward(x, y, size, stride, [](auto x) { return 0.5f * x * (1 + inner_tanh(x)); });
}

template <class T> void gelu_tanh_backward(const T* grad, const T* x, T* y, long size, long stride) {
  using namespace gelu_parts;
  Timed timed("gelu_backward", size);
  backward(grad, x, y, size, stride, [](auto x) {
    const auto tanh = inner_tanh(x), inner_slope = BETA * fused(3 * KAPPA, x * x, 1.0f);
    return 0.5f * (1 + tanh) + 0.5f * x * fused(-tanh, tanh, 1.0f) * inner_slope;
  });
}

// LayerNorm over the rows of dense floats or bf16, in ATen's order. A weight, a bias or a gradient may be null.

namespace narrow {

// How many vectors of floats one of ATen's vectors of T makes. Each has a running sum of its own.
template <class T> constexpr int PARTS = sizeof(float) / sizeof(T);

// For each lane: the mean of `count` terms, and the sum of their squared distances from it.
struct Moments {
  long count;
  vec mean, squares;

  float share_of(const Moments& other) const { return other.count ? float(other.count) / (count + other.count) : 0; }
  // ATen merges vectors with one formula, and the lanes of the last vector with another.
  void merge(const Moments& other) {
    const vec distance = other.mean - mean, step = share_of(other) * distance;
    mean += step, squares = fma(distance * float(count), step, squares + other.squares), count += other.count;
  }
  void merge_lane(const Moments& other) {
    const vec distance = other.mean - mean, share = splat(share_of(other));
    mean = fma(share, distance, mean);
    squares += fma(distance * distance * share, splat(count), other.squares), count += other.count;
  }
};

constexpr int SIDE_BY_SIDE = 4;  // rows, since each row's updates wait for each other

// Welford's updates run over chunks of 16 vectors, and the chunks are merged as a binary tree.
template <class T> inline void lane_moments(const T* const* rows, long vectors, vec* means, vec* squares) {
  const long chunks = pieces(vectors, 16), depth = chunks <= 2 ? 1 : 64 - __builtin_clzl(chunks - 1);
  Moments levels[48][SIDE_BY_SIDE];
  for (long level = 0; level < depth; ++level) UNROLLED(r, SIDE_BY_SIDE) levels[level][r] = Moments{};
  auto merge = [&](long to, long from) {
    for (int r = 0; r < SIDE_BY_SIDE; ++r) levels[to][r].merge(levels[from][r]), levels[from][r] = Moments{};
  };
  for (long chunk = 0; chunk < chunks; ++chunk) {
    const long count = least(16, vectors - 16 * chunk);
    for (int part = 0; part < PARTS<T>; ++part) {
      vec mean[SIDE_BY_SIDE] = {}, square[SIDE_BY_SIDE] = {};
      for (int i = 0; i < count; ++i) {
        const vec share = splat(1.0f / (i + 1));
        UNROLLED(r, SIDE_BY_SIDE) {
          const vec x = load(rows[r] + ((16 * chunk + i) * PARTS<T> + part) * 8), distance = x - mean[r];
          mean[r] = fma(share, distance, mean[r]), square[r] = fma(distance, x - mean[r], square[r]);
        }
      }
      UNROLLED(r, SIDE_BY_SIDE) levels[0][r].merge({count, mean[r], square[r]});
    }
    for (long level = 1; level < depth && (chunk + 1) % (1L << level) == 0; ++level) merge(level, level - 1);
  }
  for (long level = 1; level < depth; ++level) merge(0, level);
  UNROLLED(r, SIDE_BY_SIDE) means[r] = levels[0][r].mean, squares[r] = levels[0][r].squares;
}

// Of up to eight rows, with one row in each lane.
template <class T> inline Moments row_moments(const T* x, long count, long size) {
  const long vectors = size / (PARTS<T> * 8);
  const T* rows[8];
  vec means[8], squares[8];
  UNROLLED(r, 8) rows[r] = x + least(r, count - 1) * size;
  _Pragma("GCC unroll 1") for (int r = 0; r < 8; r += SIDE_BY_SIDE)
    lane_moments(rows + r, vectors, means + r, squares + r);
  transpose(means), transpose(squares);
  Moments all = {};
  for (long j = vectors * PARTS<T> * 8; j < size; ++j) {
    vec column = {};
    UNROLLED(r, 8) column[r] = rows[r][j];
    const vec distance = column - all.mean;
    all.mean += distance / float(++all.count), all.squares += distance * (column - all.mean);
  }
  _Pragma("GCC unroll 1") for (int lane = 0; lane < 8; ++lane)
    all.merge_lane({vectors * PARTS<T>, means[lane], squares[lane]});
  return all;
}

// Calls work(j, count) for each vector of a row. All but the last are known to be whole.
template <class Work> inline void along(long size, Work work) {
  long j = 0;
  for (; j + 8 <= size; j += 8) work(j, 8);
  if (j < size) work(j, size - j);
}

// The sum of a[j] * b[j] over a row, where factors(j, count, a, b) sets a vector of each. As torch 2.13 is built,
// only a last vector that is not whole is added with an FMA.
template <class T, class Factors> inline float row_dot(long size, Factors factors) {
  vec a, b, sums[PARTS<T>];
  UNROLLED(part, PARTS<T>) {
    sums[part] = vec{};
    if (part * 8 < size) factors(part * 8, size - part * 8, a, b), sums[part] = a * b;
  }
  long j = PARTS<T> * 8;
  for (; j + PARTS<T> * 8 <= size; j += PARTS<T> * 8) UNROLLED(part, PARTS<T>) {
    factors(j + part * 8, 8, a, b);
    sums[part] += a * b;
  }
  UNROLLED(part, PARTS<T>) if (const long left = size - j - part * 8; left > 0) {
    factors(j + part * 8, left, a, b);
    sums[part] = first_lanes(left, fma(a, b, sums[part]), sums[part]);
  }
  if (PARTS<T> > 1) sums[0] = first_lanes(size - 8, sums[0] + sums[PARTS<T> - 1], sums[0]);
  if (size >= PARTS<T> * 8) return sum_lanes(sums[0]);
  float sum = sums[0][0];
  for (long lane = 1; lane < least(size, 8); ++lane) sum += sums[0][lane];
  return sum;
}

// x and y are [rows, size], and mean and rstd are [rows].
template <class T>
void layer_norm(const T* x, const T* weight, const T* bias, T* y, T* mean, T* rstd, long rows, long size, float eps) {
  Timed timed("layer_norm", rows, size);
  parallel(0, pieces(rows, 8), 4096 / (8 * size), [=](long first, long last) {
    for (long row = first * 8; row < least(last * 8, rows); row += 8) {
      const long count = least(8, rows - row);
      const Moments moments = row_moments(x + row * size, count, size);
      vec scales = moments.squares / float(size) + eps;
      UNROLLED(lane, 8) scales[lane] = rsqrt(scales[lane]);
      store(mean + row, moments.mean, count), store(rstd + row, scales, count);
      for (long r = 0; r < count; ++r) {
        const T* from = x + (row + r) * size;
        T* to = y + (row + r) * size;
        const vec scale = splat(scales[r]), centre = splat(moments.mean[r]), shift = -scale * centre;
        along(size, [=](long j, long n) __attribute__((always_inline)) {
          const vec given = load(from + j, n);
          const vec normal = PARTS<T> == 1 ? (given - centre) * scale : fma(given, scale, shift);
          store(to + j, fma(normal, weight ? load(weight + j, n) : splat(1), bias ? load(bias + j, n) : vec{}), n);
        });
      }
    }
  });
}

template <class T>
void layer_norm_backward(const T* grad, const T* x, const T* mean, const T* rstd, const T* weight, T* grad_x,
                         T* grad_weight, T* grad_bias, long rows, long size) {
  Timed timed("layer_norm_backward", rows, size);
  // Each of ATen's threads sums its own rows, in T, and then their sums are added in order.
  const long share = pieces(rows, least(free_threads(), rows)), shares = pieces(rows, share);
  const long padded = pieces(size, 32) * 32;
  Scratch scratch(sizeof(T) * 2 * padded * shares);
  T* const sums = scratch.at<T>();
  __builtin_memset((void*)sums, 0, sizeof(T) * 2 * padded * shares);
  auto one_row = [=](long row, T* for_weight, T* for_bias) {
    const T *dy = grad + row * size, *from = x + row * size;
    const float scale = rstd[row], centre = mean[row], per_element = 1.0f / size;
    auto weights = [=](long j, long n) { return weight ? load(weight + j, n) : splat(1); };
    if (grad_weight) along(size, [=](long j, long n) __attribute__((always_inline)) {
      const vec normal = fma(splat(scale), load(from + j, n), splat(-scale * centre));
      store(for_weight + j, fma(load(dy + j, n), normal, load(for_weight + j)));
    });
    if (grad_bias) along(size, [=](long j, long n) { store(for_bias + j, load(for_bias + j) + load(dy + j, n)); });
    if (!grad_x) return;
    const float with_x = row_dot<T>(size, [=](long j, long n, vec& a, vec& b) __attribute__((always_inline)) {
      a = load(dy + j, n), b = load(from + j, n);
      if (weight) a *= b, b = load(weight + j, n);
    });
    const float alone = row_dot<T>(size, [=](long j, long n, vec& a, vec& b) __attribute__((always_inline)) {
      a = load(dy + j, n), b = weights(j, n);
    });
    const float slope = __builtin_fmaf(alone, centre, -with_x) * scale * scale * scale * per_element;
    const float shift = __builtin_fmaf(-slope, centre, -(alone * scale * per_element));
    along(size, [=](long j, long n) __attribute__((always_inline)) {
      const vec direct = scale * load(dy + j, n) * weights(j, n);
      store(grad_x + row * size + j, fma(splat(slope), load(from + j, n), direct) + shift, n);
    });
  };
  parallel(0, shares, 1, [=](long first, long last) {
    for (long own = first; own < last; ++own)
      for (long row = own * share; row < least(rows, (own + 1) * share); ++row)
        one_row(row, sums + 2 * own * padded, sums + (2 * own + 1) * padded);
  });
  T* const results[] = {grad_weight, grad_bias};
  for (int which = 0; which < 2; ++which)
    for (long j = 0; results[which] && j < size; j += 8) {
      vec total = {};
      for (long own = 0; own < shares; ++own) total += load(sums + (2 * own + which) * padded + j);
      store(results[which] + j, total, size - j);
    }
}

}  // namespace narrow

using narrow::layer_norm, narrow::layer_norm_backward;

// Batch norm in training, on contiguous images. ATen adds up one channel at a time, and waits for each addition.
// Here each lane has a channel, so the order within a channel is the same.

struct BatchNorm {
  const float *x, *weight, *bias, *running_mean, *running_var;  // weight and bias may be null
  float *y, *mean, *invstd, *new_mean, *new_var;
  long images, channels, pixels;
  float momentum;
  double eps;
  bool fuses;  // whether torch was built with FMAs for the results
};

typedef double wide_vec __attribute__((vector_size(8 * LANES)));

// Adds term(x) of each pixel to the sums, for the channels from `first` on.
template <class Term> inline void add_pixels(const BatchNorm& p, long first, wide_vec& sums, Term term) {
  for (long image = 0; image < p.images; ++image)
    for (long at = 0; at < p.pixels; at += LANES) {
      // The last square overlaps the one before it.
      const long start = p.pixels < LANES ? 0 : least(at, p.pixels - LANES), count = least(LANES, p.pixels);
      vec square[LANES];
      UNROLLED(i, LANES)
      square[i] = load(p.x + (image * p.channels + least(first + i, p.channels - 1)) * p.pixels + start, count);
      transpose(square);
      UNROLLED(i, LANES) if (i >= at - start && i < count) sums += __builtin_convertvector(term(square[i]), wide_vec);
    }
}

__attribute__((noinline)) inline void batch_norm(const BatchNorm& p) {
  Timed timed("batch_norm", p.images, p.channels, p.pixels);
  const long count = p.images * p.pixels;
  parallel(0, pieces(p.channels, LANES), 1, [&](long begin, long end) {
    for (long first = begin * LANES; first < end * LANES; first += LANES) {
      wide_vec sums = {}, squares = {};
      add_pixels(p, first, sums, [](vec x) { return x; });
      const vec means = __builtin_convertvector(sums / double(count), vec);
      add_pixels(p, first, squares, [&](vec x) { return square(x - means); });
      for (long c = first; c < least(first + LANES, p.channels); ++c) {
        const float mean = p.mean[c] = means[c - first], total = squares[c - first];
        const double variance = total / count, unbiased = total / (count - 1);
        p.invstd[c] = variance != 0 || p.eps != 0 ? 1 / __builtin_sqrt(variance + p.eps) : 0;
        p.new_mean[c] = p.momentum * mean + (1 - p.momentum) * p.running_mean[c];
        p.new_var[c] = p.momentum * unbiased + (1 - p.momentum) * p.running_var[c];
        const float scale = p.invstd[c] * (p.weight ? p.weight[c] : 1), bias = p.bias ? p.bias[c] : 0;
        const float shift = p.fuses ? __builtin_fmaf(-mean, scale, bias) : bias - mean * scale;
        for (long at = c * p.pixels; at < count * p.channels; at += p.channels * p.pixels)
          FOR(i, at, at + p.pixels) p.y[i] = p.fuses ? __builtin_fmaf(p.x[i], scale, shift) : p.x[i] * scale + shift;
      }
    }
  });
}

namespace narrow {
// ATen's sum of (x - mean) * grad over one image, or with no x that of grad: lane by lane, and then across the lanes.
inline float sum_image(const float* grad, const float* x, float mean, long pixels, bool fuses_tail) {
  auto factor = [&](long at, long count) { return x ? load(x + at, count) - mean : splat(1); };
  vec sums = factor(0, pixels) * load(grad, pixels);
  long at = 8;
  for (; at + 8 <= pixels; at += 8) sums += factor(at, 8) * load(grad + at);
  if (const long left = pixels - at; left > 0) {
    const vec a = factor(at, left), b = load(grad + at, left);
    sums = first_lanes(left, fuses_tail ? fma(a, b, sums) : sums + a * b, sums);
  }
  if (pixels >= 8) return sum_lanes(sums);
  for (int lane = 1; lane < pixels; ++lane) sums[0] += sums[lane];
  return sums[0];
}
}  // namespace narrow

// The weight and each result may be null.
__attribute__((noinline)) inline void batch_norm_backward(const float* grad, const float* x, const float* weight,
                                                          const float* mean, const float* invstd, float* grad_x,
                                                          float* grad_weight, float* grad_bias, long images,
                                                          long channels, long pixels, bool fuses) {
  Timed timed("batch_norm_backward", images, channels, pixels);
  const long count = images * pixels;
  parallel(0, channels, 1, [&](long begin, long end) {
    for (long c = begin; c < end; ++c) {
      double sum = 0, dot = 0;
      for (long at = c * pixels; at < count * channels; at += channels * pixels) {
        sum += narrow::sum_image(grad + at, nullptr, 0, pixels, fuses);
        dot += narrow::sum_image(grad + at, x + at, mean[c], pixels, fuses);
      }
      if (grad_weight) grad_weight[c] = dot * invstd[c];
      if (grad_bias) grad_bias[c] = sum;
      const float k = float(dot) * invstd[c] * invstd[c] / count, average = sum / count, scale = weight ? weight[c] : 1;
      for (long at = c * pixels; grad_x && at < count * channels; at += channels * pixels)
        FOR(i, at, at + pixels) {
          const float centred = x[i] - mean[c], rest = grad[i] - average;
          grad_x[i] = (fuses ? __builtin_fmaf(-centred, k, rest) : rest - centred * k) * invstd[c] * scale;
        }
    }
  });
}

// Softmax over the rows of dense floats, in ATen's order.

// Adds up a row lane by lane, where add(sums, j, count) gives the sums with the vector at j. A short row is added in
// plain order.
template <class Add> inline float sum_by_lanes(long size, Add add) {
  vec sums = add(splat(-0.0f), 0, size);
  long j = LANES;
  for (; j + LANES <= size; j += LANES) sums = add(sums, j, LANES);
  if (j < size) sums = lane_numbers() < int(size - j) ? add(sums, j, size - j) : sums;
  if (size >= LANES) return sum_lanes(sums);
  float sum = sums[0];
  for (long lane = 1; lane < size; ++lane) sum += sums[lane];
  return sum;
}

// If `is_safe`, a row of nothing but -inf gives zeros, and not NaNs.
inline void softmax_rows(const float* x, float* y, long rows, long size, bool is_safe) {
  Timed timed("softmax", rows, size);
  parallel(0, rows, 2048 / size, [=](long first, long last) {
    for (long row = first; row < last; ++row) {
      const float* from = x + row * size;
      float* to = y + row * size;
      vec tops = splat(-INF);
      for (long j = 0; j < size; j += LANES)
        tops = maximum(tops, lane_numbers() < int(size - j) ? load(from + j, size - j) : tops);
      const float top = fold_lanes(tops, maximum);
      if (is_safe && top == -INF) {
        __builtin_memset(to, 0, 4 * size);
        continue;
      }
      const float reciprocal = 1 / sum_by_lanes(size, [=](vec sums, long j, long count) {
        const vec weights = sleef_exp(load(from + j, count) - top);
        return store(to + j, weights, count), sums + weights;
      });
      for (long j = 0; j < size; j += LANES) store(to + j, load(to + j, size - j) * reciprocal, size - j);
    }
  });
}

// y is the softmax's result. Whether ATen adds a row's last, partial vector with an FMA depends on how it was built.
inline void softmax_rows_backward(const float* grad, const float* y, float* grad_x, long rows, long size,
                                  bool fuses_tail) {
  Timed timed("softmax_backward", rows, size);
  parallel(0, rows, 2048 / size, [=](long first, long last) {
    for (long start = first * size; start < last * size; start += size) {
      const float mean = sum_by_lanes(size, [=](vec sums, long j, long count) {
        const vec a = load(grad + start + j, count), b = load(y + start + j, count);
        return fuses_tail && count < LANES ? fma(a, b, sums) : sums + a * b;
      });
      for (long i = start, left = size; left > 0; i += LANES, left -= LANES)
        store(grad_x + i, (load(grad + i, left) - mean) * load(y + i, left), left);
    }
  });
}

// A matrix product in which each result is a chain of FMAs along k, in a stated order.

struct Matrix {
  const float* data;
  long row_stride, column_stride;
  const float* at(long row, long column) const { return data + row * row_stride + column * column_stride; }
  Matrix t() const { return {data, column_stride, row_stride}; }
};

// Some of the rows or terms of a product, in rising order. With no list it stands for all.
struct Picked {
  const int* list = nullptr;
  long count = 0;
  long operator[](long i) const { return list ? list[i] : i; }
  long out_of(long all) const { return list ? count : all; }
};

// c[m, n] = scale * a[m, k] @ b[k, n], added to what c holds if `accumulate`.
struct Product {
  long m, n, k;
  Matrix a, b;
  float* c;
  long c_stride;
  bool accumulate = false;
  float scale = 1;
  Picked rows = {}, terms = {};  // only `multiply` sets these, and it knows when each is allowed
};

// What decides a product's bits. The chain starts anew every `block` terms, and each block is added to c.
struct Order {
  enum Scaling { AFTER, FUSED, ON_A, ON_B };
  long block;
  bool even_end;   // the last two blocks are of one length, or the first has a term more
  bool onto_zero;  // c starts as 0, which turns a result of -0 into 0
  Scaling scaling;
  long left_out = 0;  // terms after the last that are skipped, but still decide where blocks end
  long length(long left) const {
    const long all = left + left_out;
    return least(left, all <= block ? all : even_end && all < 2 * block ? (all + 1) / 2 : block);
  }
};

constexpr int PANEL = LANES == 16 ? 4 : 2;  // as many vectors as leave six rows of sums in registers

// Rows of memory that are needed soon. Each tile asks for a few of them, so that they arrive while it computes.
struct Upcoming {
  const float* row;
  long stride, length, rows, rows_per_tile;
  void fetch_some() {
    for (long count = least(rows_per_tile, rows); count > 0; --count, --rows, row += stride)
      for (long j = 0; j < length; j += 16) __builtin_prefetch(row + j, 0, 2);
  }
};

// ROWS rows of c, tile by tile. A panel of VECTORS vectors starts at p.b.at(0, column), and its rows are dense.
// If A_STEP is not 0, it is the column stride of `a` and the panels are packed, which saves instructions in each term.
template <int ROWS, int VECTORS, int A_STEP = 0>
__attribute__((noinline)) void strip(const Product& p, const Order& order, Matrix a, float* c, Upcoming& upcoming,
                                     Picked rows) {
  const long a_step = A_STEP ? A_STEP : a.column_stride, b_step = A_STEP ? VECTORS * LANES : p.b.row_stride;
  long in_a[ROWS], in_c[ROWS];
  UNROLLED(r, ROWS) in_a[r] = A_STEP == 8 ? r : rows[r] * a.row_stride, in_c[r] = rows[r] * p.c_stride;
  for (long first = 0; first < p.n; first += VECTORS * LANES, c += VECTORS * LANES) {
    vec sums[ROWS][VECTORS] = {};
    UNROLLED(r, ROWS) __builtin_prefetch(c + in_c[r], 1);
    upcoming.fetch_some();
    const float *column = a.data, *b = p.b.at(0, first);
    auto add_term = [&]() __attribute__((always_inline)) {
      vec terms[VECTORS];
      UNROLLED(v, VECTORS) terms[v] = load(b + v * LANES);
      UNROLLED(r, ROWS) {
        const vec factor = splat(column[in_a[r]]);
        UNROLLED(v, VECTORS) sums[r][v] = fma(factor, terms[v], sums[r][v]);
      }
      column += a_step, b += b_step;
    };
    constexpr int AT_ONCE = ROWS > 1 && VECTORS == PANEL ? 4 : 1;
    for (long left = p.k / AT_ONCE; left > 0; --left) UNROLLED(term, AT_ONCE) add_term();
    _Pragma("GCC unroll 1") for (long left = p.k % AT_ONCE; left > 0; --left) add_term();
    vec scale = splat(p.scale);
    if (order.scaling != Order::FUSED && p.scale != 1) {
      UNROLLED(r, ROWS) UNROLLED(v, VECTORS) sums[r][v] *= scale;
      scale = splat(1);
    }
    auto finish = [&](auto start) __attribute__((always_inline)) {
      UNROLLED(r, ROWS) {
        float* to = c + in_c[r];
        UNROLLED(v, VECTORS) store(to + v * LANES, fma(sums[r][v], scale, start(to + v * LANES)));
      }
    };
    const vec zero = splat(order.onto_zero ? 0.0f : -0.0f);  // adding -0 changes nothing
    p.accumulate ? finish([](float* to) { return load(to); }) : finish([&](float*) { return zero; });
  }
}

// All rows of c, with `a` read where it lies.
template <int VECTORS> __attribute__((noinline)) void strips(const Product& p, const Order& order) {
  constexpr int ROWS = VECTORS > PANEL / 2 ? 6 : 8;
  const bool is_by_rows = p.a.column_stride == 1, is_packed = p.b.row_stride == VECTORS * LANES;
  const long rows_per_tile = is_by_rows && p.m > 64 ? pieces(ROWS * VECTORS * LANES, p.n) : 0;
  for (long row = 0, rows, count = p.rows.out_of(p.m); row < count; row += rows) {
    const long left = count - row;
    // Eight rows that are left go faster as four and four than as six, one and one.
    rows = left >= ROWS && (ROWS == 8 || left != 8) ? ROWS : left >= 4 ? 4 : 1;
    auto* whole = is_by_rows && is_packed ? strip<ROWS, VECTORS, VECTORS == PANEL> : strip<ROWS, VECTORS>;
    auto* chosen = rows == ROWS ? whole : rows == 4 ? strip<4, VECTORS> : strip<1, VECTORS>;
    const float* ahead = p.a.at(p.rows[least(row + rows, count - 1)], 0);
    Upcoming next = {ahead, p.a.row_stride, p.k, least(ROWS, left - rows), rows_per_tile};
    if (p.rows.list) chosen(p, order, p.a, p.c, next, {p.rows.list + row, rows});
    else chosen(p, order, {p.a.at(row, 0), p.a.row_stride, p.a.column_stride}, p.c + row * p.c_stride, next, {});
  }
}

constexpr long GATHERED_STRIPS = 8;
inline long gathered_strip_size(long k) { return 8 * k + 16; }  // the odd line spreads the strips over the cache

// For a transposed `a`, whose terms lie so far apart that they would push each other out of L1. Copies them side by
// side into `room`, six rows as eight floats. It has more than eight rows.
inline void gathered_strips(const Product& p, const Order& order, float* room) {
  const long size = gathered_strip_size(p.k), end = (p.m - 3) / 6 * 6;  // which leaves three to eight rows
  for (long row = 0, count; row < end; row += 6 * count) {
    count = least(GATHERED_STRIPS, (end - row) / 6);
    for (long term = 0; term < p.k; ++term) {
      const float* from = p.a.at(row, p.terms[term]);
      _Pragma("GCC unroll 2") for (long i = 0; i < count; ++i)
        *(vec8*)(room + i * size + 8 * term) = *(const vec8*)(from + 6 * i);
    }
    const long next_row = row + 6 * count, tiles = count * p.n / (PANEL * LANES);
    const long length = least(6 * GATHERED_STRIPS + 2, p.m - next_row);
    const long span = p.terms[p.k - 1] + 1 - p.terms[0];
    Upcoming next = {p.a.at(next_row, p.terms[0]), p.a.column_stride, length, span, pieces(span, tiles)};
    for (long i = 0; i < count; ++i)
      strip<6, PANEL, 8>(p, order, {room + i * size, 1, 8}, p.c + (row + 6 * i) * p.c_stride, next, {});
  }
  for (long term = 0; term < p.k; ++term) *(vec8*)(room + 8 * term) = *(const vec8*)p.a.at(p.m - 8, p.terms[term]);
  Product rest = p;
  rest.m = p.m - end, rest.a = {room + 8 - rest.m, 1, 8}, rest.c += end * p.c_stride;
  strips<PANEL>(rest, order);
}

// Copies from[rows, columns] times `scale` into rows of `width` floats, which is whole vectors.
__attribute__((noinline)) inline void pack(Matrix from, long rows, long columns, float scale, float* to, long width) {
  long row = 0;
  if (from.column_stride == 1) {
    for (; row < rows; ++row)
      for (long j = 0; j < width; j += LANES) store(to + row * width + j, load(from.at(row, j), columns - j) * scale);
  } else if (from.row_stride == 1 && columns == width) {
    for (long j = 0; j < width; j += LANES)
      for (row = 0; row + LANES <= rows; row += LANES) {
        vec square[LANES];
        UNROLLED(i, LANES) square[i] = load(from.at(row, j + i));
        transpose(square);
        UNROLLED(i, LANES) store(to + (row + i) * width + j, square[i] * scale);
      }
  }
  for (; row < rows; ++row)
    for (long j = 0; j < width; ++j) to[row * width + j] = j < columns ? *from.at(row, j) * scale : 0;
}

// Packs the columns of b as panels of `width` floats.
inline void pack_panels(Matrix b, long rows, long columns, float scale, float* to, long width, Picked terms) {
  if (b.column_stride == 1 && width == PANEL * LANES && scale == 1) {  // in the order of its memory
    for (long first = 0; first < rows; first += 4)
      for (long j = 0; j < columns; j += width)
        for (long row = first, end = least(first + 4, rows); row < end; ++row) {
          const float* from = b.at(terms[row], j);
          __builtin_prefetch(from + 8 * b.row_stride);
          UNROLLED(v, PANEL) store(to + j * rows + row * width + v * LANES, load(from + v * LANES));
        }
    return;
  }
  for (long j = 0; j < columns; j += width)
    pack({b.at(0, j), b.row_stride, b.column_stride}, rows, least(width, columns), scale, to + j * rows, width);
}

// One block of terms, for whole panels of `vectors` vectors or for less than one vector. `room` holds the packed b,
// and after it the gathered strips of `a`, or c if that ends within a vector.
inline void multiply_panels(Product p, int vectors, const Order& order, float* room) {
  const long width = vectors * LANES;
  const bool is_ragged = p.n < width, scales_b = order.scaling == Order::ON_B;
  // Twelve rows or fewer do not pay for packing.
  if (p.rows.out_of(p.m) > 12 || p.b.column_stride != 1 || is_ragged || scales_b) {
    pack_panels(p.b, p.k, p.n, scales_b ? p.scale : 1, room, width, p.terms);
    p.b = {room, width, p.k}, room += p.k * (is_ragged ? width : p.n);
  }
  if (scales_b) p.scale = 1;
  const Product whole = p;
  if (is_ragged) {
    p.c = room, p.n = p.c_stride = width;
    for (long i = 0; p.accumulate && i < p.rows.out_of(p.m); ++i)
      store(p.c + p.rows[i] * width, load(whole.c + p.rows[i] * whole.c_stride, whole.n));
  }
  const bool is_spread = p.a.row_stride == 1 && p.a.column_stride > 64;
  const long fewest_panels = p.a.column_stride % 128 ? 5 : 3;  // that pay for gathering; multiples of 128 crowd L1 most
  const bool gathers = vectors == PANEL && is_spread && p.n >= fewest_panels * width && p.m > 12;
  if (gathers || p.terms.list) gathered_strips(p, order, room);
  else (vectors == PANEL ? strips<PANEL> : vectors == 2 ? strips<2> : strips<1>)(p, order);
  for (long i = 0; is_ragged && i < p.rows.out_of(p.m); ++i)
    store(whole.c + p.rows[i] * whole.c_stride, load(p.c + p.rows[i] * width), whole.n);
}

// As many columns of b are packed at once as stay in L2, while the rows of `a` and c stream past them.
__attribute__((noinline)) inline void multiply_here(Product p, const Order& order) {
  constexpr long WIDTH = PANEL * LANES, MOST_PACKED = 1 << 16;
  const long terms = least(order.block, p.k), a_width = pieces(p.k, LANES) * LANES;
  long columns = pieces(p.n, WIDTH) * WIDTH;
  if (terms * columns > MOST_PACKED) columns = pieces(columns / WIDTH, pieces(terms * columns, MOST_PACKED)) * WIDTH;
  const long packed = terms * columns + GATHERED_STRIPS * gathered_strip_size(terms) + p.m * LANES;
  const bool scales_a = order.scaling == Order::ON_A && p.scale != 1;
  Scratch room(4 * (packed + scales_a * p.m * a_width));
  if (scales_a) {
    pack(p.a, p.m, p.k, p.scale, room.at(4 * packed), a_width);
    p.a = {room.at(4 * packed), a_width, 1}, p.scale = 1;
  }
  Product part = p;
  for (long column = 0; column < p.n; column += part.n) {
    const long left = p.n - column;
    const int vectors = left >= WIDTH ? PANEL : left >= 2 * LANES ? 2 : 1;
    part.n = left >= WIDTH ? least(columns, left / WIDTH * WIDTH) : least(vectors * LANES, left);
    part.c = p.c + column, part.accumulate = p.accumulate;
    const bool skips = p.terms.count && vectors == PANEL && p.m > 12;  // elsewhere all terms are taken
    for (long term = 0, end, picked = 0; term < p.k; term = end) {
      end = term + order.length(p.k - term);
      const long first = picked, base = skips ? 0 : term;
      while (skips && picked < p.terms.count && p.terms[picked] < end) ++picked;
      part.k = skips ? picked - first : end - term, part.terms = {skips ? p.terms.list + first : nullptr, part.k};
      part.a.data = p.a.at(0, base), part.b.data = p.b.at(base, column);
      if (part.k) multiply_panels(part, vectors, order, room.at()), part.accumulate = true;
    }
  }
}

// Threads take panels of columns, or rows if there are too few panels. Neither changes a result's order.
inline void multiply_picked(const Product& p, const Order& order) {
  const long threads = p.m * p.n * p.k < 1 << 18 ? 1 : free_threads(), panels = pieces(p.n, PANEL * LANES);
  if (threads == 1) return multiply_here(p, order);
  const bool by_panels = panels % threads == 0 || panels > 4 * threads;
  parallel(0, by_panels ? panels : p.rows.out_of(p.m), 1, [&](long first, long last) {
    Product part = p;
    if (by_panels) {
      first *= PANEL * LANES;
      part.n = least(last * PANEL * LANES, p.n) - first, part.b.data = p.b.at(0, first), part.c += first;
    } else if (p.rows.list) {
      part.rows = {p.rows.list + first, last - first};
    } else {
      part.m = last - first, part.a.data = p.a.at(first, 0), part.c += first * p.c_stride;
    }
    multiply_here(part, order);
  });
}

// Leave the rows of zeros out of a product, with the same bits. Padding and ignored labels make such gradients.

template <class Test> inline bool any_float(const float* x, long size, Test test) {
  for (long start = 0, end; start < size; start = end) {
    int found = 0;
    end = least(start ? start + 512 : LANES, size);  // the first few show most rows to be no zeros
    for (long j = start; j < end; ++j) found |= test(__builtin_bit_cast(unsigned, x[j]));
    if (found) return true;
  }
  return false;
}
__attribute__((noinline)) inline bool is_zero(const float* x, long size) {
  return !any_float(x, size, [](unsigned bits) { return bits << 1 != 0; });
}
inline bool is_finite(const float* x, long size) {
  return !any_float(x, size, [](unsigned bits) { return bits << 1 >= 0xff000000; });
}

// A chain starts at +0, so all rows of `a` that hold only zeros, of whichever sign, give one result. The first of them
// is computed like any other. So an infinity in b makes the NaNs that it must.
inline void multiply_without_zero_rows(Product p, const Order& order) {
  Scratch lists(8 * p.m);
  int *live = lists.at<int>(), *dead = live + p.m;
  long count = 0, dead_count = 0, first = -1;
  auto c = [&](long row) { return p.c + row * p.c_stride; };
  for (long row = 0; row < p.m; ++row) {
    const bool is_blank = is_zero(p.a.at(row, 0), p.k);
    const bool is_alike = is_blank && first >= 0 && !(p.accumulate && __builtin_memcmp(c(row), c(first), 4 * p.n));
    (is_alike ? dead[dead_count++] : live[count++]) = row;
    if (is_blank && first < 0) first = row;
  }
  if (dead_count) p.rows = {live, count};
  Timed::note_left_out(2.0 * dead_count * p.n * p.k);
  multiply_picked(p, order);
  parallel(0, dead_count, 1 + 65536 / p.n, [&](long begin, long end) {
    for (long i = begin; i < end; ++i) __builtin_memcpy(c(dead[i]), c(first), 4 * p.n);
  });
}

// Here `a` is transposed, so its rows of zeros are terms. Each other term stays in the block that it had. Zero times a
// finite number can only turn a sum of -0 into 0, so if a result is -0, the product is repeated in full.
inline void multiply_without_zero_terms(Product p, const Order& order) {
  Scratch list(4 * p.k);
  int* live = list.at<int>();
  long count = 0;
  for (long term = 0; term < p.k; ++term)
    if (!is_zero(p.a.at(0, term), p.m) || !is_finite(p.b.at(term, 0), p.n)) live[count++] = term;
  if (count == p.k) return multiply_picked(p, order);
  Product fewer = p;
  fewer.terms = {live, count};
  Timed::note_left_out(2.0 * p.m * p.n * (p.k - count));
  multiply_picked(fewer, order);
  for (long row = 0; row < p.m && !order.onto_zero; ++row)
    if (any_float(p.c + row * p.c_stride, p.n, [](unsigned bits) { return bits == 0x80000000; }))
      return multiply_picked(p, order);
}

inline bool may_skip_rows(const Product& p) { return p.a.column_stride == 1; }
inline bool may_skip_terms(const Product& p) { return p.a.row_stride == 1 && p.b.column_stride == 1 && !p.accumulate; }

// The product in this order.
__attribute__((noinline)) inline void multiply(const Product& p, Order order) {
  const bool is_worth_a_look = p.m * p.n * p.k >= 1 << 19 && p.scale == 1;
  if (is_worth_a_look && may_skip_rows(p)) return multiply_without_zero_rows(p, order);
  if (is_worth_a_look && may_skip_terms(p) && p.n >= PANEL * LANES) return multiply_without_zero_terms(p, order);
  multiply_picked(p, order);
}

// Whether about a quarter of the work could be left out. It looks only at the start of each row.
inline bool is_sparse(const Product& p) {
  const Matrix a = may_skip_rows(p) ? p.a : p.a.t();
  const long rows = may_skip_rows(p) ? p.m : may_skip_terms(p) ? p.k : 0, size = may_skip_rows(p) ? p.k : p.m;
  long zeros = 0;
  for (long row = 0; row < rows; ++row) zeros += is_zero(a.at(row, 0), least(size, 64));
  return 4 * zeros > rows;
}

// Matrix products with the bits of torch's BLAS.

// The library itself, called as ATen calls it. One stride of each matrix must be 1.
inline void blas(const Product& p) {
  Timed timed("blas", p.m, p.k, p.n, 2.0 * p.m * p.n * p.k);
  using Int = const int&;
  static auto* sgemm = torch_symbol<void(const char*, const char*, Int, Int, Int, const float&, const float*, Int,
                                         const float*, Int, const float&, float*, Int)>("sgemm_");
  // Both strides of a single row may be 1, and the library then takes it only as a transposed column.
  auto is_by_rows = [](Matrix x, long columns) { return x.column_stride == 1 && x.row_stride >= columns; };
  const bool a_by_rows = is_by_rows(p.a, p.k), b_by_rows = is_by_rows(p.b, p.n);
  auto lead = [](Matrix x, bool by_rows) { return int(by_rows ? x.row_stride : x.column_stride); };
  if (!sgemm) return multiply(p, {p.k});
  // Its matrices are column-major, so it is asked for the transposed product.
  sgemm(b_by_rows ? "n" : "t", a_by_rows ? "n" : "t", p.n, p.m, p.k, p.scale, p.b.data, lead(p.b, b_by_rows), p.a.data,
        lead(p.a, a_by_rows), p.accumulate, p.c, p.c_stride);
}

// The rows or columns of a trial repeat with a period. The first is of a kind of its own, with its twin at the far end.
struct Repeating {
  long count, period, twin;
  long kinds() const { return least(count, period + 1); }
  long first_like(long i) const { return i == 0 || i == twin ? 0 : 1 + (i - 1) % period; }
};

// Runs products of the same form as `p` on numbers of its own, to learn in which order the library adds.
// Since they repeat, a corner of the result shows the order, and the rest shows whether the library keeps to it.
// So a trial of a large form costs one product of the library's.
class OrderTrial {
  static long extent(Matrix x, long rows, long columns) {
    return (rows - 1) * x.row_stride + (columns - 1) * x.column_stride + 1;
  }
  Product p;
  const Repeating rows, columns, terms;
  Borrowed a, b, c, start, ours;
  unsigned state = 1;

  static float number(unsigned seed) {
    seed = (seed ^ seed >> 16) * 0x7feb352d, seed = (seed ^ seed >> 15) * 0x846ca68b;
    return int(seed ^ seed >> 16) * 0x1p-31f;
  }
  // The first row is positive and times `of_row`, and the first column is negative and times `of_column`, unless 1.
  void draw(Matrix x, Repeating down, Repeating across, float of_row, float of_column, float of_all = 1) {
    if (x.column_stride != 1) return draw(x.t(), across, down, -of_column, -of_row, of_all);
    auto shaped = [](float x, float by) { return by == 1 || by == -1 ? x : __builtin_fabsf(x) * by; };
    for (long i = 0; i < down.count; ++i) {
      float* row = (float*)x.at(i, 0);
      if (down.first_like(i) != i) {
        __builtin_memcpy(row, x.at(down.first_like(i), 0), 4 * across.count);
        continue;
      }
      const unsigned first = state += across.count;
      FOR(j, 0, across.kinds()) row[j] = number(first + j) * of_all;
      if (i == 0) FOR(j, 0, across.kinds()) row[j] = shaped(row[j], of_row);
      row[0] = shaped(row[0], -of_column);
      for (long j = across.kinds(); j < across.count; j += across.period)
        __builtin_memcpy(row + j, row + 1, 4 * least(across.period, across.count - j));
      row[across.twin] = row[0];
    }
  }
  // The magnitudes of a's first row, of b's first column, and of all of b. Only a few results underflow, since some
  // CPUs crawl through denormals. The very last is none of them, since the library may add it in an order of its own.
  struct Magnitudes {
    float of_row = 1, of_column = 1, of_b = 1;
  };
  void ask_library(Magnitudes small) {
    draw(p.a, rows, terms, small.of_row, 1), draw(p.b, terms, columns, 1, small.of_column, small.of_b);
    if (p.accumulate) draw({p.c, p.c_stride, 1}, rows, columns, small.of_row, small.of_column, small.of_b);
    for (long i = 0; p.accumulate && i < rows.kinds(); ++i)
      __builtin_memcpy(start.data + i * columns.kinds(), p.c + i * p.c_stride, 4 * columns.kinds());
    blas(p);
  }
  bool result_repeats() const {
    for (long i = 0; i < p.m; ++i) {
      const float *row = p.c + i * p.c_stride, *like = p.c + rows.first_like(i) * p.c_stride;
      if (like != row && __builtin_memcmp(row, like, 4 * p.n)) return false;
      for (long j = 0; like == row && j < p.n; ++j)
        if (__builtin_memcmp(row + j, row + columns.first_like(j), 4)) return false;
    }
    return true;
  }
  // On the first rows of the corner.
  bool agrees(Order order, long count) {
    Product part = p;
    part.m = count, part.n = part.c_stride = columns.kinds(), part.c = ours.data;
    if (p.accumulate) __builtin_memcpy(ours.data, start.data, 4 * count * part.n);
    multiply_picked(part, order);
    FOR(i, 0, count) if (__builtin_memcmp(ours.data + i * part.n, p.c + i * p.c_stride, 4 * part.n)) return false;
    return true;
  }

 public:
  // Unless the product accumulates, the trial writes to its c.
  explicit OrderTrial(const Product& like)
      : p(like), rows{p.m, 37, p.m - 1}, columns{p.n, 63, p.n > 1 ? p.n - 2 : 0}, terms{p.k, p.k, 0},
        a(extent(p.a, p.m, p.k)), b(extent(p.b, p.k, p.n)),
        c(p.accumulate ? extent({0, p.c_stride, 1}, p.m, p.n) : 1), start(rows.kinds() * columns.kinds()),
        ours(rows.kinds() * columns.kinds()) {
    p.a.data = a.data, p.b.data = b.data;
    if (p.accumulate) p.c = c.data;
  }

  // Its block is 0 if no order that `multiply` knows gives the library's bits.
  Order find() {
    Order orders[128];
    long count = 0;
    const long blocks[] = {p.k, 192, 384, 256, 128, 512, p.k / 2};  // after two halves, an odd term is a third block
    for (int i = 0; i < 7; ++i)
      for (int variant = 0; variant < 16 && blocks[i] && (i == 0 || blocks[i] < p.k); ++variant) {
        const Order order = {blocks[i], bool(variant & 2), bool(variant & 1), Order::Scaling(variant / 4)};
        if (!(order.even_end && i % 6 == 0) && !(order.onto_zero && p.accumulate) && !(order.scaling && p.scale == 1))
          orders[count++] = order;
      }
    // The first round has results of -0. Two orders can agree on a few results by chance, so a small form gets more.
    // Where there is a scale, denormal sums and a denormal factor come last.
    const Magnitudes minus_zero = {0x1p-90f, 0x1p-90f}, denormal[] = {{0x1p-68f, 1, 0x1p-68f}, {0x1p-130f}};
    const long rounds = least(pieces(2048, rows.kinds() * columns.kinds()), 64);
    for (long round = 0; round < rounds + (p.scale == 1 ? 0 : 2) && count; ++round) {
      ask_library(round == 0 ? minus_zero : round < rounds ? Magnitudes{} : denormal[round - rounds]);
      if (!result_repeats()) return {};
      long kept = 0;
      for (long i = 0; i < count; ++i)
        if (agrees(orders[i], 1) && agrees(orders[i], rows.kinds())) orders[kept++] = orders[i];
      count = kept;
    }
    return count ? orders[0] : Order{};
  }
};

// The trial is made once for each form. Both counts of threads belong to it: on Intel's CPUs, MKL cuts a product
// for all of torch's threads even inside a parallel loop, where only one is free, and the cut decides the order.
__attribute__((noinline)) inline Order order_of(const Product& p) {
  struct Known {
    long form[12];
    Order order;
    Known* next;
  };
  static thread_local Known* table[1024];
  const long form[] = {p.m, p.n, p.k, p.a.row_stride, p.a.column_stride, p.b.row_stride, p.b.column_stride,
                       p.c_stride, p.accumulate, __builtin_bit_cast(int, p.scale), free_threads(), all_threads()};
  unsigned long hash = 0;
  for (long each : form) hash = (hash + each) * 0x9e3779b97f4a7c15;
  Known** slot = &table[hash >> 54];
  while (*slot && __builtin_memcmp((*slot)->form, form, sizeof form)) slot = &(*slot)->next;
  if (!*slot) {
    *slot = new Known{{}, OrderTrial(p).find(), nullptr};
    __builtin_memcpy((*slot)->form, form, sizeof form);
  }
  return (*slot)->order;
}

// The kit's own product wherever a trial shows it to give the library's bits.
__attribute__((noinline)) inline void matmul(const Product& p) {
  Timed timed("matmul", p.m, p.k, p.n, 2.0 * p.m * p.n * p.k);
  const Order order = order_of(p);
  timed.note_order(order.block, order.even_end, order.onto_zero);
  order.block ? multiply(p, order) : blas(p);
}

// For a machine whose library is the faster one, as long as there is nothing to leave out.
inline void matmul_if_sparse(const Product& p) { is_sparse(p) ? matmul(p) : blas(p); }

// Only the first m rows, n columns and k terms, in the order that the whole of `p` has.
inline void multiply_corner(Product p, Order order, long m, long n, long k) {
  order.left_out = p.k - k, p.m = m, p.n = n, p.k = k;
  multiply(p, order);
}

// Products of bf16 matrices, with the bits of ATen's own loops. torch runs those on CPUs that have no bf16
// instructions. They add in float, and round once at the end.

struct Bf16Matrix {
  const bf16* data;
  long row_stride, column_stride;
};

enum class Bf16Order {
  CHAIN,  // one sum along k
  DEALT,  // terms are dealt out to four sums, and what is left over goes to the first
  TREE,   // 64 sums, which are then added in halves; both factors must lie along k
};

namespace bf16_parts {

// A dense float copy of a matrix, in the order of its memory.
inline Matrix widened(Bf16Matrix from, long rows, long columns, float* to) {
  const bool by_rows = from.column_stride == 1;
  const long lines = by_rows ? rows : columns, length = by_rows ? columns : rows;
  for (long line = 0; line < lines; ++line) {
    const bf16* start = from.data + line * (by_rows ? from.row_stride : from.column_stride);
    FOR(i, 0, length) to[line * length + i] = start[i];
  }
  return by_rows ? Matrix{to, length, 1} : Matrix{to, 1, length};
}

// The terms that are left over are multiplied and then added. That differs from an FMA only where a product
// leaves the range of floats, since it is otherwise exact.
inline void add_dealt(const Product& p, long sums) {
  const long each = p.k / sums;
  for (long sum = 0; sum < sums; ++sum) {
    const Matrix a = {p.a.at(0, sum), p.a.row_stride, sums * p.a.column_stride};
    const Matrix b = {p.b.at(sum, 0), sums * p.b.row_stride, p.b.column_stride};
    multiply({p.m, p.n, each, a, b, p.c, p.n, sum > 0}, {each});
    for (long term = each * sums; !sum && term < p.k; ++term)
      for (long row = 0; row < p.m; ++row)
        FOR(j, 0, p.n) p.c[row * p.n + j] += *p.a.at(row, term) * *p.b.at(term, j);
  }
}

inline float tree_dot(const float* a, const float* b, long size) {
  narrow::vec sums[8] = {}, rest = {};
  long i = 0;
  for (; i + 64 <= size; i += 64)
    UNROLLED(v, 8) sums[v] = narrow::fma(narrow::load(a + i + 8 * v), narrow::load(b + i + 8 * v), sums[v]);
  UNROLLED(level, 3) UNROLLED(v, 4 >> level) sums[v] += sums[v + (4 >> level)];
  if (i == size) return narrow::sum_lanes(sums[0]) + 0.0f;
  for (; i < size / 16 * 16; i += 8) rest = narrow::fma(narrow::load(a + i), narrow::load(b + i), rest);
  float sum = narrow::sum_lanes(sums[0]) + narrow::sum_lanes(rest);
  for (; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

inline void add_as_trees(const Product& p) {
  const long columns = pieces(4096, p.k);  // as many as stay in L1
  parallel(0, p.m, 16, [&](long first, long last) {
    for (long start = 0; start < p.n; start += columns)
      for (long row = first; row < last; ++row)
        for (long j = start, end = least(start + columns, p.n); j < end; ++j)
          p.c[row * p.n + j] = tree_dot(p.a.at(row, 0), p.b.at(0, j), p.k);
  });
}

}  // namespace bf16_parts

// c[m, n] = a[m, k] @ b[k, n] + bias[n]. One stride of each factor is 1, k is at least 4, and c is dense.
// The bias may be null.
__attribute__((noinline)) inline void bf16_matmul(long m, long n, long k, Bf16Matrix a, Bf16Matrix b, const bf16* bias,
                                                  bf16* c, Bf16Order order) {
  using namespace bf16_parts;
  Timed timed("matmul", m, k, n, 2.0 * m * n * k);
  const long a_size = pieces(m * k, 16) * 16, b_size = pieces(k * n, 16) * 16;
  Scratch scratch(4 * (a_size + b_size + m * n));
  const Matrix left = widened(a, m, k, scratch.at()), right = widened(b, k, n, scratch.at() + a_size);
  const Product p = {m, n, k, left, right, scratch.at() + a_size + b_size, n};
  if (order == Bf16Order::TREE) add_as_trees(p);
  else add_dealt(p, order == Bf16Order::DEALT ? 4 : 1);
  for (long row = 0; row < m; ++row)
    for (long j = 0; j < n; j += LANES) {
      const vec sum = load(p.c + row * n + j, n - j);
      store(c + row * n + j, bias ? load(bias + j, n - j) + sum : sum, n - j);
    }
}

// ATen's flash attention for CPUs, on floats, with its blocks and its order.

// A tensor of [batch, head, position, ...], whose last stride is 1.
struct Heads {
  const float* data;
  long batch_stride, head_stride, stride;
  float* at(long batch, long head, long position) const {
    return (float*)data + batch * batch_stride + head * head_stride + position * stride;
  }
  Matrix from(long batch, long head, long position) const { return {at(batch, head, position), stride, 1}; }
};

struct Attention {
  long batches, heads, kv_heads, queries, keys, size;
  float scale;
  bool causal;
  Heads q, k, v, out, logsumexp;
  Heads mask = {};

  double product_flops() const { return 2.0 * batches * heads * queries * keys * size; }
  long query_block() const { return least(queries >= 768 ? 256 : queries >= 192 ? 64 : 32, queries); }
  long key_block() const { return least(512, keys); }
  long keys_seen_before(long query) const { return causal ? least(query, keys) : keys; }
  // Of the `count` keys from `key` on, how many any of `rows` queries from `query` on sees, in whole vectors.
  long keys_used(long batch, long head, long query, long rows, long key, long count) const {
    const long seen = least(pieces(keys_seen_before(query + rows) - key, LANES) * LANES, count);
    long used = mask.data ? least(LANES, seen) : seen;
    for (long r = rows - 1; r >= 0 && used < seen; --r) {
      const float* row = mask.at(batch, head, query + r) + key;
      long j = (seen - 1) / LANES * LANES;
      while (j >= used && !any_lane((load(row + j, seen - j) != splat(-INF)) & (lane_numbers() < int(seen - j))))
        j -= LANES;
      if (j >= used) used = least(j + LANES, seen);
    }
    return used;
  }

  // Folds the bits of a matrix of `size` columns into a vector.
  template <class Fold> ivec scan(Matrix x, long rows, Fold fold) const {
    ivec found = {};
    long j = 0;
    for (; j + LANES <= size; j += LANES)
      _Pragma("GCC unroll 4") for (long row = 0; row < rows; ++row) found = fold(found, (ivec)load(x.at(row, 0) + j));
    for (long row = 0; j < size && row < rows; ++row) found = fold(found, (ivec)load(x.at(row, 0) + j, size - j));
    return found;
  }
  static bool any_lane(ivec x) { return sum_lanes(__builtin_convertvector(x, vec)) != 0; }
  // Below 2^40, so that no product overflows.
  __attribute__((noinline)) bool is_tame(Matrix x, long rows) const {
    auto largest = [](ivec top, ivec bits) { return bits &= 0x7fffffff, bits > top ? bits : top; };
    return !any_lane(scan(x, rows, largest) >= (127 + 40) << 23);
  }
  __attribute__((noinline)) bool has_minus_zero(Matrix x, long rows) const {
    return any_lane(scan(x, rows, [](ivec low, ivec bits) { return bits < low ? bits : low; }) == int(0x80000000));
  }
  // ATen multiplies the keys that causality or a -inf in the mask hides by zeros. Among finite numbers, all that those
  // terms can do is turn a -0 into 0. So a first pass leaves them out, and is repeated in full if a result is -0.
  bool may_trim(long batch, long head) const {
    if (!(causal || mask.data) || queries <= query_block() || !(scale > 0 && scale < 1e6f)) return false;
    auto is_tame_for_keys = [&](Heads x) { return is_tame(x.from(batch, head / (heads / kv_heads), 0), keys); };
    return is_tame(q.from(batch, head, 0), queries) && is_tame_for_keys(k) && is_tame_for_keys(v);
  }
};

// The rows that the next head will need, from `position` on, of PAIRS tensors that are like q and as many like k.
// They are asked for one by one while this head is computed. To ask for an address outside a tensor does no harm.
template <int PAIRS> class NextHead {
  Matrix tensors[2 * PAIRS];
  long size;

 public:
  NextHead(const Attention& a, long batch, long head, long position, const Heads (&like_q)[PAIRS],
           const Heads (&like_k)[PAIRS])
      : size(a.size) {
    if (++head == a.heads) ++batch, head = 0;
    UNROLLED(i, PAIRS) tensors[i] = like_q[i].from(batch, head, position);
    UNROLLED(i, PAIRS) tensors[PAIRS + i] = like_k[i].from(batch, head / (a.heads / a.kv_heads), position);
  }
  void fetch(long row) const {
    for (long j = 0; j < size; j += 16) UNROLLED(i, 2 * PAIRS) __builtin_prefetch(tensors[i].at(row, 0) + j, 0, 2);
  }
};

// Turns a row's first `seen` scores into exp(score - top), and the others into 0, where top is the highest score
// so far. Returns by how much the earlier blocks shrink under the new top.
inline float softmax_block(float* row, long count, long seen, float scale, const float* mask, float& top, float& sum) {
  vec tops = splat(-INF), sums = {};
  for (long j = 0; j < count; j += LANES) {
    vec score = lane_numbers() < int(seen - j) ? load(row + j, count - j) : splat(-INF);
    score = mask ? fma(score, splat(scale), load(mask + j, count - j)) : score * scale;
    store(row + j, score, count - j);
    tops = maximum(tops, lane_numbers() < int(count - j) ? score : splat(-INF));
  }
  const float found = fold_lanes(tops, maximum), new_top = top > found ? top : found;
  if (new_top == -INF) return __builtin_memset(row, 0, 4 * count), 1;
  long j = 0;
  for (; j + LANES <= count; j += LANES) {
    const vec weight = j >= seen && !mask && new_top == new_top ? vec{} : rough_exp(load(row + j) - new_top);
    store(row + j, weight), sums += weight;
  }
  float added = sum_lanes(sums);
  for (; j < count; ++j) added += row[j] = __builtin_exp(row[j] - new_top);  // as a double
  const float shrink = top == -INF && new_top == new_top ? 0 : __builtin_expf(top - new_top);
  sum = __builtin_fmaf(shrink, sum, added), top = new_top;
  return shrink;
}

// The same for all rows of a block that may be trimmed, whose scores are finite. Row r sees `seen` + r of the `used`
// scores, which are whole vectors. Each pass takes all rows, so that none waits for the fold of its own lanes.
inline void tame_softmax(float* scores, long rows, long stride, long used, long seen, float scale, float* tops,
                         float* sums, float* shrinks, const NextHead<2>& next) {
  for (long r = 0; r < rows; ++r) {
    float* row = scores + r * stride;
    const long count = least(seen + r, used), last = (count - 1) / LANES * LANES;
    auto higher = [](vec a, vec b) { return a > b ? a : b; };
    vec top = lane_numbers() < int(count - last) ? load(row + last) : splat(-INF);
    store(row + last, top);
    for (long j = 0; j < last; j += LANES) top = higher(top, load(row + j));
    const float found = fold_lanes(top, higher) * scale, before = tops[r];
    tops[r] = before > found ? before : found, shrinks[r] = before == -INF ? 0 : __builtin_expf(before - tops[r]);
  }
  for (long r = 0; r < rows; ++r) {
    float* row = scores + r * stride;
    const vec top = splat(tops[r]);
    next.fetch(r);
    vec added = {};
    long j = 0;
    for (const long count = least(seen + r, used); j < count; j += LANES) {
      const vec weight = rough_exp(load(row + j) * scale - top);
      store(row + j, weight), added += weight;
    }
    for (; j < used; j += LANES) store(row + j, vec{});
    sums[r] = __builtin_fmaf(shrinks[r], sums[r], sum_lanes(added));
  }
}

// A product of which only a corner is wanted, if keys are trimmed.
struct Trimmable {
  Product whole;
  Order order;
  Trimmable(const Product& p, bool trims) : whole(p), order(trims ? order_of(p) : Order{}) {}
  void run(long m, long n, long k) const { order.block ? multiply_corner(whole, order, m, n, k) : matmul(whole); }
};
template <class... Products> bool are_known(const Products&... each) { return (each.order.block && ...); }

// One block of queries.
inline void attend(const Attention& a, long batch, long head, long query, bool trims) {
  const long rows = least(a.query_block(), a.queries - query), kv_head = head / (a.heads / a.kv_heads);
  const long scores_size = pieces(a.query_block() * a.key_block(), 16) * 16;
  Scratch scratch(4 * (scores_size + rows * (a.size + 3)));
  float *scores = scratch.at(), *mixed = scores + scores_size, *tops = mixed + rows * a.size, *sums = tops + rows;
  float* shrinks = sums + rows;
  const NextHead<2> next(a, batch, head, query, {a.q, a.out}, {a.k, a.v});
  FOR(r, 0, rows) tops[r] = -INF, sums[r] = 0;
  for (long key = 0; key < a.keys_seen_before(query + rows); key += a.key_block()) {
    const long count = least(a.key_block(), a.keys - key);
    const Matrix q = a.q.from(batch, head, query), k = a.k.from(batch, kv_head, key), v = a.v.from(batch, kv_head, key);
    const Trimmable scoring({rows, count, a.size, q, k.t(), scores, count}, trims);
    const Trimmable mixing({rows, a.size, count, {scores, count, 1}, v, mixed, a.size, key > 0}, trims);
    const long used = are_known(scoring, mixing) ? a.keys_used(batch, head, query, rows, key, count) : count;
    scoring.run(rows, used, a.size);
    if (trims && !a.mask.data && used % LANES == 0) {
      tame_softmax(scores, rows, count, used, query + 1 - key, a.scale, tops, sums, shrinks, next);
    } else {
      for (long r = 0; r < rows; ++r) {
        const long seen = a.keys_seen_before(query + r + 1) - key;
        const float* mask = a.mask.data ? a.mask.at(batch, head, query + r) + key : nullptr;
        shrinks[r] = softmax_block(scores + r * count, used, seen, a.scale, mask, tops[r], sums[r]);
      }
    }
    for (long r = 0; key && r < rows; ++r) FOR(j, 0, a.size) mixed[r * a.size + j] *= shrinks[r];
    mixing.run(rows, a.size, used);
  }
  for (long r = 0; r < rows; ++r) {
    const float sum = sums[r] == 0 ? 1 : sums[r], reciprocal = 1 / sum;
    float* out = a.out.at(batch, head, query + r);
    for (long j = 0; j < a.size; j += LANES)
      store(out + j, load(mixed + r * a.size + j, a.size - j) * reciprocal, a.size - j);
    *a.logsumexp.at(batch, head, query + r) = (tops[r] == -INF ? 0 : tops[r]) + __builtin_logf(sum);
  }
}

inline void attention(const Attention& a) {
  Timed timed("attention", a.batches * a.heads, a.queries, a.size, 2 * a.product_flops());
  const long blocks = pieces(a.queries, a.query_block());
  parallel(0, a.batches * a.heads * blocks, 1, [&](long first, long last) {
    bool trims = false;
    for (long task = first; task < last; ++task) {
      const long batch = task / blocks / a.heads, head = task / blocks % a.heads;
      const long query = task % blocks * a.query_block();
      if (task == first || !query) trims = a.may_trim(batch, head);
      attend(a, batch, head, query, trims);
      const long rows = least(a.query_block(), a.queries - query);
      if (trims && a.has_minus_zero(a.out.from(batch, head, query), rows)) attend(a, batch, head, query, false);
    }
  });
}

struct AttentionGrads {
  Heads out, q, k, v;
};

inline float dot(const float* x, const float* y, long size) {
  vec sums = load(x, size) * load(y, size);
  if (size < LANES) {
    for (long j = 1; j < size; ++j) sums[0] += sums[j];
    return sums[0];
  }
  for (long j = LANES; j < size; j += LANES)
    sums = lane_numbers() < int(size - j) ? sums + load(x + j, size - j) * load(y + j, size - j) : sums;
  return sum_lanes(sums);
}

// Turns a row's scores into the softmax's weights again, and the gradients of those into the gradients of the scores.
inline void softmax_slopes(float* weights, float* slopes, long count, long seen, const float* mask, float logsumexp,
                           float mean) {
  auto finish = [=](long j, long left, vec weight) __attribute__((always_inline)) {
    store(weights + j, weight, left), store(slopes + j, weight * (load(slopes + j, left) - mean), left);
  };
  long j = 0;
  for (; !mask && j + LANES <= seen; j += LANES) finish(j, LANES, sleef_exp(load(weights + j) - logsumexp));
  for (; j < seen; j += LANES) {
    vec score = load(weights + j, count - j);
    if (mask) score += load(mask + j, count - j);
    finish(j, count - j, lane_numbers() < int(seen - j) ? sleef_exp(score - logsumexp) : vec{});
  }
  for (; j < count; j += LANES) finish(j, count - j, vec{});
}

// One block of queries adds its share to all three gradients.
inline void attend_backward(const Attention& a, const AttentionGrads& grad, long batch, long head, long query,
                            bool trims) {
  const long rows = least(a.query_block(), a.queries - query), kv_head = head / (a.heads / a.kv_heads);
  const long scores_size = pieces(a.query_block() * a.key_block(), 16) * 16;
  Scratch scratch(4 * (2 * scores_size + rows));
  float *weights = scratch.at(), *slopes = weights + scores_size, *means = slopes + scores_size;
  const Matrix q = a.q.from(batch, head, query), grad_out = grad.out.from(batch, head, query);
  const NextHead<4> next(a, batch, head, query, {a.q, a.out, grad.q, grad.out}, {a.k, a.v, grad.k, grad.v});
  // A hidden key's weight is exp(-inf - logsumexp), which must be 0.
  for (long r = 0; a.mask.data && r < rows; ++r) trims &= *a.logsumexp.at(batch, head, query + r) > -INF;
  for (long r = 0; r < rows; ++r) means[r] = dot(grad_out.at(r, 0), a.out.at(batch, head, query + r), a.size);
  for (long key = 0; key < a.keys_seen_before(query + rows); key += a.key_block()) {
    const long count = least(a.key_block(), a.keys - key);
    const Matrix k = a.k.from(batch, kv_head, key), by_weights = {weights, count, 1}, by_slopes = {slopes, count, 1};
    float *grad_k = grad.k.at(batch, kv_head, key), *grad_v = grad.v.at(batch, kv_head, key);
    float* grad_q = grad.q.at(batch, head, query);
    const Trimmable scoring({rows, count, a.size, q, k.t(), weights, count, false, a.scale}, trims);
    const Trimmable sloping({rows, count, a.size, grad_out, a.v.from(batch, kv_head, key).t(), slopes, count}, trims);
    const Trimmable to_v({count, a.size, rows, by_weights.t(), grad_out, grad_v, grad.v.stride, true}, trims);
    const Trimmable to_q({rows, a.size, count, by_slopes, k, grad_q, grad.q.stride, true, a.scale}, trims);
    const Trimmable to_k({count, a.size, rows, by_slopes.t(), q, grad_k, grad.k.stride, true, a.scale}, trims);
    const bool is_known = are_known(scoring, sloping, to_v, to_q, to_k);
    const long used = is_known ? a.keys_used(batch, head, query, rows, key, count) : count;
    scoring.run(rows, used, a.size);
    sloping.run(rows, used, a.size);
    for (long r = 0; r < rows; ++r) {
      const long seen = least(a.keys_seen_before(query + r + 1) - key, used);
      const float* mask = a.mask.data ? a.mask.at(batch, head, query + r) + key : nullptr;
      const float logsumexp = *a.logsumexp.at(batch, head, query + r);
      next.fetch(r);
      softmax_slopes(weights + r * count, slopes + r * count, used, seen, mask, logsumexp, means[r]);
    }
    to_v.run(used, a.size, rows);
    to_q.run(rows, a.size, used);
    to_k.run(used, a.size, rows);
  }
}

// The gradients of one head of k and v, and of the heads of q that share it. False if trimming has left a -0.
inline bool attend_group_backward(const Attention& a, const AttentionGrads& grad, long batch, long kv_head,
                                  bool may_trim) {
  auto clear = [&](Heads x, long head, long positions) {
    for (long j = 0; j < a.size; j += LANES)
      for (long row = 0; row < positions; ++row) store(x.at(batch, head, row) + j, vec{}, a.size - j);
  };
  clear(grad.k, kv_head, a.keys), clear(grad.v, kv_head, a.keys);
  const long group = a.heads / a.kv_heads;
  bool has_trimmed = false;
  for (long head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    auto is_tame = [&](Heads x) { return a.is_tame(x.from(batch, head, 0), a.queries); };
    const bool trims = may_trim && a.may_trim(batch, head) && is_tame(a.out) && is_tame(grad.out);
    clear(grad.q, head, a.queries);
    for (long query = 0; query < a.queries; query += a.query_block())
      attend_backward(a, grad, batch, head, query, trims);
    if (trims && a.has_minus_zero(grad.q.from(batch, head, 0), a.queries)) return false;
    has_trimmed |= trims;
  }
  auto has_minus_zero = [&](Heads x) { return a.has_minus_zero(x.from(batch, kv_head, 0), a.keys); };
  return !has_trimmed || !(has_minus_zero(grad.k) || has_minus_zero(grad.v));
}

inline void attention_backward(const Attention& a, const AttentionGrads& grad) {
  Timed timed("attention_backward", a.batches * a.heads, a.queries, a.size, 5 * a.product_flops());
  parallel(0, a.batches * a.kv_heads, 1, [&](long first, long last) {
    for (long task = first; task < last; ++task) {
      const long batch = task / a.kv_heads, kv_head = task % a.kv_heads;
      if (!attend_group_backward(a, grad, batch, kv_head, true)) attend_group_backward(a, grad, batch, kv_head, false);
    }
  });
}

#pragma GCC visibility pop
