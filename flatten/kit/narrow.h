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
