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
