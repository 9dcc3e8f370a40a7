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
