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
