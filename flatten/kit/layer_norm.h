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
