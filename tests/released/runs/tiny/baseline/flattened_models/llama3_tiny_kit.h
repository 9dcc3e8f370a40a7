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
#define FOR(i, begin, end) _Pragma("GCC ivdep") for (long i = (begin); i < (end); ++i)
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); ++i)

inline long least(long a, long b) { return a < b ? a : b; }
inline long pieces(long count, long size) { return (count + size - 1) / size; }
template <class T> inline T square(T x) { return x * x; }
template <class T> inline T cube(T x) { return x * x * x; }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
inline double rsqrt(double x) { return 1 / __builtin_sqrt(x); }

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

// How many threads may work on what is started from here.
inline long free_threads() {
  static auto* count = torch_symbol<int(unsigned*)>("torch_get_num_threads");
  static auto* is_nested = torch_symbol<int()>("omp_in_parallel");
  unsigned threads = 1;
  if (count && !(is_nested && is_nested())) count(&threads);
  return threads;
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

inline struct {
  Lap laps[256];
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
  Timed(const char* name, long a, long b = 0, long c = 0, double flops = 0) {
    if (!stopwatch.is_on || !may_start) return;
    auto is_ours = [&](Lap& x) { return x.name == name && x.shape[0] == a && x.shape[1] == b && x.shape[2] == c; };
    for (lap = stopwatch.laps; lap < stopwatch.laps + stopwatch.count && !is_ours(*lap);) ++lap;
    if (lap == stopwatch.laps + 256) --lap;
    else if (lap == stopwatch.laps + stopwatch.count) *lap = {name, {a, b, c}}, ++stopwatch.count;
    may_start = false, ++lap->calls, lap->flops += flops, lap->seconds -= now();
  }
  Timed(const Timed&) = delete;
  ~Timed() {
    if (lap) lap->seconds += now(), may_start = true;
  }
};

// Turns it on or off, and gives the laps since the last call.
extern "C" __attribute__((visibility("default"))) long switch_stopwatch(bool on, Lap** laps) {
  const long count = stopwatch.count;
  *laps = stopwatch.laps, stopwatch.count = 0, stopwatch.is_on = Timed::may_start = on;
  return count;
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

inline void transpose(vec (&rows)[LANES]) {
  const ivec zip = (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES;
  UNROLLED(round, __builtin_ctz(LANES)) {
    vec zipped[LANES];
    UNROLLED(i, LANES) zipped[i] = shuffle(rows[i / 2], rows[i / 2 + LANES / 2], zip + i % 2 * (LANES / 2));
    UNROLLED(i, LANES) rows[i] = zipped[i];
  }
}

// The exp of ATen's vector loops. Their scalar tails call libm's, which is __builtin_expf.
inline vec sleef_exp(vec x) {
  static auto* exported = torch_symbol<vec(vec)>(SLEEF("exp"));
  if (exported) return exported(x);
  UNROLLED(lane, LANES) x[lane] = __builtin_expf(x[lane]);
  return x;
}

// The rougher exp of attention's forward pass: 2^n, times a polynomial of degree 5 in what is left of x.
inline vec rough_exp(vec x) {
  const float lowest = -0x1.5d58ap+6f, highest = 0x1.62e43p+6f, ln_2 = 0x1.62e43p-1f, log2_e = 0x1.715476p+0f;
  const float coefficients[] = {0.00828929059f, 0.0418978221f, 0.166676521f, 0.499991506f, 0.999999701f, 1};
  vec bounded = x < highest ? x : splat(highest);
  bounded = bounded > lowest ? bounded : splat(lowest);
  vec exponent = fma(bounded, splat(log2_e), splat(0.5f));
  ivec n = __builtin_convertvector(exponent, ivec);
  n += __builtin_convertvector(n, vec) > exponent;  // true is -1, so this rounds down
  vec rest = fma(__builtin_convertvector(n, vec), splat(-ln_2), bounded), series = splat(coefficients[0]);
  UNROLLED(term, 5) series = fma(series, rest, splat(coefficients[term + 1]));
  vec half_power = x < lowest ? vec{} : (vec)((n + 126) << 23);  // 2^128 itself is no float
  return series * half_power * 2;
}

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
// one. The two use different exps, so the place of an element decides its bits.
template <class Vector, class Scalar> void elementwise(long size, long stride, Vector vector, Scalar scalar) {
  parallel(0, size, 32768, [=](long first, long last) {
    const long tail = last - (last - first) % stride;
    for (long i = first; i < tail; i += LANES) vector(i);
    for (long i = tail; i < last; ++i) scalar(i);
  });
}

inline void silu(const float* x, float* y, long size, long stride) {
  Timed timed("silu", size);
  elementwise(
      size, stride, [=](long i) { store(y + i, load(x + i) / (1 + sleef_exp(-load(x + i)))); },
      [=](long i) { y[i] = x[i] / (1 + __builtin_expf(-x[i])); });
}

inline void silu_backward(const float* grad, const float* x, float* y, long size, long stride) {
  Timed timed("silu_backward", size);
  auto vector = [=](long i) {
    vec sigmoid = 1 / (1 + sleef_exp(-load(x + i)));
    store(y + i, load(grad + i) * sigmoid * fma(load(x + i), 1 - sigmoid, splat(1)));
  };
  elementwise(size, stride, vector, [=](long i) {
    float sigmoid = 1 / (1 + __builtin_expf(-x[i]));
    y[i] = grad[i] * sigmoid * __builtin_fmaf(x[i], 1 - sigmoid, 1);
  });
}

// A matrix product in which each result is a chain of FMAs along k, in a stated order.

struct Matrix {
  const float* data;
  long row_stride, column_stride;
  const float* at(long row, long column) const { return data + row * row_stride + column * column_stride; }
  Matrix t() const { return {data, column_stride, row_stride}; }
};

// c[m, n] = scale * a[m, k] @ b[k, n], added to what c holds if `accumulate`.
struct Product {
  long m, n, k;
  Matrix a, b;
  float* c;
  long c_stride;
  bool accumulate = false;
  float scale = 1;
};

// What decides a product's bits. The chain starts anew every `block` terms, and each block is added to c.
struct Order {
  enum Scaling { AFTER, FUSED, ON_A, ON_B };
  long block;
  bool even_end;   // the last two blocks are of one length
  bool onto_zero;  // c starts as 0, which turns a result of -0 into 0
  Scaling scaling;
  long left_out = 0;  // terms after the last that are skipped, but still decide where blocks end
  long length(long left) const {
    const long all = left + left_out;
    return least(left, all <= block ? all : even_end && all < 2 * block ? all / 2 : block);
  }
};

constexpr int PANEL = LANES == 16 ? 4 : 2;  // as many vectors as leave six rows of sums in registers

// p.n is at most VECTORS vectors, and p.b has whole vectors in its rows.
template <int ROWS, int VECTORS> inline void tile(const Product& p, long row, Order order) {
  vec sums[ROWS][VECTORS] = {};
  const float *a = p.a.at(row, 0), *b = p.b.data;
  const long a_rows = p.a.row_stride, a_step = p.a.column_stride, b_step = p.b.row_stride;
  for (long left = p.k; left; --left, a += a_step, b += b_step) {
    vec terms[VECTORS];
    UNROLLED(v, VECTORS) terms[v] = load(b + v * LANES);
    UNROLLED(r, ROWS) {
      const vec factor = splat(a[r * a_rows]);
      UNROLLED(v, VECTORS) sums[r][v] = fma(factor, terms[v], sums[r][v]);
    }
  }
  float* const c = p.c + row * p.c_stride;
  const long c_stride = p.c_stride;
  const vec scale = splat(p.scale);
  auto finish = [&](auto result) {
    UNROLLED(r, ROWS) UNROLLED(v, VECTORS) {
      float* to = c + r * c_stride + v * LANES;
      store(to, result(sums[r][v], to));
    }
  };
  const vec zero = splat(order.onto_zero ? 0.0f : -0.0f);  // adding -0 changes nothing
  if (order.scaling == Order::FUSED && p.accumulate) finish([&](vec sum, float* to) { return fma(sum, scale, load(to)); });
  else if (order.scaling == Order::FUSED) finish([&](vec sum, float*) { return fma(sum, scale, zero); });
  else if (p.accumulate) finish([&](vec sum, float* to) { return sum * scale + load(to); });
  else finish([&](vec sum, float*) { return sum * scale + zero; });
}

template <int VECTORS> __attribute__((noinline)) void tiles(const Product& p, Order order) {
  constexpr int ROWS = VECTORS > PANEL / 2 ? 6 : 8;
  long row = 0;
  // Eight rows that are left go faster as four and four than as six, one and one.
  for (; row + ROWS <= p.m && (ROWS == 8 || p.m - row != 8); row += ROWS) tile<ROWS, VECTORS>(p, row, order);
  for (; row + 4 <= p.m; row += 4) tile<4, VECTORS>(p, row, order);
  for (; row < p.m; ++row) tile<1, VECTORS>(p, row, order);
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

// One block of terms, for one panel of columns. `room` holds the packed b, and c if that ends within a vector.
inline void multiply_panel(Product p, int vectors, Order order, float* room) {
  const long width = vectors * LANES;
  const bool is_ragged = p.n < width, scales_b = order.scaling == Order::ON_B && p.scale != 1;
  const bool is_spread = p.b.row_stride > 2 * PANEL * LANES && p.m > 12;  // its rows would push each other out of L1
  if (p.b.column_stride != 1 || is_ragged || scales_b || is_spread) {
    pack(p.b, p.k, p.n, scales_b ? p.scale : 1, room, width);
    p.b = {room, width, 1};
    if (scales_b) p.scale = 1;
  }
  const Product whole = p;
  if (is_ragged) {
    p.c = room + p.k * width, p.c_stride = width;
    if (p.accumulate) pack({whole.c, whole.c_stride, 1}, p.m, p.n, 1, p.c, width);
  }
  (vectors == PANEL ? tiles<PANEL> : vectors == 2 ? tiles<2> : tiles<1>)(p, order);
  for (long row = 0; is_ragged && row < p.m; ++row) store(whole.c + row * whole.c_stride, load(p.c + row * width), p.n);
}

inline void multiply_here(Product p, Order order) {
  const long packed = least(order.block, p.k) * PANEL * LANES + p.m * LANES, a_width = pieces(p.k, LANES) * LANES;
  const bool scales_a = order.scaling == Order::ON_A && p.scale != 1;
  Scratch room(4 * (packed + scales_a * p.m * a_width));
  if (scales_a) {
    pack(p.a, p.m, p.k, p.scale, room.at(4 * packed), a_width);
    p.a = {room.at(4 * packed), a_width, 1}, p.scale = 1;
  }
  for (long column = 0, vectors; column < p.n; column += vectors * LANES) {
    for (vectors = PANEL; vectors > 1 && column + vectors * LANES > p.n;) vectors /= 2;
    Product part = p;
    part.n = least(vectors * LANES, p.n - column), part.c += column;
    for (long term = 0; term < p.k; term += part.k, part.accumulate = true) {
      part.k = order.length(p.k - term), part.a.data = p.a.at(0, term), part.b.data = p.b.at(term, column);
      multiply_panel(part, vectors, order, room.at());
    }
  }
}

// Threads take panels of columns, or rows if there are too few panels. Neither changes a result's order.
inline void multiply(const Product& p, Order order) {
  const long threads = p.m * p.n * p.k < 1 << 18 ? 1 : free_threads(), panels = pieces(p.n, PANEL * LANES);
  if (threads == 1) return multiply_here(p, order);
  const bool by_panels = panels % threads == 0 || panels > 4 * threads;
  parallel(0, by_panels ? panels : p.m, 1, [&](long first, long last) {
    Product part = p;
    if (by_panels) {
      first *= PANEL * LANES;
      part.n = least(last * PANEL * LANES, p.n) - first, part.b.data = p.b.at(0, first), part.c += first;
    } else {
      part.m = last - first, part.a.data = p.a.at(first, 0), part.c += first * p.c_stride;
    }
    multiply_here(part, order);
  });
}

// Matrix products with the bits of torch's BLAS.

// The library itself, called as ATen calls it. One stride of each matrix must be 1.
inline void blas(const Product& p) {
  Timed timed("blas", p.m, p.k, p.n, 2.0 * p.m * p.n * p.k);
  using Int = const int&;
  static auto* sgemm = torch_symbol<void(const char*, const char*, Int, Int, Int, const float&, const float*, Int,
                                         const float*, Int, const float&, float*, Int)>("sgemm_");
  auto form = [](Matrix x) { return x.column_stride == 1 ? "n" : "t"; };
  auto lead = [](Matrix x) { return int(x.column_stride == 1 ? x.row_stride : x.column_stride); };
  if (!sgemm) return multiply(p, {p.k});
  // Its matrices are column-major, so it is asked for the transposed product.
  sgemm(form(p.b), form(p.a), p.n, p.m, p.k, p.scale, p.b.data, lead(p.b), p.a.data, lead(p.a), p.accumulate, p.c,
        p.c_stride);
}

// Runs products of the same form as `p` on numbers of its own, to learn in which order the library adds.
class OrderTrial {
  static long extent(Matrix x, long rows, long columns) {
    return pieces((rows - 1) * x.row_stride + (columns - 1) * x.column_stride + 1, 16) * 16;
  }
  Product p;
  const long a_size, b_size, c_size;
  float *a, *b, *start, *theirs, *ours;
  unsigned state = 1;

  void draw(float* x, long size, float magnitude) {
    for (long i = 0; i < size; ++i) x[i] = int(state = state * 1664525 + 1013904223) * 0x1p-31f * magnitude;
  }
  bool agrees(Order order) {
    __builtin_memcpy(p.c = ours, start, 4 * c_size);
    multiply(p, order);
    return !__builtin_memcmp(ours, theirs, 4 * c_size);
  }
  // Where a is small its inner rows are zero, since some CPUs crawl through denormals.
  void ask_library(float of_a, float of_b) {
    draw(a, a_size, of_a), draw(b, b_size, of_b), draw(start, c_size, of_a * of_b);
    for (long row = 1; of_a < 1 && row < p.m - 1; ++row) FOR(term, 0, p.k) *(float*)p.a.at(row, term) = 0;
    if (of_a * of_b == 0) {  // make each term of those rows -0
      FOR(i, 0, a_size) a[i] = __builtin_fabsf(a[i]);
      FOR(i, 0, b_size) b[i] = -__builtin_fabsf(b[i]);
    }
    __builtin_memcpy(p.c = theirs, start, 4 * c_size);
    blas(p);
  }

 public:
  explicit OrderTrial(const Product& like)
      : p(like), a_size(extent(p.a, p.m, p.k)), b_size(extent(p.b, p.k, p.n)),
        c_size(extent({0, p.c_stride, 1}, p.m, p.n)) {
    p.a.data = a = (float*)aligned_alloc(64, 4 * (a_size + b_size + 3 * c_size));
    if (!a) abort();
    p.b.data = b = a + a_size, start = b + b_size, theirs = start + c_size, ours = theirs + c_size;
  }
  OrderTrial(const OrderTrial&) = delete;
  ~OrderTrial() { free(a); }

  // Its block is 0 if no order that `multiply` knows gives the library's bits.
  Order find() {
    Order orders[128];
    long count = 0;
    const long blocks[] = {p.k, 192, 384, 256, 128, 512};
    for (int i = 0; i < 6; ++i)
      for (int variant = 0; variant < 16 && (i == 0 || blocks[i] < p.k); ++variant) {
        const Order order = {blocks[i], bool(variant & 2), bool(variant & 1), Order::Scaling(variant / 4)};
        if (!(order.even_end && i == 0) && !(order.onto_zero && p.accumulate) && !(order.scaling && p.scale == 1))
          orders[count++] = order;
      }
    // Two orders can agree on a few results by chance. Then come zeros, denormal sums and a denormal factor.
    const float small[][2] = {{0x1p-90f, 0x1p-90f}, {0x1p-68f, 0x1p-68f}, {0x1p-130f, 1}};
    const long rounds = least(pieces(2048, p.m * p.n), 64);
    for (long round = 0; round < rounds + (p.scale == 1 ? 1 : 3) && count; ++round) {
      round < rounds ? ask_library(1, 1) : ask_library(small[round - rounds][0], small[round - rounds][1]);
      long kept = 0;
      for (long i = 0; i < count; ++i)
        if (agrees(orders[i])) orders[kept++] = orders[i];
      count = kept;
    }
    return count ? orders[0] : Order{};
  }
};

// The trial is made once for each form.
__attribute__((noinline)) inline Order order_of(const Product& p) {
  struct Known {
    long form[11];
    Order order;
    Known* next;
  };
  static thread_local Known* table[64];
  const long form[] = {p.m, p.n, p.k, p.a.row_stride, p.a.column_stride, p.b.row_stride, p.b.column_stride,
                       p.c_stride, p.accumulate, __builtin_bit_cast(int, p.scale), free_threads()};
  unsigned long hash = 0;
  for (long each : form) hash = (hash + each) * 0x9e3779b97f4a7c15;
  Known** slot = &table[hash >> 58];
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
  order.block ? multiply(p, order) : blas(p);
}

// Only the first m rows, n columns and k terms. If that is less than all, the order of `p` must be known.
inline void matmul_corner(Product p, long m, long n, long k) {
  if (m == p.m && n == p.n && k == p.k) return matmul(p);
  Order order = order_of(p);
  order.left_out = p.k - k, p.m = m, p.n = n, p.k = k;
  multiply(p, order);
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
  // Of the `count` keys from `key` on, how many any query before `query` sees, in whole vectors.
  long keys_used(long query, long key, long count) const {
    return least(pieces(keys_seen_before(query) - key, LANES) * LANES, count);
  }

  template <class Test> bool any(Heads x, long x_heads, long positions, Test test) const {
    ivec found = {};
    for (long batch = 0; batch < batches; ++batch)
      for (long position = 0; position < positions; ++position)
        for (long head = 0; head < x_heads; ++head)
          for (long j = 0; j < size; j += LANES) found |= test((ivec)load(x.at(batch, head, position) + j, size - j));
    return sum_lanes(__builtin_convertvector(found, vec)) != 0;
  }
  bool is_tame(Heads x, long x_heads, long positions) const {  // below 2^40, so that no product overflows
    return !any(x, x_heads, positions, [](ivec bits) { return (bits & 0x7fffffff) >= (127 + 40) << 23; });
  }
  bool has_minus_zero(Heads x, long x_heads, long positions) const {
    return any(x, x_heads, positions, [](ivec bits) { return bits == int(0x80000000); });
  }
  // ATen multiplies the keys that causality hides by zeros. Among finite numbers, all that those terms can do is
  // turn a -0 into 0. So a first pass leaves them out, and is repeated in full if a result is -0.
  bool may_trim() const {
    if (!causal || mask.data || queries <= query_block() || !(scale > 0 && scale < 1e6f)) return false;
    return is_tame(q, heads, queries) && is_tame(k, kv_heads, keys) && is_tame(v, kv_heads, keys);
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

template <class... Products> bool are_known(const Products&... each) { return (order_of(each).block && ...); }

// One block of queries.
inline void attend(const Attention& a, long batch, long head, long query, bool trims) {
  const long rows = least(a.query_block(), a.queries - query), kv_head = head / (a.heads / a.kv_heads);
  const long scores_size = pieces(a.query_block() * a.key_block(), 16) * 16;
  Scratch scratch(4 * (scores_size + rows * (a.size + 2)));
  float *scores = scratch.at(), *mixed = scores + scores_size, *tops = mixed + rows * a.size, *sums = tops + rows;
  FOR(r, 0, rows) tops[r] = -INF, sums[r] = 0;
  for (long key = 0; key < a.keys_seen_before(query + rows); key += a.key_block()) {
    const long count = least(a.key_block(), a.keys - key);
    const Matrix q = a.q.from(batch, head, query), k = a.k.from(batch, kv_head, key), v = a.v.from(batch, kv_head, key);
    const Product scoring = {rows, count, a.size, q, k.t(), scores, count};
    const Product mixing = {rows, a.size, count, {scores, count, 1}, v, mixed, a.size, key > 0};
    const long used = trims && are_known(scoring, mixing) ? a.keys_used(query + rows, key, count) : count;
    matmul_corner(scoring, rows, used, a.size);
    for (long r = 0; r < rows; ++r) {
      const long seen = a.keys_seen_before(query + r + 1) - key;
      const float* mask = a.mask.data ? a.mask.at(batch, head, query + r) + key : nullptr;
      const float shrink = softmax_block(scores + r * count, used, seen, a.scale, mask, tops[r], sums[r]);
      if (key) FOR(j, 0, a.size) mixed[r * a.size + j] *= shrink;
    }
    matmul_corner(mixing, rows, a.size, used);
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
  for (bool trims = a.may_trim();; trims = false) {
    parallel(0, a.batches * a.heads * blocks, 1, [&](long first, long last) {
      for (long task = first; task < last; ++task)
        attend(a, task / blocks / a.heads, task / blocks % a.heads, task % blocks * a.query_block(), trims);
    });
    if (!trims || !a.has_minus_zero(a.out, a.heads, a.queries)) return;
  }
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

// One block of queries adds its share to all three gradients.
inline void attend_backward(const Attention& a, const AttentionGrads& grad, long batch, long head, long query,
                            bool trims) {
  const long rows = least(a.query_block(), a.queries - query), kv_head = head / (a.heads / a.kv_heads);
  const long scores_size = pieces(a.query_block() * a.key_block(), 16) * 16;
  Scratch scratch(4 * (2 * scores_size + rows));
  float *weights = scratch.at(), *slopes = weights + scores_size, *means = slopes + scores_size;
  const Matrix q = a.q.from(batch, head, query), grad_out = grad.out.from(batch, head, query);
  for (long r = 0; r < rows; ++r) means[r] = dot(grad_out.at(r, 0), a.out.at(batch, head, query + r), a.size);
  for (long key = 0; key < a.keys_seen_before(query + rows); key += a.key_block()) {
    const long count = least(a.key_block(), a.keys - key);
    const Matrix k = a.k.from(batch, kv_head, key), by_weights = {weights, count, 1}, by_slopes = {slopes, count, 1};
    float *grad_k = grad.k.at(batch, kv_head, key), *grad_v = grad.v.at(batch, kv_head, key);
    float* grad_q = grad.q.at(batch, head, query);
    const Product scoring = {rows, count, a.size, q, k.t(), weights, count, false, a.scale};
    const Product sloping = {rows, count, a.size, grad_out, a.v.from(batch, kv_head, key).t(), slopes, count};
    const Product to_v = {count, a.size, rows, by_weights.t(), grad_out, grad_v, grad.v.stride, true};
    const Product to_q = {rows, a.size, count, by_slopes, k, grad_q, grad.q.stride, true, a.scale};
    const Product to_k = {count, a.size, rows, by_slopes.t(), q, grad_k, grad.k.stride, true, a.scale};
    const bool is_trimmed = trims && are_known(scoring, sloping, to_v, to_q, to_k);
    const long used = is_trimmed ? a.keys_used(query + rows, key, count) : count;
    matmul_corner(scoring, rows, used, a.size);
    matmul_corner(sloping, rows, used, a.size);
    for (long r = 0; r < rows; ++r) {
      const long seen = a.keys_seen_before(query + r + 1) - key;
      const float logsumexp = *a.logsumexp.at(batch, head, query + r);
      for (long j = 0, i = r * count; j < used; j += LANES, i += LANES) {
        vec weight = load(weights + i, count - j);
        if (a.mask.data) weight += load(a.mask.at(batch, head, query + r) + key + j, count - j);
        weight = j < seen ? sleef_exp(weight - logsumexp) : vec{};
        weight = lane_numbers() < int(seen - j) ? weight : vec{};
        store(weights + i, weight, count - j);
        store(slopes + i, weight * (load(slopes + i, count - j) - means[r]), count - j);
      }
    }
    matmul_corner(to_v, used, a.size, rows);
    matmul_corner(to_q, rows, a.size, used);
    matmul_corner(to_k, used, a.size, rows);
  }
}

// The gradients of q, k and v must be dense.
inline void attention_backward(const Attention& a, const AttentionGrads& grad) {
  Timed timed("attention_backward", a.batches * a.heads, a.queries, a.size, 5 * a.product_flops());
  const long group = a.heads / a.kv_heads, kv_bytes = 4 * a.batches * a.kv_heads * a.keys * a.size;
  bool trims = a.may_trim() && a.is_tame(a.out, a.heads, a.queries) && a.is_tame(grad.out, a.heads, a.queries);
  for (;; trims = false) {
    __builtin_memset(grad.q.at(0, 0, 0), 0, 4 * a.batches * a.heads * a.queries * a.size);
    __builtin_memset(grad.k.at(0, 0, 0), 0, kv_bytes);
    __builtin_memset(grad.v.at(0, 0, 0), 0, kv_bytes);
    parallel(0, a.batches * a.kv_heads, 1, [&](long first, long last) {
      for (long task = first * group; task < last * group; ++task)
        for (long query = 0; query < a.queries; query += a.query_block())
          attend_backward(a, grad, task / a.heads, task % a.heads, query, trims);
    });
    auto in_keys = [&](Heads x) { return a.has_minus_zero(x, a.kv_heads, a.keys); };
    if (!trims || !(a.has_minus_zero(grad.q, a.heads, a.queries) || in_keys(grad.k) || in_keys(grad.v))) return;
  }
}

#pragma GCC visibility pop
