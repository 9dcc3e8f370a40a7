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
