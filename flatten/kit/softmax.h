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
