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
