// ATen's formulas before it rounds to the tensor's dtype, with each FMA where its machine code has one.

DEVICE float square(float x) { return x * x; }
DEVICE float relu(float x) { return x <= 0 ? 0 : x; }
DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
DEVICE float silu(float x) { return x / (1 + expf(-x)); }

DEVICE float silu_backward(float grad, float x) {
  const float s = sigmoid(x);
  return grad * s * fmaf(x, 1 - s, 1);
}

constexpr float SQRT_HALF = 0.70710678f, SQRT_2_OVER_PI = 0.79788456f, GELU_CUBE = 0.044715f;

DEVICE float gelu(float x) { return x * 0.5f * (1 + erff(x * SQRT_HALF)); }

DEVICE float gelu_backward(float grad, float x) {
  const float density = expf(x * -0.5f * x) * (SQRT_2_OVER_PI / 2);
  return grad * fmaf(1 + erff(x * SQRT_HALF), 0.5f, density * x);
}

DEVICE float gelu_inner_tanh(float x) { return tanhf(SQRT_2_OVER_PI * fmaf(x * x * x, GELU_CUBE, x)); }
DEVICE float gelu_tanh(float x) { return x * 0.5f * (1 + gelu_inner_tanh(x)); }

DEVICE float gelu_tanh_backward(float grad, float x) {
  const float t = gelu_inner_tanh(x), slope = SQRT_2_OVER_PI * fmaf(x * x, 3 * GELU_CUBE, 1);
  return grad * fmaf(1 + t, 0.5f, fmaf(-t, t, 1) * (x * 0.5f) * slope);
}
