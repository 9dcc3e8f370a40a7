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

// The exp of ATen's vector loops.
inline vec sleef_exp(vec x) {
  static auto* exported = torch_symbol<vec(vec)>(SLEEF("exp"));
  if (exported) return exported(x);
  UNROLLED(lane, LANES) x[lane] = __builtin_expf(x[lane]);
  return x;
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
  vec exponent = fma(bounded, splat(log2_e), splat(0.5f));
  ivec n = __builtin_convertvector(exponent, ivec);
  n += __builtin_convertvector(n, vec) > exponent;  // true is -1, so this rounds down
  vec rest = fma(__builtin_convertvector(n, vec), splat(-ln_2), bounded), series = splat(coefficients[0]);
  if (FROM_TORCH_2_16) rest = fma(__builtin_convertvector(n, vec), splat(ln_2_error), rest);
  UNROLLED(term, 5) series = fma(series, rest, splat(coefficients[term + 1]));
  auto two_to = [](ivec power) { return (vec)((power + 127) << 23); };  // in two factors, since 2^128 is no float
  if (!FROM_TORCH_2_16) return vanishes ? vec{} : series * two_to(n - 1) * 2;
  return vanishes ? vec{} : x == x ? series * two_to(n >> 1) * two_to(n - (n >> 1)) : x;
}
