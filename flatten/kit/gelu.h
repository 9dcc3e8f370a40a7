// GELU on dense floats or bf16. torch has three: oneDNN's and ATen's own with erf, and ATen's with tanh.

namespace gelu_parts {

constexpr float HALF_ROOT_2 = 0.70710678118654752f, KAPPA = 0.044715f, BETA = 0.79788456080286536f;

// For a formula that serves both a vector loop and its tail.
inline float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
template <class A, class B, class C> inline auto fused(A a, B b, C c) -> decltype((a * b + c)[0], vec()) {
  return fma(a - vec{}, b - vec{}, c - vec{});
}

// erf(|r|) by formula 7.1.26 of Abramowitz and Stegun, where `bell` is exp(-r * r).
template <class V> inline V positive_erf(V magnitude, V bell) {
  const float coefficients[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const V t = 1 / fused(0.3275911f, magnitude, 1.0f);
  V series = 1.061405429f - V{};
  UNROLLED(term, 4) series = fused(series, t, coefficients[term]);
  return fused(-(bell * t), series, 1.0f);
}

inline float with_sign_of(float x, float other) {
  return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, x) ^ (__builtin_bit_cast(unsigned, other) & 1u << 31));
}

// oneDNN's exp(-r * r). The two differ only below 2^-124, which is lost in the sums that follow.
inline float onednn_bell(float r) {
  const float coefficients[] = {0.0418978221f, 0.166676521f, 0.499991506f, 0.999999701f, 1};
  const float square = r * r, x = square < 88 ? square : 88, n = __builtin_floorf(0.5f - x * 0x1.715476p+0f);
  const float rest = fused(n, -0x1.62e43p-1f, -x);
  float series = 0.00828929059f;
  UNROLLED(term, 5) series = fused(series, rest, coefficients[term]);
  return series * __builtin_bit_cast(float, (int(n) + 127) << 23);
}

// Calls finish(i, r, bell, erf) for each element. Two short loops keep more work in flight than one long one.
template <class T, class Finish> inline void with_onednn_erf(const T* x, long size, Finish finish) {
  parallel(0, size, 4096, [=](long first, long last) {
    float bells[512];
    for (long start = first; start < last; start += 512) {
      const long count = least(512, last - start);
      FOR(i, 0, count) bells[i] = onednn_bell(x[start + i] * HALF_ROOT_2);
      FOR(i, 0, count) {
        const float r = x[start + i] * HALF_ROOT_2;
        finish(start + i, r, bells[i], with_sign_of(positive_erf(__builtin_fabsf(r), bells[i]), r));
      }
    }
  });
}

// ATen's vector loops have approximations of their own, and their tails call libm.
inline float erf_of(float r) { return __builtin_erff(r); }
inline vec erf_of(vec r) {
  const uvec sign = (uvec)r & 1u << 31;
  return (vec)((uvec)positive_erf((vec)((uvec)r ^ sign), sleef_exp(-(r * r))) ^ sign);
}
inline float exp_of(float x) { return __builtin_expf(x); }
inline vec exp_of(vec x) { return sleef_exp(x); }
inline float tanh_of(float x) { return __builtin_tanhf(x); }
inline vec tanh_of(vec x) {
  static auto* exported = torch_symbol<vec(vec)>(SLEEF("tanh"));
  if (exported) return exported(x);
  UNROLLED(lane, LANES) x[lane] = __builtin_tanhf(x[lane]);
  return x;
}
template <class V> inline V inner_tanh(V x) { return tanh_of(BETA * fused(KAPPA, x * x * x, x)); }

// Gives a function from the address of LANES elements to the formula's results. bf16 has so few values that they
// are looked up.
template <class Formula> inline auto on_vectors(const float*, Formula formula) {
  return [=](const float* x) { return formula(load(x)); };
}
template <class Formula> inline auto on_vectors(const bf16*, Formula formula) {
  static float table[1 << 16];
  [[maybe_unused]] static const bool is_filled = [&] {
    for (int bits = 0; bits < 1 << 16; bits += LANES)
      store(table + bits, formula((vec)((uvec)(lane_numbers() + bits) << 16)));
    return true;
  }();
  return [](const bf16* x) {
    vec found = {};
    UNROLLED(lane, LANES) found[lane] = table[x[lane].bits];
    return found;
  };
}

template <class T, class Formula> inline void forward(const T* x, T* y, long size, long stride, Formula formula) {
  const auto vectors = on_vectors(x, formula);
  elementwise(
      size, stride, [=](long i) { store(y + i, vectors(x + i)); }, [=](long i) { y[i] = formula(float(x[i])); },
      size > 16384 ? size / all_threads() : 32768);
}
template <class T, class Slope>
inline void backward(const T* grad, const T* x, T* y, long size, long stride, Slope slope) {
  const auto slopes = on_vectors(x, slope);
  elementwise(
      size, stride, [=](long i) { store(y + i, load(grad + i) * slopes(x + i)); },
      [=](long i) { y[i] = grad[i] * slope(float(x[i])); });
}

}  // namespace gelu_parts

// With AVX-512, oneDNN's forward pass takes another approximation, which the kit does not have.
template <class T> void gelu_onednn(const T* x, T* y, long size) {
  Timed timed("gelu", size);
  gelu_parts::with_onednn_erf(x, size, [=](long i, float, float, float erf) {
    const float half = x[i] * 0.5f;
    y[i] = __builtin_fmaf(erf, half, half);
  });
}

template <class T> void gelu_onednn_backward(const T* grad, const T* x, T* y, long size) {
  Timed timed("gelu_backward", size);
  gelu_parts::with_onednn_erf(x, size, [=](long i, float r, float bell, float erf) {
    const float one_over_root_pi = 0x1.20dd74p-1f;
    y[i] = grad[i] * __builtin_fmaf(erf, 0.5f, r * one_over_root_pi * bell + 0.5f);
  });
}

template <class T> void gelu_erf(const T* x, T* y, long size, long stride) {
  using namespace gelu_parts;
  Timed timed("gelu", size);
  forward(x, y, size, stride, [](auto x) { return x * 0.5f * (1 + erf_of(x * HALF_ROOT_2)); });
}

template <class T> void gelu_erf_backward(const T* grad, const T* x, T* y, long size, long stride) {
  using namespace gelu_parts;
  Timed timed("gelu_backward", size);
  backward(grad, x, y, size, stride, [](auto x) {
    const auto density = BETA / 2 * exp_of(x * x * -0.5f), share_below = 0.5f * (1 + erf_of(x * HALF_ROOT_2));
    const bool is_tail = sizeof x == sizeof(float);
    return is_tail ? share_below + x * density : fused(x, density, share_below);
  });
}

template <class T> void gelu_tanh(const T* x, T* y, long size, long stride) {
  using namespace gelu_parts;
  Timed timed("gelu", size);
  forward(x, y, size, stride, [](auto x) { return 0.5f * x * (1 + inner_tanh(x)); });
}

template <class T> void gelu_tanh_backward(const T* grad, const T* x, T* y, long size, long stride) {
  using namespace gelu_parts;
  Timed timed("gelu_backward", size);
  backward(grad, x, y, size, stride, [](auto x) {
    const auto tanh = inner_tanh(x), inner_slope = BETA * fused(3 * KAPPA, x * x, 1.0f);
    return 0.5f * (1 + tanh) + 0.5f * x * fused(-tanh, tanh, 1.0f) * inner_slope;
  });
}
